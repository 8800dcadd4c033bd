package target

import (
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/format"
	"github.com/requant-project/requant/job"
)

// int8Target stores linear layers as 8-bit integers in compressed-tensors, and leaves activations alone (W8A16).
type int8Target struct{ linearTarget }

func (int8Target) Format(job.Encoding, bool) codec.Format { return format.Int8{} }

func (int8Target) Choose(r Request) (*Choice, error) {
	linears, err := chooseLinears(r)
	if err != nil {
		return nil, err
	}
	if linears.leavesExpertsDense {
		return nil, job.Refuse("transformers 5 does not load dense experts beside packed int8, " +
			"and would run on random weights: skip none of them, or use --to fp8")
	}
	if err := linears.checkPackedIntegers(r.Source); err != nil {
		return nil, err
	}
	for _, weight := range linears.weights {
		if !(format.Int8{}).Fits(weight.Shape) {
			return nil, weight.Refuse("has %d inputs, and int8 needs a multiple of 4; --skip %s keeps it dense",
				weight.Shape[1], strings.TrimSuffix(weight.Name, codec.WeightSuffix))
		}
	}
	choice := linears.newChoice(r)
	linears.noteRequantizing(choice)
	choice.Quantization = linears.compressedConfig("pack-quantized", map[string]any{"weights": int8Scheme()})
	return choice, nil
}

func int8Scheme() map[string]any {
	return map[string]any{"num_bits": 8, "type": "int", "symmetric": true, "strategy": "channel"}
}
