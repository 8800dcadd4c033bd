package target

import (
	"regexp"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/view"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/target/loading"
	"github.com/requant-project/requant/tensor"
)

// castTarget stores every float weight in one dtype. It works for any architecture.
type castTarget struct{ dtype tensor.DType }

// View fuses the experts that loaders need fused, and gives Conv1D weights the order of dense ones.
func (castTarget) View(source *codec.Model, _ job.Encoding) *codec.Model {
	if loading.NeedsFusedExperts(source) {
		source = model.StackedExperts(source)
	}
	return view.DenseConv1D(source)
}

func (t castTarget) Format(job.Encoding, bool) codec.Format { return codec.Dense{DType: t.dtype} }

// needsF32 matches the small tensors that models keep in F32 whatever their dtype:
// routing biases, rotary frequencies and state-space time constants.
var needsF32 = regexp.MustCompile(`(^|\.)(e_score_correction_bias|expert_bias|inv_freq|A_log|dt_bias)$`)

func (t castTarget) Choose(r Request) (*Choice, error) {
	choice := &Choice{Options: r.Options, DType: t.dtype}
	choice.Except = func(weight *codec.Weight) (codec.Format, string) {
		switch {
		case !weight.IsFloat():
			return Unquantized(weight), "is not a float"
		case r.Skipped[weight.Name]:
			return Unquantized(weight), reasonSkipped
		case weight.DType == tensor.F32 && t.dtype != tensor.F32 && needsF32.MatchString(weight.Name):
			return Unquantized(weight), "needs full precision"
		}
		return nil, ""
	}
	isBF16 := func(w *codec.Weight) bool { return w.IsFloat() && w.DType == tensor.BF16 }
	if t.dtype == tensor.F16 && slices.ContainsFunc(r.Source.Weights(), isBF16) {
		choice.note("F16 has a narrower range than BF16. The weights are checked to fit; " +
			"activations in an F16 engine may still overflow.")
	}
	return choice, nil
}
