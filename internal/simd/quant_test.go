//go:build unix

package simd

import (
	"bytes"
	"math"
	"math/rand/v2"
	"os"
	"slices"
	"testing"
	"unsafe"

	"golang.org/x/sys/unix"
)

// trial makes the inputs of one run of a kernel, which are the same at every level.
type trial struct {
	*rand.Rand
	t     *testing.T
	count int
}

// bytes returns random bytes that end at an unreadable page, as a mapped file may, and so start unaligned.
func (r trial) bytes(count int) []byte {
	page := os.Getpagesize()
	size := blockCount(count, page) * page
	memory, err := unix.Mmap(-1, 0, size+page, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		r.t.Fatal(err)
	}
	r.t.Cleanup(func() { _ = unix.Munmap(memory) })
	if err := unix.Mprotect(memory[size:], unix.PROT_NONE); err != nil {
		r.t.Fatal(err)
	}
	data := memory[size-count : size : size]
	for i := range data {
		data[i] = byte(r.Uint32())
	}
	return data
}

// floats returns ordinary values mixed with a share of arbitrary bits and special cases.
func (r trial) floats(count int, wild float64) []float32 {
	specials := []uint32{0, 1 << 31, 1, 0x7F800000, 0xFF800000, 0x7F800001, 0xFFFFFFFF, 0x7F7FFFFF, 0x3F808000, 0x3F818000}
	values := unsafe.Slice((*float32)(unsafe.Pointer(unsafe.SliceData(r.bytes(4*count)))), count)
	for i := range values {
		if chance := r.Float64(); chance >= wild {
			values[i] = float32(r.NormFloat64())
		} else if chance < wild/2 {
			values[i] = math.Float32frombits(specials[r.IntN(len(specials))])
		}
	}
	return values
}

func (r trial) pick(options ...int) int { return options[r.IntN(len(options))] }
func (r trial) rounding() Rounding      { return Rounding(r.IntN(3)) }
func (r trial) run() int                { return r.pick(1, 2, 8, 16, 24, 32, 100, 128, 5000) }

func sameFloat(a, b float32) bool {
	return math.Float32bits(a) == math.Float32bits(b) || a != a && b != b
}

func asFloats(data []byte) []float32 {
	values := make([]float32, len(data))
	for i, b := range data {
		values[i] = float32(b)
	}
	return values
}

// evenSteps searches the codebook -2, -1.75, ... 1.75.
var evenSteps = func() *Search {
	codebook := make([]float32, 16)
	for i := range codebook {
		codebook[i] = float32(i-8) / 4
	}
	return NewSearch(codebook)
}()

