// Package safetensors reads and writes the safetensors container: a length, a JSON header and raw
// little-endian tensors. Files are read through a read-only memory mapping.
package safetensors

import (
	"errors"
	"fmt"
	"math"
	"math/bits"
)

// DType is an element type, spelled as in a file's header.
type DType string

// The element types of the format.
const (
	U64        DType = "U64"
	I64        DType = "I64"
	F64        DType = "F64"
	C64        DType = "C64"
	F32        DType = "F32"
	U32        DType = "U32"
	I32        DType = "I32"
	BF16       DType = "BF16"
	F16        DType = "F16"
	U16        DType = "U16"
	I16        DType = "I16"
	F8E5M2FNUZ DType = "F8_E5M2FNUZ"
	F8E4M3FNUZ DType = "F8_E4M3FNUZ"
	F8E8M0     DType = "F8_E8M0"
	F8E4M3     DType = "F8_E4M3"
	F8E5M2     DType = "F8_E5M2"
	I8         DType = "I8"
	U8         DType = "U8"
	F6E3M2     DType = "F6_E3M2"
	F6E2M3     DType = "F6_E2M3"
	F4         DType = "F4"
	Bool       DType = "BOOL"
)

// writeOrder is the reference writer's order. Wide types go first, which aligns every tensor without padding.
var writeOrder = []DType{
	U64, I64, F64, C64, F32, U32, I32, BF16, F16, U16, I16,
	F8E5M2FNUZ, F8E4M3FNUZ, F8E8M0, F8E4M3, F8E5M2, I8, U8, F6E3M2, F6E2M3, F4, Bool,
}

// Bits returns the width of one element, or 0 for an unknown type.
func (d DType) Bits() int {
	switch d {
	case U64, I64, F64, C64:
		return 64
	case F32, U32, I32:
		return 32
	case BF16, F16, U16, I16:
		return 16
	case F8E5M2FNUZ, F8E4M3FNUZ, F8E8M0, F8E4M3, F8E5M2, I8, U8, Bool:
		return 8
	case F6E3M2, F6E2M3:
		return 6
	case F4:
		return 4
	}
	return 0
}

// Info describes a tensor apart from its data. An empty shape is a scalar.
type Info struct {
	Name  string `json:"name"`
	DType DType  `json:"dtype"`
	Shape []int  `json:"shape"`
}

// Elements returns the number of elements.
func (i Info) Elements() int {
	elements := 1
	for _, length := range i.Shape {
		elements *= length
	}
	return elements
}

// Bytes returns the size of the tensor's data.
func (i Info) Bytes() int64 { return int64(i.Elements()) * int64(i.DType.Bits()) / 8 }

// check makes sure that Bytes is exact, and that no product of axes overflows even in an empty tensor.
func (i Info) check() error {
	size := uint64(i.DType.Bits())
	if size == 0 {
		return fmt.Errorf("unknown dtype %.40q", i.DType)
	}
	for _, length := range i.Shape {
		if length < 0 {
			return fmt.Errorf("shape %v has a negative axis", i.Shape)
		}
		var overflow uint64
		if overflow, size = bits.Mul64(size, uint64(max(length, 1))); overflow != 0 || size > math.MaxInt {
			return errors.New("the size of its shape overflows")
		}
	}
	if i.Elements()*i.DType.Bits()%8 != 0 {
		return fmt.Errorf("%s %v is not a whole number of bytes", i.DType, i.Shape)
	}
	return nil
}
