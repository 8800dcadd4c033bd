package tensor

import "math"

// AdamW is torch.optim.AdamW: Adam with decoupled weight decay. Its fields may change between steps.
type AdamW struct {
	LearningRate float64
	Beta1, Beta2 float64
	Epsilon      float64
	WeightDecay  float64

	states []adamState
}

type adamState struct {
	variable, mean, variance *Tensor
	steps                    float64
}

// NewAdamW makes an optimizer with PyTorch's defaults. Its two moments per variable are
// F32 (F64 for F64), and belong to the current scope.
func NewAdamW(variables ...*Tensor) *AdamW {
	optimizer := &AdamW{LearningRate: 1e-3, Beta1: 0.9, Beta2: 0.999, Epsilon: 1e-8, WeightDecay: 1e-2}
	seen := map[*Tensor]bool{}
	for _, v := range variables {
		checkVariable("NewAdamW", v)
		if seen[v] {
			panic(misuse("NewAdamW", ErrArgument, "the variable %v is listed twice", v))
		}
		seen[v] = true
		moment := func() *Tensor { return v.device.Zeros(wideType(v.dtype), v.shape...) }
		optimizer.states = append(optimizer.states, adamState{variable: v, mean: moment(), variance: moment()})
	}
	return optimizer
}

// Step updates each variable that has a gradient, in one pass over its memory.
// Tensors and tapes that shared a variable's storage keep its old values.
func (o *AdamW) Step() {
	validBetas := min(o.Beta1, o.Beta2) >= 0 && max(o.Beta1, o.Beta2) < 1
	valid := validBetas && o.LearningRate >= 0 && o.Epsilon >= 0 && o.WeightDecay >= 0
	if !valid {
		panic(misuse("AdamW", ErrArgument,
			"want betas in [0, 1) and no negative learning rate, epsilon or weight decay"))
	}
	for i := range o.states {
		state := &o.states[i]
		checkLive("AdamW", state.variable, state.mean, state.variance)
		if state.variable.node.grad != nil {
			o.update(state)
		}
	}
}

func (o *AdamW) update(state *adamState) {
	v, d := state.variable, state.variable.device
	defer d.leave(d.enter())
	if !v.writable() {
		own := v.emptyLike().set(v)
		v.storage, own.storage = own.storage, v.storage
		v.layout, own.layout = own.layout, v.layout
	}
	state.steps++
	count := v.Len()
	mean, variance := state.mean.dense(count), state.variance.dense(count)
	d.backend.AdamW(v.dense(count), v.node.grad.dense(count), mean, variance, AdamWStep{
		Beta1:          o.Beta1,
		Beta2:          o.Beta2,
		Epsilon:        o.Epsilon,
		Decay:          1 - o.LearningRate*o.WeightDecay,
		StepSize:       o.LearningRate / (1 - math.Pow(o.Beta1, state.steps)),
		RootCorrection: math.Sqrt(1 - math.Pow(o.Beta2, state.steps)),
	})
}

// ZeroGrad drops every variable's gradient.
func (o *AdamW) ZeroGrad() {
	for _, state := range o.states {
		state.variable.ZeroGrad()
	}
}

// Free frees the moments before their scope ends.
func (o *AdamW) Free() {
	for _, state := range o.states {
		state.mean.Free()
		state.variance.Free()
	}
}
