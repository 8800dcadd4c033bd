// Package target has a file for each value of --to. A target chooses a format for each weight, applies the rules
// of the loaders that its outputs are for, and describes the result in their config.
package target

import (
	"sync"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/target/loading"
	"github.com/requant-project/requant/tensor"
)

// targets holds a Target for each name in job.Targets.
var targets = map[string]Target{
	job.ToBF16: castTarget{tensor.BF16},
	job.ToF16:  castTarget{tensor.F16},
	job.ToF32:  castTarget{tensor.F32},
	job.ToNF4:  nf4Target{},
	job.ToAWQ:  awqTarget{},
	job.ToFP8:  fp8Target{},
	job.ToInt8: int8Target{},
	job.ToGGUF: ggufTarget{},
}

// Target is one kind of output.
type Target interface {
	// View returns a source with its weights grouped as the output stores them.
	View(source *codec.Model, options job.Encoding) *codec.Model
	// Choose decides what becomes of each weight, or refuses an output that would not load.
	Choose(request Request) (*Choice, error)
	// Format returns the format that the target writes, given the Options and Symmetric of a Choice.
	Format(options job.Encoding, symmetric bool) codec.Format
}

// Request is what a target chooses from.
type Request struct {
	// Source is in the target's View.
	Source  *codec.Model
	Options job.Encoding
	// Skipped holds the names of the weights that --skip matches.
	Skipped map[string]bool
	// VariantOf holds the names of some weights' Variants.
	VariantOf map[string]string
	// Spec parses the source's config and checks its weights, on the first call only. Casts never need it.
	Spec func() (*model.Spec, error)
}

// Choice is what a target makes of a model.
type Choice struct {
	// Options are the request's, with whatever it left open chosen.
	Options job.Encoding
	// Symmetric says that the target's format is written without zero points.
	Symmetric bool
	// Except returns the format of a weight that does not get the target's, and why. It returns nil for the others.
	Except func(weight *codec.Weight) (codec.Format, string)
	// DType and Quantization are what the output's config says. Quantization is nil for a dense output.
	DType        tensor.DType
	Quantization map[string]any
	Notes        []string
	// Container is the extension of the output's weights files, or "" for container.Default.
	Container string
	// Spec is the Request's, so that the rest of the planning need not parse the config again.
	Spec func() (*model.Spec, error)
	// Blocks counts the calibrated decoder blocks, and BlockOf gives the one that writes a weight, if any does.
	Blocks  int
	BlockOf map[string]int
}

// Named returns the target for a value of --to.
func Named(name string) (Target, error) {
	target, found := targets[name]
	if !found {
		return nil, job.Refuse("this version of requant has no target named %q", name)
	}
	return target, nil
}

// Decide asks a target for its choice, and applies the checks that every target shares. source is in the target's View.
func Decide(target Target, source *codec.Model, options job.Encoding, variantOf map[string]string) (*Choice, error) {
	if named := loading.StaleFileName(source.Checkpoint); named != "" {
		return nil, job.Refuse("transformers_weights in config.json names %s, and there is no such file: "+
			"restore it, or delete that key if the weights that are there are the right ones", named)
	}
	skipped, err := matchSkips(source, options.Skip)
	if err != nil {
		return nil, err
	}
	spec := sync.OnceValues(func() (*model.Spec, error) { return model.SpecOf(source) })
	request := Request{Source: source, Options: options, Skipped: skipped, VariantOf: variantOf, Spec: spec}
	choice, err := target.Choose(request)
	if err != nil {
		return nil, err
	}
	choice.Spec = spec
	method, _ := choice.Quantization["quant_method"].(string)
	if why := loading.FusedExpertsFault(source, method); why != "" {
		return nil, job.Refuse("%s: use --to fp8 --scales block", why)
	}
	return choice, nil
}

// Unquantized returns the format that leaves a weight as it is or, if it is quantized, as a loader would decode it.
func Unquantized(weight *codec.Weight) codec.Format {
	if !weight.IsFloat() || weight.DType == tensor.F64 {
		return codec.Copy{DType: weight.Parts[0].DType}
	}
	return codec.Dense{DType: weight.DType}
}

const reasonSkipped = "matches --skip"

// matchSkips returns the names of the weights that the patterns match.
func matchSkips(source *codec.Model, patterns []string) (map[string]bool, error) {
	skipped := map[string]bool{}
	for _, pattern := range patterns {
		matcher, err := job.CompileSkip(pattern)
		if err != nil {
			return nil, err
		}
		matched := false
		for _, weight := range source.Weights() {
			if matcher.MatchString(weight.Name) {
				skipped[weight.Name], matched = true, true
			}
		}
		if !matched {
			return nil, job.Refuse("--skip %q matches no tensor; `requant inspect --tensors` lists their names",
				pattern)
		}
	}
	return skipped, nil
}

func (c *Choice) note(notes ...string) { c.Notes = append(c.Notes, notes...) }
