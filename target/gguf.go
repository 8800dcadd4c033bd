package target

import (
	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/container/llamacpp"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/tensor"
)

// ggufTarget writes one GGUF file for llama.cpp, whose matrices have the dtype that --type names.
type ggufTarget struct{}

var ggufTypes = map[string]tensor.DType{job.TypeBF16: tensor.BF16, job.TypeF16: tensor.F16}

func (ggufTarget) View(source *codec.Model, _ job.Encoding) *codec.Model { return source }

func (ggufTarget) Format(options job.Encoding, _ bool) codec.Format {
	return codec.Dense{DType: ggufTypes[options.Type]}
}

func (ggufTarget) Choose(r Request) (*Choice, error) {
	notes, err := llamacpp.Check(r.Source)
	if err != nil {
		return nil, err
	}
	choice := &Choice{Options: r.Options, DType: ggufTypes[r.Options.Type], Container: llamacpp.Extension, Notes: notes}
	choice.Except = func(weight *codec.Weight) (codec.Format, string) {
		switch {
		case len(weight.Shape) < 2:
			return codec.Dense{DType: tensor.F32}, "is a vector, which llama.cpp takes only in F32"
		case r.Skipped[weight.Name]:
			return codec.Dense{DType: codec.AtMostF32(weight.DType)}, reasonSkipped
		}
		return nil, ""
	}
	if r.Options.MaxShardSize != job.DefaultMaxShardSize {
		choice.note("A GGUF output is one file, whatever --max-shard-size says. llama-gguf-split can cut it up.")
	}
	return choice, nil
}