var quantKernels = map[string]func(l Level, r trial) []float32{
	"BF16 round trip": func(l Level, r trial) []float32 {
		stored, dst := r.bytes(2*r.count), r.floats(r.count, 0)
		l.NarrowBF16(stored, r.floats(r.count, 0.5))
		l.WidenBF16(dst, stored)
		return dst
	},
	"F16 round trip": func(l Level, r trial) []float32 {
		stored, dst := r.bytes(2*r.count), r.floats(r.count, 0)
		l.NarrowF16(stored, r.floats(r.count, 0.5))
		l.WidenF16(dst, stored)
		return dst
	},
	"RoundValues": func(l Level, r trial) []float32 {
		values := r.floats(r.count, 0.5)
		l.RoundValues(values, r.rounding())
		return values
	},
	"FirstNotBelow": func(l Level, r trial) []float32 {
		return []float32{float32(l.FirstNotBelow(r.floats(r.count, 0.01), float32(math.Exp(r.Float64()*100))))}
	},
	"FirstMisrounded": func(l Level, r trial) []float32 {
		values, rounding := r.floats(r.count, 0), r.rounding()
		rounded := slices.Clone(values)
		Portable.RoundValues(rounded, rounding)
		wrong := r.IntN(2*r.count + 1)
		if wrong < r.count {
			rounded[wrong] = math.Float32frombits(math.Float32bits(rounded[wrong]) ^ 1<<r.IntN(32))
		} else {
			wrong = -1
		}
		if got := l.FirstMisrounded(values, rounded, rounding); got != wrong {
			r.t.Errorf("%v blames element %d, want %d", l, got, wrong)
		}
		return nil
	},
	"WidenF32": func(l Level, r trial) []float32 {
		dst := r.floats(r.count, 0)
		l.WidenF32(dst, r.bytes(4*r.count + 3)[3:])
		return dst
	},
	"CopyLines": func(l Level, r trial) []float32 {
		count, width := 1+r.count%20, r.pick(4, 60, 64)
		dst := r.bytes((count-1)*72 + width)
		l.CopyLines(dst, r.bytes((count-1)*100+width), 72, 100, count, width)
		return asFloats(dst)
	},
	"BlockPeaks and BlockErrors": func(l Level, r trial) []float32 {
		size, a := r.pick(32, 64, 256), r.floats(r.count, 0.01)
		peaks, errors := r.floats(blockCount(r.count, size), 0), r.floats(blockCount(r.count, size), 0)
		l.BlockPeaks(peaks, a, size)
		l.BlockErrors(errors, a, r.floats(r.count, 0.01), size)
		return slices.Concat(peaks, errors)
	},
	"FirstBlockOutside": func(l Level, r trial) []float32 {
		peaks := r.floats(r.count, 0.002)
		bound := BlockBound{Relative: 0.25, Absolute: 3 + r.Float32()*2, Step: 0.5}
		return []float32{float32(l.FirstBlockOutside(peaks, r.floats(r.count, 0.002), r.floats(r.count, 0.01), bound))}
	},
	"ScaleRuns": func(l Level, r trial) []float32 {
		values, run := r.floats(r.count, 0.1), r.run()
		l.ScaleRuns(values, r.floats(blockCount(r.count, run), 0.1), run)
		return values
	},
	"DecodeFP8": func(l Level, r trial) []float32 {
		dst, run := r.floats(r.count, 0), r.run()
		l.DecodeFP8(dst, r.bytes(r.count), FP8(r.IntN(4)), r.floats(blockCount(r.count, run), 0.3), run, r.rounding())
		return dst
	},
	"EncodeE4M3": func(l Level, r trial) []float32 {
		codes, run := r.bytes(r.count), r.run()
		scales := r.floats(blockCount(r.count, run), 0)
		for i := range scales {
			scales[i] = float32(math.Ldexp(1, r.IntN(20)-10))
		}
		l.EncodeE4M3(codes, r.floats(r.count, 0.2), scales, run)
		return asFloats(codes)
	},
	"FirstNotNear": func(l Level, r trial) []float32 {
		source, decoded, run := r.floats(r.count, 0.002), r.floats(r.count, 0.002), r.run()
		return []float32{float32(l.FirstNotNear(source, decoded, r.floats(blockCount(r.count, run), 0.01), run, 5, 40))}
	},
	"DecodeInt4": func(l Level, r trial) []float32 {
		dst, size := r.floats(r.count, 0), r.pick(2, 16, 32, 72, 128, 2000)
		groups := blockCount(r.count, size)
		l.DecodeInt4(dst, r.bytes((r.count+1)/2), r.floats(groups, 0.3), r.bytes(groups), size, r.rounding())
		return dst
	},
	"TransposeWords": func(l Level, r trial) []float32 {
		rows, columns := 1+r.count%41, 1+r.IntN(20)
		dst := r.bytes((columns-1)*(4*rows+12) + 4*rows)
		l.TransposeWords(dst, r.bytes((rows-1)*(4*columns+4)+4*columns), 4*rows+12, 4*columns+4, rows, columns)
		return asFloats(dst)
	},
	"TransposeNibbles": func(l Level, r trial) []float32 {
		lines := r.bytes(8 * 64)
		l.TransposeNibbles((*[8][64]byte)(unsafe.Pointer(&lines[0])))
		return asFloats(lines)
	},
	"DecodeNibbles": func(l Level, r trial) []float32 {
		dst, size, codebook := r.floats(r.count, 0), r.pick(32, 64, 256), (*[16]float32)(r.floats(16, 0))
		l.DecodeNibbles(dst, r.bytes((r.count+1)/2), codebook, r.floats(blockCount(r.count, size), 0.3), size, r.rounding())
		return dst
	},
	"EncodeNibbles": func(l Level, r trial) []float32 {
		blocks := r.count / NibbleBlock
		codes, values, peaks := r.bytes(blocks*NibbleBlock/2), r.floats(blocks*NibbleBlock, 0.1), r.floats(blocks, 0.2)
		copy(values, evenSteps.tree[:]) // ties, wherever the floor applies
		l.EncodeNibbles(codes, values, peaks, 1, evenSteps)
		return asFloats(codes)
	},
	"DecodeBytes": func(l Level, r trial) []float32 {
		dst := r.floats(r.count, 0)
		l.DecodeBytes(dst, r.bytes(r.count), (*[256]float32)(r.floats(256, 0.02)), r.Float32(), r.Float32())
		return dst
	},
}

