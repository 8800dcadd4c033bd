package target

import (
	"errors"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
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
	quantized map[string]bool
	// reasons holds, by weight name, why a linear layer stays dense.
	reasons map[string]string
	dense   skipList
	// isUnknown says that the linear layers were identified by name.
	isUnknown bool
	// packsExperts says that some routed expert is quantized, which not every loader can take in every format.
	packsExperts bool
	// leavesExpertsDense says that some are not.
	leavesExpertsDense bool
	notes              []string
	// weights are the quantized ones, in the source's order.
	weights []*codec.Weight
}

// linearTarget is embedded in the targets that quantize the linear layers of decoder blocks.
type linearTarget struct{}

// View splits fused experts, because loaders take quantized ones only as a matrix for each expert.
func (linearTarget) View(source *codec.Model) *codec.Model { return model.PerExpert(source) }

func chooseLinears(r Request) (*linearChoice, error) {
	source, skipped := r.Source, r.Skipped
	linears, notes, err := findLinears(r)
	if err != nil {
		return nil, err
	}
	choice := &linearChoice{quantized: map[string]bool{}, reasons: map[string]string{}, isUnknown: len(notes) > 0, notes: notes}
	skippedFused := map[string]bool{}
	for _, linear := range linears {
		if skipped[linear.Module+codec.WeightSuffix] && linear.Fused != "" {
			skippedFused[linear.Fused] = true
		}
	}
	widened := 0
	for _, linear := range linears {
		name := linear.Module + codec.WeightSuffix
		switch {
		case linear.Role == model.Router:
			choice.reasons[name] = "is a router, and rounding it would change the choice of experts"
		case linear.Role.StaysDense():
			choice.reasons[name] = "is a small gate or indexer, which is sensitive to rounding"
		case skipped[name]:
			choice.reasons[name] = reasonSkipped
		case skippedFused[linear.Fused]:
			choice.reasons[name] = "is fused with a skipped projection"
			widened++
		default:
			choice.quantized[name] = true
			choice.packsExperts = choice.packsExperts || linear.Role == model.Routed
		}
	}
	if widened > 0 {
		choice.notes = append(choice.notes, fmt.Sprintf("%d more projections stay dense, because vLLM fuses them with skipped ones.", widened))
	}
	if len(choice.quantized) == 0 {
		return nil, job.Refuse("--skip leaves no linear layer to quantize")
	}
	for _, weight := range source.Weights() {
		if choice.quantized[weight.Name] {
			choice.weights = append(choice.weights, weight)
		}
	}
	choice.dense = newSkipList(source, choice.quantized)
	spec, _ := r.Spec() // nil for an unknown architecture
	if spec != nil && spec.Wrapped || choice.isUnknown && slices.ContainsFunc(source.Weights(), isUnidentified) {
		choice.dense.pattern = allBut(choice.quantized)
	}
	choice.leavesExpertsDense = choice.hasDenseExperts(source)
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
		case len(weight.Shape) > 1 && !isEmbeddingOrHead(weight):
			dense += weight.Elements()
		}
	}
	if dense > packed {
		c.notes = append(c.notes, fmt.Sprintf("%.0f%% of the weights in the blocks stay dense.", 100*float64(dense)/float64(dense+packed)))
	}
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
	setsDType := func(w *codec.Weight) bool { return isEmbedding(w) && w.DType == source.DType }
	isMixed := slices.ContainsFunc(source.Weights(), setsDType)
	choice.Except = func(weight *codec.Weight) (codec.Format, string) {
		kept, reason := c.except(weight)
		// An unknown architecture may compute in F32 with a matrix that it stores so, such as a router.
		isMeant := isMixed && c.isUnknown && isUnidentified(weight)
		if kept != nil && weight.IsFloat() && strings.HasSuffix(weight.Name, codec.WeightSuffix) && !isMeant {
			return codec.Dense{DType: source.DType}, reason
		}
		return kept, reason
	}
}

func findLinears(r Request) (linears []model.Linear, notes []string, err error) {
	if r.Source.Checkpoint.Config == nil {
		return nil, nil, job.Refuse("there is no config.json, without which nothing can load a quantized model: " +
			"put one beside a file named model.safetensors, or use --to bf16, f16 or f32")
	}
	spec, err := r.Spec()
	if err == nil {
		return spec.AllLinears(), nil, nil
	}
	if !errors.Is(err, model.ErrUnsupported) {
		return nil, nil, err
	}
	notKnown := fmt.Sprintf("requant does not know this architecture (%v)", err)
	linears, err = linearsByName(r.Source, r.Skipped, notKnown)
	return linears, []string{notKnown + ", so it told the linear layers by their names."}, err
}

// llamaLinear matches the names that are plain linear modules in every model of transformers.
var llamaLinear = regexp.MustCompile(`^(model\.)?layers\.\d+\.(self_attn|mlp)\.(q|k|v|o|qkv|gate|up|gate_up|down)_proj\.weight$`)

func isLlamaLinear(weight *codec.Weight) bool {
	return llamaLinear.MatchString(weight.Name) && len(weight.Shape) == 2 && weight.IsFloat() && weight.Elements() > 0
}

var embeddingName = regexp.MustCompile(`^` + decoderPrefixes + embedding + `\.weight$`)

func isEmbedding(weight *codec.Weight) bool { return embeddingName.MatchString(weight.Name) }

func isEmbeddingOrHead(weight *codec.Weight) bool {
	module := strings.TrimPrefix(strings.TrimSuffix(weight.Name, codec.WeightSuffix), "language_model.")
	return isEmbedding(weight) || slices.Contains(heads, module)
}

// isUnidentified reports whether a matrix has a name that does not say what kind of module holds it.
func isUnidentified(weight *codec.Weight) bool {
	return len(weight.Shape) > 1 && weight.IsFloat() && !isEmbeddingOrHead(weight) && !isLlamaLinear(weight)
}

// linearsByName serves architectures that are laid out as Llama is. A matrix of any
// other name may or may not be a linear module, so the user has to skip it.
func linearsByName(source *codec.Model, skipped map[string]bool, notKnown string) ([]model.Linear, error) {
	var linears []model.Linear
	var unknown []string
	for _, weight := range source.Weights() {
		module := strings.TrimSuffix(weight.Name, codec.WeightSuffix)
		switch {
		case isLlamaLinear(weight):
			linears = append(linears, model.Linear{Module: module, Fused: model.FusedModule(module)})
		case isUnidentified(weight) && !skipped[weight.Name]:
			unknown = append(unknown, module)
		}
	}
	if len(linears) == 0 || !slices.ContainsFunc(source.Weights(), isEmbedding) {
		return nil, job.Refuse("%s and cannot tell its linear layers, so a quantized copy might not load; "+
			"--to bf16, f16 and f32 work for any model", notKnown)
	}
	if len(unknown) > 0 {
		return nil, job.Refuse("%s, and cannot tell whether %d matrices such as %s are linear layers; "+
			"to keep them dense and quantize the rest, add %s",
			notKnown, len(unknown), unknown[0], skipFlags(unknown))
	}
	return linears, nil
}

var numbered = regexp.MustCompile(`\.\d+\b`)

func skipFlags(modules []string) string {
	flags := map[string]bool{}
	for _, module := range modules {
		flags["--skip '"+strings.ReplaceAll(numbered.ReplaceAllString(module, ".*"), "'", "?")+"'"] = true
	}
	return strings.Join(slices.Sorted(maps.Keys(flags)), " ")
}
