package quant

import (
	"bytes"
	"crypto/sha256"
	"encoding/json"
	"flag"
	"fmt"
	"os"
	"slices"
	"testing"

	"github.com/requant-project/requant/tensor"
)

var goldenPath = flag.String("golden", "testdata/bitsandbytes.json", "output of peers/goldens/nf4.py")

type goldenCase struct {
	Name, DType, DecodedSHA256      string
	Values, Codes, Codebook, Absmax []byte
	NestedAbsmax, NestedCodebook    []byte
	Offset                          float32
}

func floatsOf(data []byte) []float32 {
	values := make([]float32, len(data)/4)
	Portable.Widen(values, data, tensor.F32)
	return values
}

func TestAgainstBitsandbytes(t *testing.T) {
	text, err := os.ReadFile(*goldenPath)
	if err != nil {
		t.Fatal(err)
	}
	var golden struct{ Cases []goldenCase }
	if err := json.Unmarshal(text, &golden); err != nil || len(golden.Cases) == 0 {
		t.Fatalf("no cases: %v", err)
	}
	for _, c := range golden.Cases {
		t.Run(c.Name, func(t *testing.T) { eachLevel(t, c.check) })
	}
}

func (c goldenCase) check(t *testing.T, k Kernels) {
	dtype := roundings[slices.IndexFunc(roundings, func(d tensor.DType) bool { return d.String() == c.DType })]
	values := make([]float32, len(c.Values)/dtype.Size())
	k.Widen(values, c.Values, dtype)
	ours := encodeWeight(k, values, dtype, c.NestedAbsmax != nil)
	theirs := &NF4{Dims: ours.Dims, Rounding: dtype, BlockSize: 64, Codes: c.Codes, Codebook: floatsOf(c.Codebook),
		Absmax: c.Absmax}
	if !bytes.Equal(ours.Codes, theirs.Codes) {
		t.Error("the codes differ")
	}
	mustEqual(t, ours.Codebook, theirs.Codebook, "codebook")
	if ours.Nested == nil {
		mustEqual(t, floatsOf(ours.Absmax), floatsOf(theirs.Absmax), "absmax")
	} else {
		theirs.Nested = &Nested{BlockSize: 256, Absmax: floatsOf(c.NestedAbsmax), Codebook: floatsOf(c.NestedCodebook),
			Offset: c.Offset}
		checkNestedAgrees(t, ours, theirs)
	}

	if err := theirs.Validate(); err != nil {
		t.Fatal(err)
	}
	decoded, stored := decodeWeight(k, theirs), make([]byte, len(c.Values))
	k.Narrow(stored, decoded, dtype)
	if fmt.Sprintf("%x", sha256.Sum256(stored)) != c.DecodedSHA256 {
		t.Error("the decoded values differ")
	}
	if _, bad := theirs.Check(k, values, decoded, 0); bad >= 0 {
		t.Errorf("Check refuses %v for %v", decoded[bad], values[bad])
	}
}

// checkNestedAgrees allows for torch's order of summation in the offset, and for the table
// with which bitsandbytes sometimes picks a neighbour of the nearest code.
func checkNestedAgrees(t *testing.T, ours, theirs *NF4) {
	mustEqual(t, ours.Nested.Codebook, theirs.Nested.Codebook, "nested codebook")
	tables := func(n *Nested) []float32 { return append([]float32{n.Offset}, n.Absmax...) }
	if e := Portable.Compare(tables(theirs.Nested), tables(ours.Nested)); !(e.Max < 1e-6*float64(theirs.Nested.Offset)) {
		t.Errorf("the offset or a nested absmax differs by %v", e.Max)
	}
	differing := 0
	for i, code := range ours.Absmax {
		if gap := nestedCodebook[code] - nestedCodebook[theirs.Absmax[i]]; gap != 0 {
			differing++
			if steps := int(code) - int(theirs.Absmax[i]); steps*steps > 1 && max(gap, -gap) > 4e-5 {
				t.Errorf("absmax code %d is %d, theirs %d", i, code, theirs.Absmax[i])
			}
		}
	}
	if differing > len(ours.Absmax)/50 {
		t.Errorf("%d of %d absmax codes differ", differing, len(ours.Absmax))
	}
	t.Logf("%d of %d absmax codes differ", differing, len(ours.Absmax))
}
