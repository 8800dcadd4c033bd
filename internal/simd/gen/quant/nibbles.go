package main

import (
	"slices"

	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"

	"github.com/requant-project/requant/internal/simd/gen/isa"
)

var nibbleKernels = []kernel{
	{"decodeNibbles", nibbleDecoderParams, decodeNibbles(highNibbleFirst)},
	{"decodeLowNibbles", nibbleDecoderParams, decodeNibbles(lowNibbleFirst)},
	{"encodeNibbles", "codes []byte, values, peaks []float32, floor float32, tree *[16]float32", encodeNibbles},
	{"decodeBytes", "dst []float32, codes []byte, codebook *[256]float32, scale, offset float32", decodeBytes},
}

const nibbleDecoderParams = "dst []float32, codes []byte, codebook *[16]float32, scales []float32, size, rounding int"

var (
	highNibbleFirst = []uint32{4, 0, 12, 8, 20, 16, 28, 24}
	lowNibbleFirst  = []uint32{0, 4, 8, 12, 16, 20, 24, 28}
)

func decodeNibbles(order []uint32) func(s isa.ISA) reg.Register {
	return func(s isa.ISA) reg.Register {
		codebook := isa.Int("codebook")
		return lookUpBlocks(s, order, func(cursor) reg.Register { return codebook })
	}
}

// lookUpBlocks scales and rounds a block's codebook once, and then only looks codes up. order says where in
// a word each of eight codes lies. The inner cursor counts bytes of codes, each worth eight bytes of dst.
func lookUpBlocks(s isa.ISA, order []uint32, codebookOf func(block cursor) reg.Register) reg.Register {
	dst, codes, scales := isa.Slice("dst"), isa.Slice("codes"), isa.Slice("scales")
	blockBytes, lookUp := isa.Int("size"), nibbleLookup(s, order)
	build.SHRQ(operand.U8(1), blockBytes)
	return withRounding(s, func(round func(reg.VecVirtual)) reg.Register {
		i := newCursor()
		return eachStep("scales", 1, func(block cursor) {
			scale, table := s.Broadcast(block.at(scales, 4)), make([]reg.VecVirtual, 16/s.Lanes)
			codebook := operand.Mem{Base: codebookOf(block)}
			fetchAhead(i.at(codes, 1))
			for n := range table {
				table[n] = s.Vector()
				build.VMULPS(codebook.Offset(n*s.Bytes()), scale, table[n])
				round(table[n])
			}
			i.until(i.plus(blockBytes), smallestBlock/2, func() {
				for n := range smallestBlock / s.Lanes {
					build.VMOVUPS(lookUp(table, i.at(codes, 1).Offset(n*s.Lanes/2)), i.at(dst, 8).Offset(n*s.Bytes()))
				}
			})
		})
	})
}

// nibbleLookup returns the step that turns a vector's worth of codes into entries of a table.
// A permutation reads only the low bits of an index, so the nibbles need no mask.
func nibbleLookup(s isa.ISA, order []uint32) func(table []reg.VecVirtual, codes operand.Mem) reg.VecVirtual {
	shifts := s.Load(isa.Table(slices.Repeat(order, 2)...))
	if s == isa.AVX512 {
		halves := s.Load(isa.Table(0, 0, 0, 0, 0, 0, 0, 0, 1, 1, 1, 1, 1, 1, 1, 1))
		return func(table []reg.VecVirtual, codes operand.Mem) reg.VecVirtual {
			v := s.Vector()
			build.VPBROADCASTQ(codes, v)
			build.VPERMILPS(halves, v, v)
			build.VPSRLVD(shifts, v, v)
			build.VPERMPS(table[0], v, v)
			return v
		}
	}
	return func(table []reg.VecVirtual, codes operand.Mem) reg.VecVirtual {
		index, low, high := s.Broadcast(codes), s.Vector(), s.Vector()
		build.VPSRLVD(shifts, index, index)
		build.VPERMPS(table[0], index, low)
		build.VPERMPS(table[1], index, high)
		build.VPSLLD(operand.U8(28), index, index)
		s.Blend(index, high, low)
		return low
	}
}

func encodeNibbles(s isa.ISA) reg.Register {
	const blockSize, packed = 64, 4 // simd.NibbleBlock, and the vectors that are packed together
	codes, values, peaks := isa.Slice("codes"), isa.Slice("values"), isa.Slice("peaks")
	floor, one, search, pack := s.BroadcastParam("floor"), s.Float(1), boundarySearch(s), nibblePacker(s)
	return eachStep("peaks", 1, func(block cursor) {
		scalar := build.XMM()
		build.VMAXSS(block.at(peaks, 4), floor.AsX(), scalar)
		build.VDIVSS(scalar, one.AsX(), scalar)
		reciprocal := s.Broadcast(scalar)
		for range blockSize / (packed * s.Lanes) {
			var found [packed]reg.VecVirtual
			for n := range found {
				x := s.Vector()
				build.VMULPS(values.Offset(n*s.Bytes()), reciprocal, x)
				found[n] = search(x)
			}
			build.VMOVUPS(pack(found), codes)
			isa.Advance(values, packed*s.Bytes())
			isa.Advance(codes, packed*s.Lanes/2)
		}
	})
}

