package loading

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/checkpoint"
)

// diffusers starts the names of the weight files of a diffusers component.
const diffusers = "diffusion_pytorch_model"

// fileFault says why loaders would not find the weights in a candidate's folder, if they find its source's.
func fileFault(source, candidate *codec.Model) string {
	if source.Checkpoint.OutputNames() == diffusers && candidate.Checkpoint.OutputNames() != diffusers {
		return "diffusers would not find the candidate's weights: their files are not named " + diffusers
	}
	why := whyNotFound(candidate)
	if why == "" || isMistralNative(candidate) || whyNotFound(source) != "" {
		return ""
	}
	return "transformers would not find the candidate's weights: " + why
}

// StaleFileName returns what config.json gives as the file of the weights, if the folder has no such file.
func StaleFileName(folder *checkpoint.Checkpoint) string {
	if named := namedFile(folder); named != "" && !folder.Has(named) {
		return named
	}
	return ""
}

func namedFile(folder *checkpoint.Checkpoint) (named string) {
	_, _ = folder.Config.Get("transformers_weights", &named) // opening the folder has checked its type
	return named
}

// weightFiles are the only names that transformers opens, unless the config names another.
var weightFiles = []string{
	"model.safetensors", checkpoint.IndexName, "pytorch_model.bin", "pytorch_model.bin.index.json",
}

func whyNotFound(model *codec.Model) string {
	folder := model.Checkpoint
	named := namedFile(folder)
	switch {
	case StaleFileName(folder) != "":
		return fmt.Sprintf("transformers_weights in config.json names %s, and there is no such file", named)
	case named != "" && !strings.HasSuffix(named, ".safetensors") &&
		!strings.HasSuffix(named, ".safetensors.index.json"):
		return fmt.Sprintf("transformers_weights in config.json names %s, "+
			"which is neither a .safetensors file nor an index", named)
	case named == "" && !slices.ContainsFunc(weightFiles, folder.Has):
		first := path.Base(folder.Shards()[0].Path())
		return fmt.Sprintf("they are in %s, and there is neither %s nor %s", first, weightFiles[0], weightFiles[1])
	case hasMistralNames(model):
		return "the tensors have Mistral's own names, such as tok_embeddings.weight"
	}
	return ""
}

func hasMistralNames(model *codec.Model) bool {
	_, found := model.Checkpoint.Tensor("tok_embeddings.weight")
	return found
}

// isMistralNative reports whether a folder is in Mistral's own format, which vLLM loads by its params.json.
func isMistralNative(model *codec.Model) bool {
	isConsolidated := strings.HasPrefix(path.Base(model.Checkpoint.Shards()[0].Path()), "consolidated")
	return isConsolidated && hasMistralNames(model) && model.Checkpoint.Has("params.json")
}
