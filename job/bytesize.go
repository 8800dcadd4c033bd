package job

import (
	"fmt"
	"math"
	"strings"

	"github.com/dustin/go-humanize"
)

// ByteSize is a number of bytes that people may write as "2GB" or "512MiB", in flags and in JSON.
type ByteSize int64

func (s ByteSize) String() string { return humanize.Bytes(uint64(s)) }

// Type names the kind of value in a command's help.
func (*ByteSize) Type() string { return "size" }

// Set parses a size.
func (s *ByteSize) Set(text string) error {
	size, err := humanize.ParseBytes(text)
	if err != nil || size > math.MaxInt64 {
		return fmt.Errorf("%q is not a size such as 2GB or 512MiB", text)
	}
	*s = ByteSize(size)
	return nil
}

// UnmarshalJSON takes a number or a string.
func (s *ByteSize) UnmarshalJSON(data []byte) error {
	if string(data) == "null" {
		return nil
	}
	return s.Set(strings.Trim(string(data), `"`))
}
