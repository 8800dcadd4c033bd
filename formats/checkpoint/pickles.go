package checkpoint

import (
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/requant-project/requant/formats/pytorch"
	"github.com/requant-project/requant/formats/safetensors"
)

// pickleName is the file of a model that torch.save wrote whole.
const pickleName = "pytorch_model.bin"

var (
	pickleExtensions = []string{".bin", ".pt", ".pth", ".ckpt"}
	// modelPickle matches a model's one pickle, or its shards.
	modelPickle = regexp.MustCompile(`^(diffusion_)?pytorch_model(-\d+-of-\d+)?\.bin$`)
)

// IsModelFile reports whether a file has a name under which loaders look for all of a model's weights,
// so that the files beside it belong to the model.
func IsModelFile(name string) bool { return name == singleName || name == pickleName }

// openShard opens a file of weights, whose name tells its format.
func (c *Checkpoint) openShard(name string) (*safetensors.File, error) {
	if slices.Contains(pickleExtensions, path.Ext(name)) {
		return pytorch.Open(c.ctx, c.Store, name)
	}
	return safetensors.OpenIn(c.ctx, c.Store, name)
}

// usesPickles reports whether a folder with these files keeps its model in pickles alone.
// An adapter or a projector beside them may still be safetensors.
func usesPickles(names []string) bool {
	isModelSafetensors := func(name string) bool {
		isVisibleShard := strings.HasSuffix(name, shardSuffix) && !strings.HasPrefix(name, ".") && path.Dir(name) == "."
		return isVisibleShard && !isAdapter(name) && (strings.Contains(name, "model") || isConsolidated(name))
	}
	hasPickles := slices.ContainsFunc(names, modelPickle.MatchString) || slices.Contains(names, pickleName+indexSuffix)
	return hasPickles && !slices.ContainsFunc(names, isModelSafetensors)
}
