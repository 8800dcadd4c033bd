package target

import (
	"fmt"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/target/architecture"
	"github.com/requant-project/requant/target/loading"
	"github.com/requant-project/requant/tensor"
)

const (
	outputHead = "lm_head"
	// A base model, which has no head, saves its weights without basePrefix.
	basePrefix   = "model."
	embedding    = "embed_tokens"
	blocksPrefix = "layers."
)

// linearChoice says which matrices are quantized. Loaders swap whole linear modules, so
// the output's config has to list exactly the ones that are not.
type linearChoice struct {
	layers
	quantized map[string]bool
	dense     skipList
	// packsExperts says that some routed expert is quantized, which not every loader can take in every format.
	packsExperts bool
	// leavesExpertsDense says that some are not.
	leavesExpertsDense bool
	// weights are the quantized ones, in the source's order.
	weights []*codec.Weight
}

// linearTarget is embedded in the targets that quantize the linear layers of decoder blocks.
type linearTarget struct{}

// View splits fused experts, because loaders take quantized ones only as a matrix for each expert.
func (linearTarget) View(source *codec.Model, options job.Encoding) *codec.Model {
	if loading.NeedsFusedExperts(source) {
		return fusedWhereSkipped(source, options.Skip)
	}
	return model.PerExpert(source)
}

func chooseLinears(r Request) (*linearChoice, error) {
	source, skipped, isNF4 := r.Source, r.Skipped, r.Options.To == job.ToNF4
	found, err := findLayers(r, isNF4)
	if err != nil {
		return nil, err
	}
	choice := &linearChoice{layers: found, quantized: map[string]bool{}}
	if loading.NeedsFusedExperts(source) {
		if err := choice.leaveFusedExperts(r); err != nil {
			return nil, err
		}
	}
	skippedFused := map[string]bool{}
	for _, linear := range choice.linears {
		name := linear.Module + codec.WeightSuffix
		if (skipped[name] || found.reasons[name] != "") && linear.Fused != "" {
			skippedFused[linear.Fused] = true
		}
	}
	// A family's mixture is refused instead, since AWQ serves it better.
	keepsExperts := isNF4 && choice.origin == fromTable && !r.Options.PackExperts
	widened := 0
	for _, linear := range choice.linears {
		name := linear.Module + codec.WeightSuffix
		switch {
		case choice.reasons[name] != "":
		case linear.Role == model.Router:
			choice.reasons[name] = reasonRouter
		case linear.Role.StaysDense():
			choice.reasons[name] = "is a small gate or indexer, which is sensitive to rounding"
		case skipped[name]:
			choice.reasons[name] = reasonSkipped
		case linear.Role == model.Routed && keepsExperts:
			choice.reasons[name] = "is a routed expert, which transformers cannot run as NF4"
		case isNF4 && strings.Contains(linear.Module, "weight"):
			choice.reasons[name] = `has "weight" in its path, and transformers then does not find its NF4 scales`
		case skippedFused[linear.Fused]:
			choice.reasons[name] = "is fused with a skipped projection"
			widened++
		default:
			choice.quantized[name] = true
		}
		if linear.Role == model.Routed {
			choice.packsExperts = choice.packsExperts || choice.quantized[name]
			choice.leavesExpertsDense = choice.leavesExpertsDense || !choice.quantized[name]
		}
	}
	if widened > 0 {
		choice.notes = append(choice.notes,
			fmt.Sprintf("%d more projections stay dense, because vLLM fuses them with skipped ones.", widened))
	}
	if len(choice.quantized) == 0 {
		return nil, job.Refuse("--skip leaves no linear layer to quantize")
	}
	for _, weight := range source.Weights() {
		if choice.quantized[weight.Name] {
			choice.weights = append(choice.weights, weight)
		}
	}
	choice.dense = choice.newSkipList(source)
	if choice.origin == fromNames {
		choice.leavesExpertsDense = slices.ContainsFunc(source.Weights(), isNamedAsExpert)
	}
	choice.noteDenseShare(source)
	return choice, nil
}

