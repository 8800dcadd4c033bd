package loading

import (
	"regexp"
	"slices"
	"strconv"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/model"
)

type kind int

const (
	// unknown is a matrix that loaders may or may not hold in a linear module, such as a router.
	unknown kind = iota
	linear
	head
	embedding
	// expert is one routed expert's matrix, or a stack of them. Loaders hold a block's experts in one module.
	expert
)

// layer is a matrix that a skip list may cover.
type layer struct {
	path string
	kind kind
	// weight is nil for a head that is tied to the embedding.
	weight *codec.Weight
	// fused is the module that vLLM merges the layer into, if any.
	fused string
	// inTransformers are the paths that the layer, or an expert's module, may have in transformers.
	inTransformers []string
	// isPathSure says that it has one of those paths. transformers renames the modules of many architectures.
	isPathSure bool
	// isSwapped says that it is an nn.Linear, which transformers replaces unless it is listed, whatever its name.
	isSwapped bool
	// hasPackedPeers says that a layer of the same stack of blocks is quantized; for an expert, another expert.
	hasPackedPeers bool
}

func (l *layer) isPacked() bool { return l.weight != nil && l.weight.IsPacked() }

var (
	blockNumber = regexp.MustCompile(`\.\d+\.`)
	// linearName matches the names that stand for a plain linear module wherever they occur in a block.
	linearName = regexp.MustCompile(`\.((q|k|v|o|qkv|gate|up|gate_up|down|q_a|q_b|kv_b)_proj|kv_a_proj_with_mqa|` +
		`qkv|fc[12]|linear_fc[12]|query|key|value|query_key_value|dense_h_to_4h|dense_4h_to_h)$`)
	decoderBlock     = regexp.MustCompile(`^(?:model\.|language_model\.|text_model\.)*layers\.(\d+)\.`)
	decoderEmbedding = regexp.MustCompile(`^(?:model\.|language_model\.)*embed_tokens$`)
	// commonLinear matches the paths in a decoder block that transformers does not rename.
	commonLinear = regexp.MustCompile(decoderBlock.String() + `(self_attn|mlp|mlp\.shared_experts)\.\w+$`)
	headName     = regexp.MustCompile(`^((language_model\.)?lm_head|score|qa_outputs)$`)
	// stackedExperts matches GraniteMoE's names for what loaders call experts.
	stackedExperts = regexp.MustCompile(`\.(input|output)_linear$`)
)

// listLayers lists a model's matrices, and its head even if that is not stored.
func listLayers(candidate *codec.Model) []*layer {
	built := readModules(candidate.Checkpoint.Config)
	var layers []*layer
	for _, weight := range candidate.Weights() {
		if l := newLayer(weight); l != nil {
			layers = append(layers, l)
		}
	}
	compareWithPacked(layers)
	for _, l := range layers {
		built.place(l)
		if isForPrediction(l.path, built.blocks) {
			l.kind, l.isSwapped = unknown, false
		}
	}
	output := built.outputHead(layers)
	isOutput := func(l *layer) bool { return l.inTransformers[0] == output || strings.HasSuffix(l.path, "."+output) }
	if output != "" && !slices.ContainsFunc(layers, isOutput) {
		layers = append(layers, &layer{path: output, kind: head, inTransformers: []string{output}, isPathSure: true})
	}
	return layers
}

// newLayer returns nil for a weight that no loader quantizes.
func newLayer(weight *codec.Weight) *layer {
	path, isModule := strings.CutSuffix(weight.Name, ".weight")
	l := &layer{path: path, weight: weight, fused: model.FusedModule(path)}
	switch rank := len(weight.Shape); {
	case strings.HasSuffix(l.fused, ".experts") && (rank == 3 || rank == 2 && isModule):
		l.kind = expert
	case rank == 3 && stackedExperts.MatchString(path):
		l.kind, l.fused = expert, stackedExperts.ReplaceAllString(path, ".experts")
	case !weight.IsPacked() && (rank != 2 || !isModule):
		return nil
	case headName.MatchString(path):
		l.kind = head
	case strings.HasSuffix(path, "embed_tokens"):
		l.kind = embedding
	case blockNumber.MatchString(path) && linearName.MatchString(path):
		l.kind = linear
	}
	return l
}

// compareWithPacked learns from the quantized layers: a matrix is a linear layer if it is quantized in any block.
func compareWithPacked(layers []*layer) {
	// place splits a path at its block's number.
	place := func(l *layer) (stack, inner string) {
		if l.kind == expert {
			return "experts", ""
		}
		parts := append(blockNumber.Split(l.path, 2), "")
		return parts[0], parts[1]
	}
	stacks, places := map[string]bool{}, map[[2]string]bool{}
	for _, l := range layers {
		if l.isPacked() {
			stack, inner := place(l)
			stacks[stack], places[[2]string{stack, inner}] = true, true
		}
	}
	for _, l := range layers {
		stack, inner := place(l)
		l.hasPackedPeers = stacks[stack]
		if l.kind == unknown && places[[2]string{stack, inner}] {
			l.kind = linear
		}
	}
}

// isForPrediction reports whether a layer serves multi-token prediction, which loaders leave out unless asked.
func isForPrediction(path string, blocks int) bool {
	if match := decoderBlock.FindStringSubmatch(path); match != nil && blocks > 0 {
		block, err := strconv.Atoi(match[1])
		return err != nil || block >= blocks
	}
	return strings.HasPrefix(path, "mtp") || strings.Contains(path, ".mtp")
}
