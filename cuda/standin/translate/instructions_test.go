//go:build cuda

package main

import (
	"encoding/binary"
	"math"
	"math/big"
	"math/bits"
	"math/rand/v2"
	"slices"
	"testing"

	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

const warp = 32

// thread is what a case's oracle knows: a lane's number and slots, and those of its whole warp.
type thread struct {
	lane  int
	lanes []slots
}

func (t thread) d(slot int) uint64  { return t.lanes[t.lane][slot] }
func (t thread) r(slot int) uint32  { return uint32(t.d(slot)) }
func (t thread) s(slot int) int32   { return int32(t.d(slot)) }
func (t thread) f(slot int) float32 { return math.Float32frombits(t.r(slot)) }
func (t thread) of(lane int) thread { return thread{lane, t.lanes} }

func choose[T any](condition bool, a, b T) T {
	if condition {
		return a
	}
	return b
}

func float(x float32) uint32 { return choose(x != x, 0x7fffffff, math.Float32bits(x)) }

// rounded is an integer's product with another, plus a third, rounded once to F32.
func rounded(mode big.RoundingMode, a, b, c int32) uint32 {
	result, _ := new(big.Float).SetPrec(24).SetMode(mode).SetInt64(int64(a)*int64(b) + int64(c)).Float32()
	return float(result)
}

var edges = []uint32{0, 1, 31, 32, 33, 1 << 31, 1<<31 - 1, 1<<32 - 1, 0x7f800000, 0xff800000, 0x3f000000, 0x40200000}

// A body leaves its result in %r0, from the slots 5 to 7. Those hold random bits and edge cases.
var instructionCases = []struct {
	body string
	want func(t thread) uint32
}{
	{"mul.hi.s32 %r0, %r5, %r6", func(t thread) uint32 { return uint32(int64(t.s(5)) * int64(t.s(6)) >> 32) }},
	{"mul.hi.u64 %d4, %d5, %d6; cvt.u32.u64 %r0, %d4", func(t thread) uint32 {
		high, _ := bits.Mul64(t.d(5), t.d(6))
		return uint32(high)
	}},
	{"mad.wide.s32 %d4, %r5, %r6, %d7; mov.b64 {_, %r0}, %d4", func(t thread) uint32 {
		return uint32((int64(t.s(5))*int64(t.s(6)) + int64(t.d(7))) >> 32)
	}},
	{"or.b32 %r6, %r6, 1; div.s32 %r0, %r5, %r6", func(t thread) uint32 { return uint32(t.s(5) / (t.s(6) | 1)) }},
	{"or.b32 %r6, %r6, 1; rem.s32 %r0, %r5, %r6", func(t thread) uint32 { return uint32(t.s(5) % (t.s(6) | 1)) }},
	{"shl.b32 %r0, %r5, %r6", func(t thread) uint32 { return t.r(5) << t.r(6) }},
	{"shr.u32 %r0, %r5, %r6", func(t thread) uint32 { return t.r(5) >> t.r(6) }},
	{"shr.s32 %r0, %r5, %r6", func(t thread) uint32 { return uint32(t.s(5) >> t.r(6)) }},
	{"shf.l.wrap.b32 %r0, %r5, %r5, %r6", func(t thread) uint32 { return bits.RotateLeft32(t.r(5), int(t.r(6))) }},
	{"shf.r.wrap.b32 %r0, %r5, %r5, %r6", func(t thread) uint32 { return bits.RotateLeft32(t.r(5), -int(t.r(6))) }},
	{"popc.b64 %r0, %d5", func(t thread) uint32 { return uint32(bits.OnesCount64(t.d(5))) }},
	{"clz.b32 %r0, %r5", func(t thread) uint32 { return uint32(bits.LeadingZeros32(t.r(5))) }},
	{"brev.b32 %r5, %r5; bfind.shiftamt.u32 %r0, %r5", func(t thread) uint32 {
		return choose(t.r(5) == 0, math.MaxUint32, uint32(bits.TrailingZeros32(t.r(5))))
	}},
	{"bfe.u32 %r0, %r5, 7, 9", func(t thread) uint32 { return t.r(5) >> 7 & 511 }},
	{"bfe.s32 %r0, %r5, 7, 9", func(t thread) uint32 { return uint32(t.s(5) << 16 >> 23) }},
	{"bfi.b32 %r0, %r5, %r6, 8, 4", func(t thread) uint32 { return t.r(6)&^0xf00 | t.r(5)&15<<8 }},
	{"prmt.b32 %r0, %r5, %r6, 0x4567", func(t thread) uint32 { return bits.ReverseBytes32(t.r(6)) }},
	{"prmt.b32 %r0, %r5, %r6, 0x9910", func(t thread) uint32 { return uint32(int16(t.r(5))) }},
	{"lop3.b32 %r0, %r5, %r6, %r7, 0x6a", func(t thread) uint32 { return t.r(5)&t.r(6) ^ t.r(7) }},
	{"cvt.s32.s8 %r0, %r5", func(t thread) uint32 { return uint32(int8(t.r(5))) }},
	{"cvt.sat.u8.s32 %r0, %r5", func(t thread) uint32 { return uint32(min(max(t.s(5), 0), 255)) }},
	{"ld.global.s16 %d4, [%slots+40]; mov.b64 {_, %r0}, %d4", func(t thread) uint32 { return uint32(int16(t.r(5)) >> 15) }},
	{"cvt.rni.s32.f32 %r0, %r5", func(t thread) uint32 {
		x := math.RoundToEven(float64(t.f(5)))
		return choose(math.IsNaN(x), 0, uint32(int32(min(max(x, math.MinInt32), math.MaxInt32))))
	}},
	{"cvt.rmi.f32.f32 %r0, %r5", func(t thread) uint32 { return float(float32(math.Floor(float64(t.f(5))))) }},
	{"cvt.rz.f32.s32 %r0, %r5", func(t thread) uint32 { return rounded(big.ToZero, t.s(5), 1, 0) }},
	{"cvt.rp.f32.s32 %r0, %r5", func(t thread) uint32 { return rounded(big.ToPositiveInf, t.s(5), 1, 0) }},
	{"cvt.rn.f32.s16 %r5, %r5; cvt.rn.f32.s16 %r6, %r6; fma.rm.f32 %r0, %r5, %r6, 0f3F800000", func(t thread) uint32 {
		a, b := int32(int16(t.r(5))), int32(int16(t.r(6)))
		return choose(a*b == -1, 1<<31, rounded(big.ToNegativeInf, a, b, 1))
	}},
	{"mul.ftz.f32 %r0, %r5, 0f3F800000", func(t thread) uint32 {
		return choose(t.r(5)&0x7f800000 == 0, t.r(5)&(1<<31), float(t.f(5)))
	}},
	{"min.f32 %r0, %r5, %r6", func(t thread) uint32 {
		a, b := t.f(5), t.f(6)
		return float(choose(a != a, b, choose(b != b, a, min(a, b))))
	}},
	{"max.NaN.f32 %r0, %r5, %r6", func(t thread) uint32 { return float(max(t.f(5), t.f(6))) }},
	{"copysign.f32 %r0, %r5, 0f40000000", func(t thread) uint32 { return float(choose[float32](t.s(5) < 0, -2, 2)) }},
	{"setp.ne.f32 %p, %r5, %r6; selp.b32 %r0, 1, 0, %p", func(t thread) uint32 {
		return choose[uint32](t.f(5) < t.f(6) || t.f(5) > t.f(6), 1, 0)
	}},
	{"setp.geu.f32 %p, %r5, %r6; mov.b32 %r0, 0; @!%p mov.b32 %r0, 1", func(t thread) uint32 {
		return choose[uint32](t.f(5) < t.f(6), 1, 0)
	}},

	{"shfl.sync.up.b32 %r0, %r5, 3, 0x1800, -1", func(t thread) uint32 { return t.of(t.lane - choose(t.lane%8 >= 3, 3, 0)).r(5) }},
	{"shfl.sync.down.b32 %r0, %r5, 3, 0x181f, -1", func(t thread) uint32 { return t.of(t.lane + choose(t.lane%8 < 5, 3, 0)).r(5) }},
	{"shfl.sync.idx.b32 %r0|%p, %r5, %r6, 0x101f, -1", func(t thread) uint32 { return t.of(t.lane&16 + int(t.r(6)%16)).r(5) }},
	{"setp.lt.s32 %p, %r5, 0; vote.sync.ballot.b32 %r0, %p, -1", func(t thread) (ballot uint32) {
		for lane := range warp {
			ballot |= t.of(lane).r(5) >> 31 << lane
		}
		return ballot
	}},
	// The lanes reach the reduction at different times: each goes round a loop as often as its number says.
	{`mov.u32 %r1, %laneid; bra $test; $done: redux.sync.min.s32 %r0, %r5, -1; bra $end;
		$again: add.s32 %r5, %r5, 1; sub.s32 %r1, %r1, 1; $test: setp.eq.s32 %p, %r1, 0; @%p bra $done; bra $again;
		$end: mov.b32 %r1, 0`, func(t thread) uint32 {
		least := t.of(0).s(5)
		for lane := range warp {
			least = min(least, t.of(lane).s(5)+int32(lane))
		}
		return uint32(least)
	}},
	{"red.shared.add.u32 [tile], 1; bar.sync 0; ld.shared.u32 %r0, [tile]", func(t thread) uint32 { return 8*warp - 1 }},
}

// A copy lands only at the wait for its group, and until then its target, like all new shared memory, holds NaN.
const lateCopies = `cp.async.ca.shared.global [%s], [%slots+40], 4; cp.async.commit_group;
	st.shared.u32 [%s+4], 0; cp.async.ca.shared.global [%s+4], [%slots+48], 4, 2; cp.async.commit_group;
	cp.async.wait_group 1; ld.shared.v4.u32 {%r0, %r1, %r2, %r3}, [%s];
	cp.async.wait_group 0; ld.shared.u32 %r2, [%s+4]`

func TestInstructionsAgreeWithGo(t *testing.T) {
	var bodies []string
	for _, c := range instructionCases {
		bodies = append(bodies, c.body)
	}
	forEachKernel(t, bodies, make([]string, len(bodies)), func(t *testing.T, i int, run func([]slots)) {
		random, before := rand.New(rand.NewPCG(1, 2)), make([]slots, 8*warp)
		for n := range before {
			for slot := range before[n] {
				before[n][slot] = choose(random.IntN(2) == 0, random.Uint64(), uint64(edges[random.IntN(len(edges))]))
			}
		}
		after := slices.Clone(before)
		run(after)
		for n := range after {
			want := instructionCases[i].want(thread{n % warp, before[n/warp*warp:]})
			if got := uint32(after[n][0]); got != want {
				t.Fatalf("thread %d makes %#x of %#x, want %#x", n, got, before[n][5:8], want)
			}
		}
	})
}

// layout is one of CUTLASS's CuTe layouts: the digits of a number, lowest first, each with a base and a stride.
type layout [][2]int

// at takes a lane as the number's low digits, and one of its values as the rest.
func (l layout) at(lane, value int) (index int) {
	number := value*warp + lane
	for _, digit := range l {
		index += number % digit[0] * digit[1]
		number /= digit[0]
	}
	return index
}

// These are the traits of SM80_16x8x16_F32BF16BF16F32_TN in cute/atom/mma_traits_sm80.hpp, which index column-major
// A [16, 16], Bᵀ [8, 16] and C [16, 8], and of SM75_U32x4_LDSM_N and SM75_U16x8_LDSM_T in copy_traits_sm75.hpp, in
// 16-bit elements of the lanes' rows laid end to end. The smaller instructions have the first values of each.
var (
	layoutA         = layout{{4, 32}, {8, 1}, {2, 16}, {2, 8}, {2, 128}}
	layoutB         = layout{{4, 16}, {8, 1}, {2, 8}, {2, 64}}
	layoutC         = layout{{4, 32}, {8, 1}, {2, 16}, {2, 8}}
	layoutLoaded    = layout{{32, 2}, {2, 1}, {4, 64}}
	layoutTranspose = layout{{4, 16}, {8, 1}, {2, 8}, {4, 64}}
)

func (s *slots) half(value int) uint16 { return uint16(s[value/2] >> (value % 2 * 16)) }

func TestLoadMatrixHasTheLayoutsOfCUTLASS(t *testing.T) {
	const fill = "st.shared.v4.u32 [%s], {%r0, %r1, %r2, %r3}; bar.warp.sync -1; ldmatrix.sync.aligned.m8n8"
	bodies := []string{
		fill + ".x4.shared.b16 {%r0, %r1, %r2, %r3}, [%s]", fill + ".x4.trans.shared.b16 {%r0, %r1, %r2, %r3}, [%s]",
		fill + ".x2.shared.b16 {%r0, %r1}, [%s]", fill + ".x2.trans.shared.b16 {%r0, %r1}, [%s]",
	}
	forEachKernel(t, bodies, make([]string, len(bodies)), func(t *testing.T, i int, run func([]slots)) {
		lanes := make([]slots, warp)
		for element := range warp * 8 {
			lanes[element/8][element%8/2] |= uint64(element) << (element % 2 * 16)
		}
		run(lanes)
		for lane := range lanes {
			for value := range 8 >> (i / 2) {
				want := choose(i%2 == 0, layoutLoaded, layoutTranspose).at(lane, value)
				if got := lanes[lane].half(value); int(got) != want {
					t.Fatalf("value %d of lane %d is element %d, want %d", value, lane, got, want)
				}
			}
		}
	})
}

func TestMultiplyHasTheLayoutsOfCUTLASS(t *testing.T) {
	const sums = "{%r0, %r1, %r2, %r3}"
	const deep, shallow = sums + ", {%r4, %r5, %r6, %r7}, {%r8, %r9}, " + sums, sums + ", {%r4, %r5}, {%r8}, " + sums
	bodies := []string{
		"mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 " + deep, "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 " + deep,
		"mma.sync.aligned.m16n8k8.row.col.f32.bf16.bf16.f32 " + shallow, "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 " + shallow,
	}
	forEachKernel(t, bodies, make([]string, len(bodies)), func(t *testing.T, i int, run func([]slots)) {
		random, lanes := rand.New(rand.NewPCG(1, 2)), make([]slots, warp)
		// draw spreads a matrix of small whole numbers over the lanes' slots, from the first on.
		draw := func(l layout, values, first int, dtype tensor.DType) []float32 {
			matrix, stored := make([]float32, values*warp), make([]byte, 4)
			for n := range matrix {
				lane, value, size := n%warp, n/warp, dtype.Size()
				element := matrix[l.at(lane, value):][:1]
				element[0] = float32(random.IntN(41) - 20)
				quant.Portable.Narrow(stored[:size], element, dtype)
				lanes[lane][first+value*size/4] |= uint64(binary.LittleEndian.Uint32(stored)) << (value * size % 4 * 8)
			}
			return matrix
		}
		dtype := choose(i%2 == 0, tensor.BF16, tensor.F16)
		a, b, c := draw(layoutA, 8, 4, dtype), draw(layoutB, 4, 8, dtype), draw(layoutC, 4, 0, tensor.F32)
		run(lanes)
		for n := range c {
			index := layoutC.at(n%warp, n/warp)
			want := c[index]
			for k := range 16 >> (i / 2) {
				want += a[index%16+16*k] * b[index/16+8*k]
			}
			if got := (thread{n % warp, lanes}).f(n / warp); got != want {
				t.Fatalf("row %d, column %d is %g, want %g", index%16, index/16, got, want)
			}
		}
	})
}

func TestCopiesLandLate(t *testing.T) {
	forEachKernel(t, []string{lateCopies}, []string{""}, func(t *testing.T, _ int, run func([]slots)) {
		lanes := slices.Repeat([]slots{{5: 7, 6: 0x11223344}}, warp)
		run(lanes)
		if got, want := lanes[9][:4], []uint64{7, math.MaxUint32, 0x3344, math.MaxUint32}; !slices.Equal(got, want) {
			t.Errorf("got %#x, want %#x", got, want)
		}
	})
}
