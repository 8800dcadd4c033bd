package quant

import "testing"

func fp8Value(format FP8Format, code byte) float32 {
	switch {
	case format == E5M2:
		return floatFormat{5, 2}.value(int(code))
	case code == 0x7F || code == 0xFF:
		return nan
	}
	return float32(floatFormat{4, 3}.finiteValue(int(code)))
}

func checkFP8(t *testing.T, k Kernels, w *FP8, scales []float32, first, end int) {
	t.Helper()
	got, want := make([]float32, end-first), make([]float32, end-first)
	for i := range want {
		want[i] = roundedProduct(fp8Value(w.Format, w.Codes[first+i]), scales[first+i], w.Rounding)
	}
	w.DecodeWith(k, got, first)
	mustEqual(t, got, want, w.Format, w.Rounding, w.Grid.Axes(), first)
}

func TestFP8DecodesEveryCode(t *testing.T) {
	if fp8Value(E4M3, 0x7E) != 448 || fp8Value(E4M3, 1) != 0x1p-9 || fp8Value(E5M2, 0x7B) != 57344 {
		t.Fatal("the oracle disagrees with the formats' published ranges")
	}
	rowScales := append(normals(seeded(0), 20, 0.01), 1, 0, 200, 1e-41, 1e-36, 3e36, 3e38)
	dims := []int{len(rowScales), 256}
	grid, err := NewScaleGrid(dims, dims[:1], rowScales, nil)
	if err != nil {
		t.Fatal(err)
	}
	codes := make([]byte, product(dims))
	for i := range codes {
		codes[i] = byte(i)
	}
	scales, _ := expand(dims, array{dims[:1], rowScales}, nil)
	eachLevel(t, func(t *testing.T, k Kernels) {
		for _, format := range []FP8Format{E4M3, E5M2} {
			for _, rounding := range roundings {
				checkFP8(t, k, &FP8{Format: format, Codes: codes, Grid: grid, Dims: dims, Rounding: rounding}, scales, 0,
					len(codes))
			}
		}
	})
}

func TestFP8DecodesAnyRunOfAnyGrid(t *testing.T) {
	eachLevel(t, func(t *testing.T, k Kernels) {
		for seed := range 600 {
			r := seeded(seed)
			dims, scale, block := randomGrid(r)
			scales, ok := expand(dims, scale, block)
			if !ok {
				continue
			}
			grid, err := NewScaleGrid(dims, scale.shape, scale.values, block)
			if err != nil {
				t.Fatal(err)
			}
			w := &FP8{Format: pick(r, E4M3, E5M2), Codes: randomBytes(r, len(scales)), Grid: grid, Dims: dims,
				Rounding: pick(r, roundings...)}
			first, end := randomRun(r, len(scales))
			checkFP8(t, k, w, scales, first, end)
		}
	})
}
