package format

import (
	"bytes"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/quant"
)

// The suffixes of a module's tensors in AWQ's GEMM layout and in GPTQ.
const (
	transposedCodes  = ".qweight"
	transposedScales = ".scales"
	transposedZeros  = ".qzeros"
	gptqGroups       = ".g_idx"
)

// The suffixes of a module's tensors in compressed-tensors.
const (
	packedCodes  = ".weight_packed"
	packedScales = ".weight_scale"
	packedZeros  = ".weight_zero_point"
	packedShape  = ".weight_shape"
	packedGroups = ".weight_g_idx"
)

// int4Settings is what a config says of a model's 4-bit integer weights.
type int4Settings struct {
	codesSuffix string
	find        func(c *companions, settings int4Settings) (*codec.Weight, error)
	groupSizes  groupSizes
	// someSymmetric and someAsymmetric say whether the config has modules that need no zero points, and ones that do.
	someSymmetric, someAsymmetric bool
	// zeroBias is what to add to a word of zero points. The first GPTQ format subtracts one from each,
	// a word at a time, so that a zero borrows from its neighbour.
	zeroBias uint32
	// otherLabel is the setting that would select the other GPTQ format.
	otherLabel string
	// needsGroupIndex says that every module's groups are in activation order.
	needsGroupIndex bool
}

// groupIndex finds the tensor that gives each column's group, or returns nil for consecutive groups.
func (c *companions) groupIndex(suffix string, settings int4Settings, groupSize, columns int) *safetensors.Tensor {
	index := c.optional(suffix)
	if index == nil && settings.needsGroupIndex && groupSize < columns {
		c.fail(codec.Refuse(c.parts[0], "has its groups in activation order, says the config, but no shard holds %s",
			c.module+suffix))
	}
	c.expect(index, safetensors.I32, columns)
	return index
}

// checkBits refuses a module of another width than 4 bits, which its scales and packed zero points reveal.
func (c *companions) checkBits(scales, zeros *safetensors.Tensor) {
	if scales == nil || zeros == nil || len(scales.Shape) != 2 || len(zeros.Shape) != 2 || scales.Elements() == 0 {
		return
	}
	for _, bits := range []int{2, 3, 8} {
		if zeros.Shape[0] == scales.Shape[0] && 32*zeros.Shape[1] == bits*scales.Shape[1] {
			c.fail(codec.Refuse(c.parts[0], "holds %d-bit codes, and requant reads only 4-bit ones", bits))
		}
	}
}

func gemmZeros(rows, groups int) zeroWords {
	return zeroWords{rows, groups, true, [codesPerWord]int{0, 4, 1, 5, 2, 6, 3, 7}}
}

func findGEMM(c *companions, settings int4Settings) (*codec.Weight, error) {
	codes := c.parts[0]
	rows, columns := codes.Shape[1]*codesPerWord, codes.Shape[0]
	if columns%codesPerWord != 0 {
		return nil, codec.Refuse(codes, "has %d inputs, which is no multiple of 8", columns)
	}
	storage := transposedStorage(c, settings, quant.Interleaved, gemmZeros(rows, 0), columns)
	return c.weight(NameGEMM, storage, storage.scales, rows, columns)
}

// transposedStorage finds the scales and zero points that GEMM and GPTQ store alike, and fills in the count of groups.
func transposedStorage(
	c *companions, settings int4Settings, order quant.Int4Order, words zeroWords, columns int,
) int4Storage {
	scales, zeros := c.required(transposedScales), c.required(transposedZeros)
	c.checkBits(scales, zeros)
	size := settings.groupSizes.pick(c, scales, 0, columns)
	words.groups = ceilDiv(columns, size)
	if scales != nil {
		c.expect(scales, scales.DType, words.groups, words.rows)
	}
	c.expect(zeros, safetensors.I32, words.groups, words.rows/codesPerWord)
	symmetric := settings.someSymmetric && !settings.someAsymmetric
	return int4Storage{order: order, groupSize: size, symmetric: symmetric, scales: scales, zeros: func() ([]byte, error) {
		return words.unpack(zeros.Data(), settings.zeroBias), nil
	}}
}

func readInt4Scheme(config quantizationConfig, weights *compressedWeights, settings *quantization) bool {
	if weights.Type != "int" || weights.Bits != 4 || config.Format == "marlin-24" {
		return false
	}
	int4 := &settings.Int4
	int4.codesSuffix, int4.find = packedCodes, findPackedInt4
	int4.groupSizes = append(int4.groupSizes, weights.GroupSize)
	int4.someSymmetric = int4.someSymmetric || weights.isSymmetric()
	int4.someAsymmetric = int4.someAsymmetric || !weights.isSymmetric()
	int4.needsGroupIndex = len(config.Groups) == 1 && weights.hasActOrder()
	return true
}

func findPackedInt4(c *companions, settings int4Settings) (*codec.Weight, error) {
	codes, shape, scales := c.parts[0], c.required(packedShape), c.required(packedScales)
	if c.err != nil {
		return nil, c.err
	}
	dims := readIntegers(shape, 2)
	if dims == nil || dims[0] != codes.Shape[0] || dims[1] < 1 || ceilDiv(dims[1], codesPerWord) != codes.Shape[1] {
		return nil, codec.Refuse(shape, "is %s %v holding %v, which is not the shape of 4-bit codes packed to %v",
			shape.DType, shape.Shape, dims, codes.Shape)
	}
	rows, columns := dims[0], dims[1]
	storage := int4Storage{order: quant.ByRows, groupSize: settings.groupSizes.pick(c, scales, 1, columns), scales: scales}
	storage.groupIndex = c.groupIndex(packedGroups, settings, storage.groupSize, columns)
	words := zeroWords{rows, ceilDiv(columns, storage.groupSize), false, nibblesInOrder}
	c.expect(scales, scales.DType, rows, words.groups)
	storage.symmetric, storage.zeros = !settings.someAsymmetric, findPackedZeros(c, settings, words)
	return c.weight(NamePackedInt4, storage, scales, rows, columns)
}

func findPackedZeros(c *companions, settings int4Settings, words zeroWords) func() ([]byte, error) {
	find := c.required
	if settings.someSymmetric {
		find = c.optional
	}
	stored := find(packedZeros)
	// Early versions of compressed-tensors stored zero points unpacked, and signed.
	isUnpacked := stored != nil && stored.DType == safetensors.I8
	if isUnpacked {
		c.expect(stored, safetensors.I8, words.rows, words.groups)
	} else {
		c.expect(stored, safetensors.I32, ceilDiv(words.rows, codesPerWord), words.groups)
	}
	return func() ([]byte, error) {
		zeros := bytes.Repeat([]byte{symmetricZero}, words.rows*words.groups)
		switch {
		case isUnpacked:
			for i, signed := range stored.Data() {
				zeros[i] += signed
			}
		case stored != nil:
			zeros = words.unpack(stored.Data(), 0)
		}
		if slices.Max(zeros) > 15 {
			return nil, codec.Refuse(stored, "holds zero points outside -8 to 7")
		}
		if !settings.someAsymmetric && !areSymmetric(zeros) {
			return nil, codec.Refuse(stored, "holds zero points that loaders would ignore, "+
				"because config.json does not say \"symmetric\": false")
		}
		return zeros, nil
	}
}

func areSymmetric(zeros []byte) bool { return bytes.Count(zeros, []byte{symmetricZero}) == len(zeros) }
