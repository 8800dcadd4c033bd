package format

import (
	"cmp"
	"encoding/binary"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/safetensors"
)

// companions finds the tensors that a module stores beside its codes. It keeps the first failure.
type companions struct {
	*claims
	module string
	parts  []*safetensors.Tensor
	err    error
}

// optional returns a tensor that the module may lack, or nil.
func (c *companions) optional(suffix string) *safetensors.Tensor {
	part, found := c.Tensor(c.module + suffix)
	if !found {
		return nil
	}
	c.parts = append(c.parts, part)
	c.fail(c.claim(c.parts[0], part))
	return part
}

func (c *companions) required(suffix string) *safetensors.Tensor {
	part := c.optional(suffix)
	if part == nil {
		c.fail(codec.Refuse(c.parts[0], "holds packed codes, but no shard holds %s", c.module+suffix))
	}
	return part
}

// expect checks the dtype and shape of a part, if there is one.
func (c *companions) expect(part *safetensors.Tensor, dtype safetensors.DType, shape ...int) {
	if part != nil && (part.DType != dtype || !slices.Equal(part.Shape, shape)) {
		c.fail(codec.Refuse(part, "is %s %v, and should be %s %v", part.DType, part.Shape, dtype, shape))
	}
}

func (c *companions) fail(err error) { c.err = cmp.Or(c.err, err) }

// weight joins the parts into a weight. It decodes to its scales' dtype, as in the tools that write these formats.
func (c *companions) weight(
	format string, storage codec.Storage, scales *safetensors.Tensor, shape ...int,
) (*codec.Weight, error) {
	if c.err != nil {
		return nil, c.err
	}
	dtype, isFloat := codec.FloatDType(scales.DType)
	if !isFloat {
		return nil, codec.Refuse(scales, "is %s, which is no type for a scale", scales.DType)
	}
	return &codec.Weight{
		Name: c.module + codec.WeightSuffix, Shape: shape, DType: codec.AtMostF32(dtype), Format: format,
		Parts: c.parts, Storage: storage,
	}, nil
}

// groupSizes are the sizes that a config names. One below 1 stands for a whole row.
type groupSizes []int

// pick returns the size that cuts a row into as many groups as it has scales.
func (s groupSizes) pick(c *companions, scales *safetensors.Tensor, groupAxis, columns int) int {
	if scales == nil {
		return columns
	}
	var fitting []int
	for _, size := range s {
		if size < 1 || size > columns {
			size = columns
		}
		if len(scales.Shape) == 2 && ceilDiv(columns, size) == scales.Shape[groupAxis] && !slices.Contains(fitting, size) {
			fitting = append(fitting, size)
		}
	}
	if len(fitting) != 1 {
		c.fail(codec.Refuse(scales, "has shape %v, which does not fit %d inputs in exactly one of "+
			"the config's group sizes, %v", scales.Shape, columns, []int(s)))
		return columns
	}
	return fitting[0]
}

// readIntegers returns a vector of count I32 or I64 values, or nil if the tensor is anything else.
func readIntegers(stored *safetensors.Tensor, count int) []int {
	if stored.Elements() != count || stored.DType != safetensors.I32 && stored.DType != safetensors.I64 {
		return nil
	}
	var values []int
	for word := range slices.Chunk(stored.Copy(), int(stored.Bytes())/count) {
		if stored.DType == safetensors.I32 {
			values = append(values, int(int32(binary.LittleEndian.Uint32(word))))
		} else {
			values = append(values, int(binary.LittleEndian.Uint64(word)))
		}
	}
	return values
}
