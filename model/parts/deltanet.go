package parts

import (
	"math"

	"github.com/requant-project/requant/tensor"
)

// DeltaNetSpec describes Gated DeltaNet: linear attention by the gated delta rule, after a short convolution
// and before a gated norm on each head.
type DeltaNetSpec struct {
	Module     string
	KeyHeads   int `key:"linear_num_key_heads"`
	ValueHeads int `key:"linear_num_value_heads"`
	KeyDim     int `key:"linear_key_head_dim"`
	ValueDim   int `key:"linear_value_head_dim"`
	Taps       int `key:"linear_conv_kernel_dim"`
	// Norm has one weight for all heads.
	Norm Norm
	// Fused says that two layers, in_proj_qkvz and in_proj_ba, take the place of four.
	// Their rows are grouped by key head.
	Fused bool
}

func (s DeltaNetSpec) widths() (keys, values int) {
	return s.KeyHeads * s.KeyDim, s.ValueHeads * s.ValueDim
}

// projections returns the layers that give the queries, keys, values and the output's gate z,
// and the narrow ones that give each head's beta and time step.
func (s DeltaNetSpec) projections(block Path) (wide, narrow []Linear) {
	at := block.Child(s.Module)
	keys, values := s.widths()
	if s.Fused {
		return []Linear{at.Linear("in_proj_qkvz", 2*keys+2*values, at.Hidden, false)},
			[]Linear{at.Sensitive("in_proj_ba", 2*s.ValueHeads, at.Hidden)}
	}
	wide = []Linear{
		at.Linear("in_proj_qkv", 2*keys+values, at.Hidden, false), at.Linear("in_proj_z", values, at.Hidden, false),
	}
	narrow = []Linear{
		at.Sensitive("in_proj_b", s.ValueHeads, at.Hidden), at.Sensitive("in_proj_a", s.ValueHeads, at.Hidden),
	}
	return wide, narrow
}

func (s DeltaNetSpec) output(block Path) Linear {
	return block.Child(s.Module).Linear("out_proj", block.Hidden, s.ValueHeads*s.ValueDim, false)
}

func (s DeltaNetSpec) norm(block Path) *Norm { return block.Child(s.Module).Norm(&s.Norm, s.ValueDim) }

func (s DeltaNetSpec) recurrent(block Path) recurrentSpec {
	keys, values := s.widths()
	return recurrentSpec{at: block.Child(s.Module), heads: s.ValueHeads, channels: 2*keys + values, taps: s.Taps}
}

// Kind implements Branch.
func (DeltaNetSpec) Kind() string { return "linear attention" }

// Mappings implements Branch.
func (s DeltaNetSpec) Mappings(block Path, pre *Norm) []Mapping {
	wide, narrow := s.projections(block)
	input := afterNorm(pre, wide...)
	input.Routers = narrow
	return []Mapping{input, afterNorm(s.norm(block), s.output(block))}
}

// Vectors implements Branch.
func (s DeltaNetSpec) Vectors(block Path) []Parameter {
	return append(s.recurrent(block).vectors(), s.norm(block).Parameter())
}

// Cost implements Branch. A token reads its head's state twice, and writes it once.
func (s DeltaNetSpec) Cost(Path, int) Cost {
	keys, values := s.widths()
	return Cost{Multiplications: 3 * float64(values) * float64(s.KeyDim), Activations: 8*int64(keys) + 8*int64(values)}
}

// Build implements Branch.
func (s DeltaNetSpec) Build(block Path, b *Builder) Layer {
	wide, narrow := s.projections(block)
	d := &DeltaNet{
		Wide: make([]Layer, len(wide)), Narrow: make([]Layer, len(narrow)), Norm: b.Norm(s.norm(block)),
		spec: s, recurrent: s.recurrent(block).build(b),
	}
	for i := range wide {
		b.Linear(&d.Wide[i], wide[i])
		b.Linear(&d.Narrow[i], narrow[i])
	}
	b.Linear(&d.Output, s.output(block))
	return d
}

// DeltaNet runs a DeltaNetSpec.
type DeltaNet struct {
	Wide, Narrow []Layer
	Norm, Output Layer

	spec DeltaNetSpec
	recurrent
}

// deltaInputs are the projections of a DeltaNet's input, each [batch, tokens, width].
type deltaInputs struct{ query, key, value, gate, beta, step *tensor.Tensor }

// Forward starts each window of the batch from an empty state.
func (d *DeltaNet) Forward(x *tensor.Tensor) *tensor.Tensor {
	in, keyDim, valueDim := d.project(x), d.spec.KeyDim, d.spec.ValueDim
	convolved := d.convolve(in.query, in.key, in.value)
	query := withLength(inHeads(convolved[0], keyDim), 1/math.Sqrt(float64(keyDim)))
	key, value := withLength(inHeads(convolved[1], keyDim), 1), inHeads(convolved[2], valueDim)
	mixed := tensor.GatedDeltaRule(query, key, value, d.logDecay(d.timeStep(in.step)), in.beta.Sigmoid())
	return d.Output.Forward(in.gate.SwiGLU(joinHeads(d.Norm.Forward(mixed))))
}

func (d *DeltaNet) project(x *tensor.Tensor) deltaInputs {
	s := d.spec
	keys, values := s.widths()
	if !s.Fused {
		qkv := split(d.Wide[0].Forward(x), keys, keys, values)
		return deltaInputs{qkv[0], qkv[1], qkv[2], d.Wide[1].Forward(x), d.Narrow[0].Forward(x), d.Narrow[1].Forward(x)}
	}
	ungroup := func(fused Layer, widths ...int) []*tensor.Tensor {
		parts := split(fused.Forward(x).Reshape(x.Dim(0), x.Dim(1), s.KeyHeads, -1), widths...)
		for i, part := range parts {
			parts[i] = joinHeads(part)
		}
		return parts
	}
	group := s.ValueHeads / s.KeyHeads
	qkvz := ungroup(d.Wide[0], s.KeyDim, s.KeyDim, group*s.ValueDim, group*s.ValueDim)
	ba := ungroup(d.Narrow[0], group, group)
	return deltaInputs{qkvz[0], qkvz[1], qkvz[2], qkvz[3], ba[0], ba[1]}
}

// withLength scales each vector along the last axis to a length: x / sqrt(sum(x²) + epsilon) * length.
func withLength(x *tensor.Tensor, length float64) *tensor.Tensor {
	const epsilon = 1e-6
	width := float64(x.Dim(-1))
	return x.RMSNorm(x.Device().Full(x.DType(), length/math.Sqrt(width), x.Dim(-1)), epsilon/width)
}