// newChoice starts a choice that quantizes the chosen layers, and leaves every other weight as it is.
func (c *linearChoice) newChoice(r Request) *Choice {
	return &Choice{Options: r.Options, DType: r.Source.DType, Notes: c.notes, Except: c.except}
}

// noteRequantizing warns that quantizing a quantized source again cannot improve it.
func (c *linearChoice) noteRequantizing(choice *Choice) {
	for _, weight := range slices.Backward(c.weights) {
		if weight.IsPacked() {
			choice.note(fmt.Sprintf("The source is quantized already (%s). "+
				"New scales can add error to it, and never take any away.", weight.Format))
			return
		}
	}
}

// noteDenseShare warns of an output that is mostly dense.
func (c *linearChoice) noteDenseShare(source *codec.Model) {
	var packed, dense int
	for _, weight := range source.Weights() {
		switch {
		case c.quantized[weight.Name]:
			packed += weight.Elements()
		case len(weight.Shape) > 1 && !c.isEmbeddingOrHead(weight):
			dense += weight.Elements()
		}
	}
	if dense > packed {
		percent := 100 * float64(dense) / float64(dense+packed)
		c.notes = append(c.notes, fmt.Sprintf("%.0f%% of the weights in the blocks stay dense.", percent))
	}
}

func (c *linearChoice) isEmbeddingOrHead(weight *codec.Weight) bool {
	kind := c.locate(weight).Kind
	return kind == architecture.Embedding || kind == architecture.Head || isEmbeddingOrHead(weight)
}

// except is a Choice's Except.
func (c *linearChoice) except(weight *codec.Weight) (codec.Format, string) {
	switch {
	case c.quantized[weight.Name]:
		return nil, ""
	case c.reasons[weight.Name] != "":
		return Unquantized(weight), c.reasons[weight.Name]
	case strings.HasSuffix(weight.Name, outputHead+codec.WeightSuffix):
		return Unquantized(weight), "is the output head"
	}
	return Unquantized(weight), "is not a linear layer of a decoder block"
}

// castDenseWeights gives dense weights the model's dtype, as transformers does when it loads the source. With NF4, and
// with block FP8 that it expands, it takes every "weight" as stored, and an F32 norm in a BF16 model fails to run.
func (c *linearChoice) castDenseWeights(choice *Choice, source *codec.Model) {
	isMixed := slices.ContainsFunc(source.Weights(), func(w *codec.Weight) bool {
		return w.DType == source.DType && (isEmbedding(w) || c.locate(w).Kind == architecture.Embedding)
	})
	choice.Except = func(weight *codec.Weight) (codec.Format, string) {
		kept, reason := c.except(weight)
		switch {
		case kept == nil || !weight.IsFloat() || !strings.HasSuffix(weight.Name, codec.WeightSuffix):
			return kept, reason
		case c.isLoadedInF32(weight, source.DType):
			return codec.Dense{DType: tensor.F32}, reason
		case isMixed && c.mayHaveOwnDType(weight):
			return kept, reason
		}
		return codec.Dense{DType: source.DType}, reason
	}
}

// isLoadedInF32 reports whether transformers keeps a weight in F32 in a model of a given dtype.
func (c *linearChoice) isLoadedInF32(weight *codec.Weight, dtype tensor.DType) bool {
	if c.arch == nil {
		return false
	}
	return c.arch.NeedsF32(weight.Name) || dtype == tensor.F16 && c.locate(weight).Kind == architecture.Float32
}

// mayHaveOwnDType reports whether a model may compute in F32 with a matrix that it stores so, such as a router.
func (c *linearChoice) mayHaveOwnDType(weight *codec.Weight) bool {
	kind := c.locate(weight).Kind
	mayRoute := kind == architecture.Unknown || kind == architecture.Router || kind == architecture.Read
	return c.origin != fromSpec && mayRoute && isUnidentified(weight)
}
