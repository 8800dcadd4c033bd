package tensor

import "fmt"

// DType is how a tensor's elements are stored. All are little-endian.
type DType uint8

// The storage types. F64 exists on the CPU only, as the oracle for the others.
const (
	F32 DType = iota
	BF16
	F16
	F64
	I32
	Bool // one byte, 0 or 1
)

var dtypes = [...]struct {
	name string
	size int
}{F32: {"F32", 4}, BF16: {"BF16", 2}, F16: {"F16", 2}, F64: {"F64", 8}, I32: {"I32", 4}, Bool: {"Bool", 1}}

// Size is the number of bytes in one element.
func (d DType) Size() int { return dtypes[d].size }

// IsFloat reports whether tensors of this type can carry gradients.
func (d DType) IsFloat() bool { return d <= F64 }

func (d DType) String() string {
	if int(d) >= len(dtypes) {
		return fmt.Sprintf("DType(%d)", uint8(d))
	}
	return dtypes[d].name
}
