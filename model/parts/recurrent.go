package parts

import "github.com/requant-project/requant/tensor"

// recurrentSpec describes the small weights that DeltaNet and Mamba-2 both have: a causal convolution
// before the scan, and each head's rate of decay.
type recurrentSpec struct {
	at                    Path
	heads, channels, taps int
	convolutionBias       bool
}

func (s recurrentSpec) vectors() []Parameter {
	vectors := []Parameter{
		s.at.Vector("A_log", s.heads), s.at.Vector("dt_bias", s.heads),
		s.at.Vector("conv1d.weight", s.channels, 1, s.taps),
	}
	if s.convolutionBias {
		vectors = append(vectors, s.at.Vector("conv1d.bias", s.channels))
	}
	return vectors
}

func (s recurrentSpec) build(b *Builder) recurrent {
	vectors := s.vectors()
	load := func(i int) *tensor.Tensor { return b.weights.Vector(vectors[i]) }
	r := recurrent{logRate: load(0), stepBias: load(1), taps: load(2)}
	if s.convolutionBias {
		r.bias = load(3)
	}
	return r
}

// recurrent holds the weights of a recurrentSpec. bias may be nil.
type recurrent struct{ logRate, stepBias, taps, bias *tensor.Tensor }

// convolve applies the convolution and SiLU to its channels, which come as consecutive parts [batch, tokens, width].
func (r recurrent) convolve(parts ...*tensor.Tensor) (results []*tensor.Tensor) {
	first := 0
	for _, part := range parts {
		width := part.Dim(-1)
		sums := part.CausalConv(r.taps.Narrow(0, first, width).Squeeze(1))
		if r.bias != nil {
			unbiased := sums
			sums = unbiased.Add(r.bias.Narrow(0, first, width))
			unbiased.Free()
		}
		results = append(results, sums.SiLU())
		sums.Free()
		first += width
	}
	return results
}

// timeStep turns a projection [batch, tokens, heads] into each token's step.
func (r recurrent) timeStep(projected *tensor.Tensor) *tensor.Tensor {
	return projected.Add(r.stepBias).Softplus()
}

// logDecay is the logarithm of what each head keeps of its state over a time step.
func (r recurrent) logDecay(step *tensor.Tensor) *tensor.Tensor {
	return step.Mul(r.logRate.Exp().Neg())
}

// split cuts the last axis into consecutive views of the given widths.
func split(x *tensor.Tensor, widths ...int) (views []*tensor.Tensor) {
	first := 0
	for _, width := range widths {
		views = append(views, x.Narrow(-1, first, width))
		first += width
	}
	return views
}

// inHeads reshapes [batch, tokens, ...] to [batch, tokens, heads, width].
func inHeads(x *tensor.Tensor, width int) *tensor.Tensor {
	return x.Reshape(x.Dim(0), x.Dim(1), -1, width)
}

// joinHeads undoes inHeads.
func joinHeads(x *tensor.Tensor) *tensor.Tensor { return x.Reshape(x.Dim(0), x.Dim(1), -1) }
