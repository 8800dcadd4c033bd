//go:build cuda

package cuda

import (
	"math"
	"slices"

	"gorgonia.org/cu"

	"github.com/requant-project/requant/tensor"
)

const maxOperands = 6

type strided struct {
	array
	strides [tensor.MaxRank]int
}

// mapArgs is the twin of MapArgs in kernels/elementwise.cu. Axes are listed innermost first.
type mapArgs struct {
	count, rank  int
	shape        [tensor.MaxRank]int
	operands     [maxOperands]strided
	op           int
	scale, shift float32
}

// mapping holds the arguments of an elementwise launch while they are built.
type mapping struct {
	mapArgs
	width int
}

// newMapping lays out views of one shape, the first of which is written, in as few axes as they allow.
func (b *backend) newMapping(views ...tensor.View) *mapping {
	m := &mapping{mapArgs: mapArgs{count: elements(views[0].Shape)}, width: 1}
	for i, v := range views {
		m.operands[i].array = b.array(v)
	}
	for axis, length := range slices.Backward(views[0].Shape) {
		switch {
		case length == 1:
		case m.continuedBy(views, axis):
			m.shape[m.rank-1] *= length
		default:
			for i, v := range views {
				m.operands[i].strides[m.rank] = v.Strides[axis]
			}
			m.shape[m.rank] = length
			m.rank++
		}
	}
	if m.allowsVectors(views) {
		m.width = vectorWidth
		m.shape[0] /= vectorWidth
		m.count /= vectorWidth
	}
	return m
}

// continuedBy reports whether, in every view, an axis can be merged with the outermost axis so far.
func (m *mapping) continuedBy(views []tensor.View, axis int) bool {
	for i, v := range views {
		if m.rank == 0 || v.Strides[axis] != m.operands[i].strides[m.rank-1]*m.shape[m.rank-1] {
			return false
		}
	}
	return true
}

// allowsVectors reports whether each operand either repeats along the innermost axis or holds aligned vectors.
func (m *mapping) allowsVectors(views []tensor.View) bool {
	if m.shape[0]%vectorWidth != 0 || m.operands[0].strides[0] != 1 {
		return false
	}
	misaligned := func(stride int) bool { return stride%vectorWidth != 0 }
	for i, v := range views {
		strides := m.operands[i].strides[:]
		if strides[0] != 0 &&
			(strides[0] != 1 || misaligned(v.Offset) || slices.ContainsFunc(strides[1:], misaligned)) {
			return false
		}
	}
	return true
}

func (b *backend) launchMapping(name string, m *mapping) {
	launchItems(b, kernel{"elementwise", name}.wide(m.width), m.count, &m.mapArgs)
}

func (b *backend) Fill(dst tensor.View, value float64) {
	m := b.newMapping(dst)
	switch {
	case dst.DType.IsFloat():
		m.op = int(math.Float32bits(float32(value)))
	case dst.DType == tensor.I32:
		m.op = int(int32(value))
	case value != 0:
		m.op = 1
	}
	b.launchMapping("fill", m)
}

func (b *backend) Copy(dst, src tensor.View) {
	m := b.newMapping(dst, src)
	if dst.DType == src.DType {
		m.operands[0].verbatim()
		m.operands[1].verbatim()
	}
	b.launchMapping("copy", m)
}

// converted returns a contiguous copy of a view, for the caller to free.
func (b *backend) converted(v tensor.View, dtype tensor.DType) tensor.View {
	result := b.scratch(dtype, v.Shape...)
	b.Copy(result, v)
	return result
}

func (b *backend) Unary(op tensor.UnaryOp, dst, src tensor.View) {
	m := b.newMapping(dst, src)
	m.op = int(op)
	b.launchMapping("unary", m)
}

func (b *backend) Affine(dst, src tensor.View, scale, shift float64) {
	m := b.newMapping(dst, src)
	m.scale, m.shift = float32(scale), float32(shift)
	b.launchMapping("affine", m)
}

func (b *backend) Binary(op tensor.BinaryOp, dst, left, right tensor.View) {
	m := b.newMapping(dst, left, right)
	m.op = int(op)
	b.launchMapping("binary", m)
}

// BinaryScalar implements tensor.ScalarOperands.
func (b *backend) BinaryScalar(op tensor.BinaryOp, dst, left tensor.View, right float32) {
	m := b.newMapping(dst, left)
	m.op, m.scale = int(op), right
	b.launchMapping("binary", m)
}

func (b *backend) Where(dst, cond, left, right tensor.View) {
	m := b.newMapping(dst, cond, left, right)
	for i := range m.operands {
		m.operands[i].verbatim()
	}
	b.launchMapping("where", m)
}

// adamWArgs is the twin of AdamWArgs in kernels/adamw.cu.
type adamWArgs struct {
	parameter, gradient                      array
	mean, variance                           cu.DevicePtr
	count                                    int
	beta1, rest1, beta2, rest2               float32
	epsilon, decay, stepSize, rootCorrection float32
}

func (b *backend) AdamW(param, grad, mean, variance tensor.View, step tensor.AdamWStep) {
	count := elements(param.Shape)
	width := widthFor(count, param, grad, mean, variance)
	launchItems(b, kernel{"adamw", "adamw"}.wide(width), count/width, &adamWArgs{
		parameter: b.array(param), gradient: b.array(grad), mean: b.start(mean), variance: b.start(variance),
		count: count,
		beta1: float32(step.Beta1), rest1: float32(1 - step.Beta1),
		beta2: float32(step.Beta2), rest2: float32(1 - step.Beta2),
		epsilon: float32(step.Epsilon), decay: float32(step.Decay),
		stepSize: float32(step.StepSize), rootCorrection: float32(step.RootCorrection),
	})
}