func TestQuantKernelsMatchPortable(t *testing.T) {
	for name, kernel := range quantKernels {
		t.Run(name, func(t *testing.T) {
			for seed := range 400 {
				count := seed
				if seed > 140 {
					count = seed * 37 % 1500
				}
				run := func(l Level) []float32 { return kernel(l, trial{rand.New(rand.NewPCG(uint64(seed), 1)), t, count}) }
				want := run(Portable)
				for _, level := range Levels()[1:] {
					for i, got := range run(level) {
						if !sameFloat(got, want[i]) {
							t.Fatalf("%v, seed %d, %d elements: result %d is %v, want %v", level, seed, count, i, got, want[i])
						}
					}
				}
			}
		})
	}
}

func TestDistanceHoldsAtEveryMagnitude(t *testing.T) {
	for exponent := -149; exponent < 126; exponent += 2 {
		r := trial{rand.New(rand.NewPCG(uint64(exponent), 2)), t, 0}
		a := r.floats(r.pick(63, 4096, 9001), 0)
		b, gap := slices.Clone(a), r.pick(0, 3, 20)
		var want [3]float64
		for i := range a {
			a[i] = float32(math.Ldexp(float64(a[i]), exponent))
			b[i] = a[i] + float32(math.Ldexp(r.Float64(), exponent-gap))
			difference := math.Abs(float64(a[i]) - float64(b[i]))
			want = [3]float64{want[0] + difference*difference, want[1] + float64(a[i])*float64(a[i]), max(want[2], difference)}
		}
		for _, level := range Levels() {
			var got [3]float64
			got[0], got[1], got[2] = level.Distance(a, b)
			for n := range got {
				if !(math.Abs(got[n]-want[n]) <= 1e-5*want[n]) {
					t.Fatalf("%v, values near 2^%d: got %v, want %v", level, exponent, got, want)
				}
			}
		}
	}
}

func TestKernelsLeaveLongerDestinationsAlone(t *testing.T) {
	for _, level := range Levels() {
		dst := bytes.Repeat([]byte{0xAA}, 256)
		level.NarrowBF16(dst, make([]float32, 33))
		level.NarrowF16(dst, make([]float32, 33))
		if got := bytes.IndexByte(dst, 0xAA); got != 66 {
			t.Errorf("%v wrote %d bytes for 33 values", level, got)
		}
	}
}

func TestSearchGivesTiesToTheLowerEntry(t *testing.T) {
	for code := range byte(15) {
		tie := (float32(code) - 7.5) / 4
		if at, past := evenSteps.Code(tie), evenSteps.Code(math.Nextafter32(tie, 100)); at != code || past != code+1 {
			t.Errorf("codes at and past %v are %d and %d", tie, at, past)
		}
	}
}