// boundarySearch returns the step that finds each lane's code, one bit at a time. The bits
// so far index that depth of simd.Search's tree, which is at most eight wide.
func boundarySearch(s isa.ISA) func(x reg.VecVirtual) reg.VecVirtual {
	tree, one := isa.Pointer("tree"), s.Bits(1)
	depths := []reg.VecVirtual{s.Broadcast(tree.Offset(4))}
	for width := 2; width < 16; width *= 2 {
		depth := s.Vector()
		build.VMOVUPS(tree.Offset(4*width), depth.AsY())
		depths = append(depths, depth)
	}
	return func(x reg.VecVirtual) reg.VecVirtual {
		code := s.Zero()
		for n, boundary := range depths {
			if n > 0 {
				boundary = s.Vector()
				build.VPERMPS(depths[n], code, boundary)
				build.VPADDD(code, code, code)
			}
			if above := s.Compare(x, isa.NotLessEqual, boundary); s == isa.AVX512 {
				build.VPADDD(one, code, above, code)
			} else {
				build.VPSUBD(above, code, code)
			}
		}
		return code
	}
}

// nibblePacker returns the step that packs four vectors of codes into half a vector of nibbles.
// The narrowing instructions work within 128 bits, so a permutation restores the order.
func nibblePacker(s isa.ISA) func(codes [4]reg.VecVirtual) reg.Register {
	quarters := s.Lanes / 4
	order := make([]uint32, s.Lanes)
	for i := range order {
		order[i] = uint32(i%quarters*4 + i/quarters)
	}
	inOrder, highThenLow := s.Load(isa.Table(order...)), s.Bits(0x01100110)
	return func(codes [4]reg.VecVirtual) reg.Register {
		v, half := codes[0], s.Half()
		build.VPACKUSDW(codes[1], v, v)
		build.VPACKUSDW(codes[3], codes[2], codes[2])
		build.VPACKUSWB(codes[2], v, v)
		build.VPERMD(v, inOrder, v)
		build.VPMADDUBSW(highThenLow, v, v)
		if s == isa.AVX512 {
			build.VPMOVWB(v, half)
		} else {
			build.VEXTRACTI128(operand.U8(1), v, half)
			build.VPACKUSWB(half, v.AsX(), half)
		}
		return half
	}
}

func decodeBytes(s isa.ISA) reg.Register {
	dst, codes, lookUp := isa.Slice("dst"), isa.Slice("codes"), byteLookup(s, isa.Pointer("codebook"))
	scale, offset := s.BroadcastParam("scale"), s.BroadcastParam("offset")
	return eachStep("dst", s.Lanes, func(i cursor) {
		index := s.Vector()
		build.VPMOVZXBD(i.at(codes, 1), index)
		v := lookUp(index)
		build.VMULPS(scale, v, v)
		build.VADDPS(offset, v, v)
		build.VMOVUPS(v, i.at(dst, 4))
	})
}

// byteLookup returns the step that reads a table of 256 floats. AVX-512 can permute
// 32 at a time and choose among the results, which is faster than a gather.
func byteLookup(s isa.ISA, table operand.Mem) func(index reg.VecVirtual) reg.VecVirtual {
	if s == isa.AVX2 {
		return func(index reg.VecVirtual) reg.VecVirtual {
			v, all := s.Zero(), s.Bits(0xFFFFFFFF)
			build.VGATHERDPS(all, table.Idx(index, 4), v)
			return v
		}
	}
	const partSize = 32
	var upperBit [3]reg.VecVirtual
	for n := range upperBit {
		upperBit[n] = s.Bits(partSize << n)
	}
	return func(index reg.VecVirtual) reg.VecVirtual {
		parts := make([]reg.VecVirtual, 256/partSize)
		for n := range parts {
			part := table.Offset(4 * partSize * n)
			parts[n] = s.Load(part)
			build.VPERMT2PS(part.Offset(s.Bytes()), index, parts[n])
		}
		for n, bit := range upperBit {
			isUpper := build.K()
			build.VPTESTMD(bit, index, isUpper)
			for lower := 0; lower < len(parts); lower += 2 << n {
				s.Blend(isUpper, parts[lower+1<<n], parts[lower])
			}
		}
		return parts[0]
	}
}
