package plan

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
	weightSuffix = ".weight"
	embedding    = "model.embed_tokens"
	outputHead   = "lm_head"
)

// linearChoice says which matrices are quantized. Loaders swap whole linear modules, so
// the output's config has to list exactly the ones that are not.
type linearChoice struct {
	quantized map[string]bool
	// reasons holds, by weight name, why a linear layer stays dense.
	reasons map[string]string
	// denseModules are full module paths; denseFused are the paths of vLLM's fused modules among them.
	denseModules, denseFused []string
	notes                    []string
}

func chooseLinears(source *codec.Model, skipped map[string]bool) (*linearChoice, error) {
	linears, notes, err := findLinears(source, skipped)
	if err != nil {
		return nil, err
	}
	choice := &linearChoice{quantized: map[string]bool{}, reasons: map[string]string{}, denseModules: []string{outputHead}, notes: notes}
	skippedFused := map[string]bool{}
	for _, linear := range linears {
		if skipped[linear.Module+weightSuffix] && linear.Fused != "" {
			skippedFused[linear.Fused] = true
		}
	}
	choice.denseFused = slices.Sorted(maps.Keys(skippedFused))
	widened := 0
	for _, linear := range linears {
		switch name := linear.Module + weightSuffix; {
		case skipped[name]:
			choice.reasons[name] = reasonSkipped
		case skippedFused[linear.Fused]:
			choice.reasons[name] = "is fused with a skipped projection"
			widened++
		default:
			choice.quantized[name] = true
		}
	}
	if widened > 0 {
		choice.notes = append(choice.notes, fmt.Sprintf("%d more projections stay dense, because vLLM fuses them with skipped ones.", widened))
	}
	if len(choice.quantized) == 0 {
		return nil, job.Refuse("--skip leaves no linear layer to quantize")
	}
	for _, weight := range source.Weights() {
		module, isModule := strings.CutSuffix(weight.Name, weightSuffix)
		if isModule && len(weight.Shape) == 2 && !choice.quantized[weight.Name] && module != embedding && module != outputHead {
			choice.denseModules = append(choice.denseModules, module)
		}
	}
	return choice, nil
}

// whyDense returns "" for a weight that is quantized.
func (c *linearChoice) whyDense(weight *codec.Weight) string {
	switch {
	case c.quantized[weight.Name]:
		return ""
	case c.reasons[weight.Name] != "":
		return c.reasons[weight.Name]
	case weight.Name == outputHead+weightSuffix:
		return "is the output head"
	}
	return "is not a linear layer of a decoder block"
}

func findLinears(source *codec.Model, skipped map[string]bool) (linears []model.Linear, notes []string, err error) {
	if source.Checkpoint.Config == nil {
		return nil, nil, job.Refuse("there is no config.json, without which nothing can load a quantized model: put one beside a file named model.safetensors, or use --to bf16, f16 or f32")
	}
	config, err := model.ParseConfig(source.Checkpoint.Config)
	if err == nil {
		if err = config.Check(source); err == nil {
			return config.Linears(), nil, nil
		}
	}
	if !errors.Is(err, model.ErrUnsupported) {
		return nil, nil, err
	}
	linears, err = linearsByName(source, skipped)
	return linears, []string{"requant does not know this architecture, so it told the linear layers by their names."}, err
}

// llamaLinear matches the names that are plain linear modules in every model of transformers.
var llamaLinear = regexp.MustCompile(`^(model\.layers\.\d+\.(?:self_attn|mlp))\.((?:q|k|v|o|qkv|gate|up|gate_up|down)_proj)\.weight$`)

var fusedInto = map[string]string{"q_proj": "qkv_proj", "k_proj": "qkv_proj", "v_proj": "qkv_proj", "gate_proj": "gate_up_proj", "up_proj": "gate_up_proj"}

// linearsByName serves architectures that are laid out as Llama is. A matrix of any
// other name may or may not be a linear module, so the user has to skip it.
func linearsByName(source *codec.Model, skipped map[string]bool) ([]model.Linear, error) {
	var linears []model.Linear
	var unknown []string
	for _, weight := range source.Weights() {
		module := strings.TrimSuffix(weight.Name, weightSuffix)
		match := llamaLinear.FindStringSubmatch(weight.Name)
		switch {
		case match != nil && len(weight.Shape) == 2 && weight.IsFloat() && weight.Elements() > 0:
			linear := model.Linear{Module: module}
			if fused := fusedInto[match[2]]; fused != "" {
				linear.Fused = match[1] + "." + fused
			}
			linears = append(linears, linear)
		case len(weight.Shape) > 1 && weight.IsFloat() && module != embedding && module != outputHead && !skipped[weight.Name]:
			unknown = append(unknown, module)
		}
	}
	if _, hasEmbedding := source.Weight(embedding + weightSuffix); len(linears) == 0 || !hasEmbedding {
		return nil, job.Refuse("requant does not know this architecture and cannot tell its linear layers, so a quantized copy might not load; --to bf16, f16 and f32 work for any model")
	}
	if len(unknown) > 0 {
		return nil, job.Refuse("requant does not know this architecture, and cannot tell whether %d matrices such as %s are linear layers; to keep them dense and quantize the rest, add %s",
			len(unknown), unknown[0], skipFlags(unknown))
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
