//go:build cuda

package cuda

import (
	"gorgonia.org/cu"

	"github.com/requant-project/requant/cuda/internal/cublas"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// decodeWidth is how many elements a thread decodes on the fast path.
const decodeWidth = 8

// packing is all that the back end knows of a packed format. To be uploaded packed, a new format needs
// a function that returns one, a case in packingOf, and a kernel.
type packing struct {
	// parts are the byte strings to upload.
	parts [][]byte
	// decode launches the format's kernel, given where the parts lie.
	decode func(b *backend, run decodeRun, parts []cu.DevicePtr)
}

func packingOf(w tensor.Packed) (packing, error) {
	switch w := w.(type) {
	case *quant.NF4:
		return nf4Packing(w)
	case *quant.MXFP4:
		return nf4Packing(w.InNF4Layout())
	case *quant.FP8:
		return fp8Packing(w)
	case *quant.Int4:
		return int4Packing(w)
	}
	return expandedPacking(w), nil
}

// expandedPacking serves a format that has no kernel: the host decodes the weight, and the GPU holds it in its dtype.
func expandedPacking(w tensor.Packed) packing {
	const tileSize = 4096
	count, dtype := elements(w.Shape()), w.DType()
	data, tile := make([]byte, count*dtype.Size()), make([]float32, tileSize)
	for first := 0; first < count; first += tileSize {
		values := tile[:min(tileSize, count-first)]
		w.Decode(values, first)
		quant.Fast.Narrow(data[first*dtype.Size():], values, dtype)
	}
	return packing{[][]byte{data}, func(b *backend, run decodeRun, at []cu.DevicePtr) {
		result := contiguous(&buffer{address: run.result.address}, tensor.DType(run.result.dtype), run.count)
		whole := contiguous(&buffer{address: at[0]}, dtype, count)
		b.Copy(result, narrowed(whole, 0, run.first, run.count))
	}}
}

// decodeRun is the twin of DecodeRun in kernels/decode.cuh.
type decodeRun struct {
	result                 array
	rounding, first, count int
}

// width is how many elements a thread can take, where aligned runs of span elements share their scale.
func (r decodeRun) width(span int) int {
	if (span|r.first|r.count)%decodeWidth == 0 && r.result.address%16 == 0 {
		return decodeWidth
	}
	return 1
}

// packedWeight is the buffer that BorrowPacked returns.
type packedWeight struct {
	packing  packing
	parts    []tensor.Buffer
	shape    []int
	rounding tensor.DType
}

func (b *backend) BorrowPacked(w tensor.Packed) (tensor.Buffer, error) {
	packing, err := packingOf(w)
	if err != nil {
		return nil, b.failure("uploading a packed weight", err)
	}
	weight := &packedWeight{packing: packing, shape: w.Shape(), rounding: w.DType()}
	for _, host := range packing.parts {
		part, err := b.Borrow(host)
		if err != nil {
			b.Free(weight)
			return nil, err
		}
		weight.parts = append(weight.parts, part)
	}
	return weight, nil
}

// Unpack also takes a dst of the weight's own dtype.
func (b *backend) Unpack(dst tensor.View, w tensor.Buffer, first int) {
	weight := w.(*packedWeight)
	parts := make([]cu.DevicePtr, len(weight.parts))
	for i, part := range weight.parts {
		parts[i] = b.address(part)
	}
	weight.packing.decode(b, decodeRun{b.array(dst), int(weight.rounding), first, elements(dst.Shape)}, parts)
}

// PackedMatMul decodes a slab of the weight's rows at a time. Going forward each slab gives
// some columns of the result, and going backward a term of all of them.
func (b *backend) PackedMatMul(dst, x tensor.View, w tensor.Buffer, backward bool, p tensor.Precision) {
	weight := w.(*packedWeight)
	outputs, inputs := weight.shape[0], weight.shape[1]
	how := arithmeticFor(x.DType, weight.rounding, min(p, tensor.Fast)) // Unpack cannot round twice
	dtype := how.dtype
	step := min(b.slabLines(inputs, dtype), outputs)

	left, freeLeft := b.operand(reshaped(x, 1, x.Shape[0], x.Shape[1]), dtype)
	defer freeLeft()
	resultType := dtype
	if backward && step < outputs {
		resultType = tensor.F32 // partial sums must not be rounded
	}
	result, finish := b.resultFor(reshaped(dst, 1, dst.Shape[0], dst.Shape[1]), resultType)
	defer finish()
	slab := b.scratch(dtype, 1, step, inputs)
	defer b.Free(slab.Buffer)

	for from := 0; from < outputs; from += step {
		count := min(step, outputs-from)
		rows := narrowed(slab, 1, 0, count)
		b.Unpack(rows, w, from*inputs)
		options := cublas.Options{InTF32: how.inTF32, Accumulate: backward && from > 0}
		if backward {
			b.multiply(result, narrowed(left, 2, from, count), rows, options)
		} else {
			b.multiply(narrowed(result, 2, from, count), left, transposed(rows), options)
		}
	}
}
