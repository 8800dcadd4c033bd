package target

import (
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/format"
	"github.com/requant-project/requant/codec/view"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/target/architecture"
)

// nf4Target stores linear layers in bitsandbytes' NF4, by plain rounding or by calibration.
type nf4Target struct{ linearTarget }

// View also transposes the Conv1D weights that will be quantized, since bitsandbytes makes linear layers of them.
func (t nf4Target) View(source *codec.Model, options job.Encoding) *codec.Model {
	source = t.linearTarget.View(source, options)
	arch := sync.OnceValue(func() *architecture.Architecture { return architecture.Of(source.Checkpoint.Config) })
	skipped := sync.OnceValue(func() map[string]bool {
		skipped, _ := matchSkips(source, options.Skip) // Decide refuses a pattern that is wrong
		return skipped
	})
	return view.Conv1DAsLinear(source, func(name string) bool {
		return arch() != nil && arch().Locate(name).Kind == architecture.Conv1D && !skipped()[name]
	})
}

func (nf4Target) Format(options job.Encoding, _ bool) codec.Format {
	return format.NF4{DoubleQuant: options.DoubleQuant != nil && *options.DoubleQuant}
}

func (nf4Target) Choose(r Request) (*Choice, error) {
	linears, err := chooseLinears(r)
	if err != nil {
		return nil, err
	}
	choice := linears.newChoice(r)
	if err := linears.checkNF4Experts(choice); err != nil {
		return nil, err
	}
	if slices.ContainsFunc(linears.weights, func(w *codec.Weight) bool { return w.Format == format.NameNF4 }) {
		return nil, job.Refuse("it is NF4 already, and quantizing twice would only add error: " +
			"convert the original model")
	}
	if linears.origin == fromTable {
		linears.noteOddShapes(choice)
	}
	linears.castDenseWeights(choice, r.Source)
	dense, err := linears.dense.notConverted()
	if err != nil {
		return nil, err
	}
	choice.Quantization = map[string]any{
		"quant_method":              "bitsandbytes",
		"load_in_4bit":              true,
		"load_in_8bit":              false,
		"bnb_4bit_quant_type":       format.NameNF4,
		"bnb_4bit_use_double_quant": *r.Options.DoubleQuant,
		"bnb_4bit_compute_dtype":    codec.TorchName(r.Source.DType),
		"bnb_4bit_quant_storage":    "uint8",
		"llm_int8_skip_modules":     dense,
	}
	if r.Options.Calibrated {
		return choice, calibrateNF4(choice, r, linears)
	}
	return choice, nil
}

// noteOddShapes warns of a layer that bitsandbytes' kernel for AVX-512 with BF16 does not take. Its others take any.
func (c *linearChoice) noteOddShapes(choice *Choice) {
	const rowsInTile = 32
	for _, weight := range c.weights {
		if weight.Shape[0]%rowsInTile != 0 || weight.Shape[1]%quant.NF4BlockSize != 0 {
			choice.note(fmt.Sprintf("On a CPU with AVX-512 BF16, bitsandbytes fails on shapes such as %v of %s; "+
				"--skip keeps such layers dense.", weight.Shape, weight.Name))
			return
		}
	}
}

// calibrateNF4 gives each decoder block a unit.
func calibrateNF4(choice *Choice, r Request, linears *linearChoice) error {
	spec, err := calibratable(r, "calibration", "plain NF4 does not")
	if err != nil {
		return err
	}
	for _, weight := range linears.weights {
		if weight.Shape[1]%quant.NF4BlockSize != 0 {
			return weight.Refuse("has %d inputs, and calibrated NF4 needs a multiple of %d; "+
				"--skip %s keeps it dense, and plain NF4 takes any width",
				weight.Shape[1], quant.NF4BlockSize, strings.TrimSuffix(weight.Name, codec.WeightSuffix))
		}
	}
	choice.Blocks, choice.BlockOf = spec.Layers, blockWeights(r.Source, spec, linears.quantized)
	return nil
}

// checkNF4Experts is checkExperts for NF4, in which vLLM reads no skip list for experts and expects all to be packed.
func (c *linearChoice) checkNF4Experts(choice *Choice) error {
	if c.leavesExpertsDense {
		if c.packsExperts {
			return job.Refuse("nothing loads NF4 in which only some blocks' routed experts stay dense: " +
				"keep them all dense with --skip experts, skip none of them and add --pack-experts, or use --to fp8")
		}
		choice.note("vLLM cannot load NF4 with dense experts; transformers can. " +
			"For a smaller output, quantize the experts too with --to fp8, or with --pack-experts for vLLM alone.")
	}
	return c.checkExperts(choice, "NF4", "AWQ (--to awq)")
}
