package cpu

import (
	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu/internal/kernel"
)

// backwardQueries is how many queries' whole rows of scores a task holds. It is a multiple of every panel's width.
const backwardQueries = 64

// attentionBackward is one call of attention's backward pass. With P the probabilities and S the scores,
//
//	dP = dOut Vᵀ    dS = P*(dP - sum(P*dP))    dQ = dS K    dKᵀ = Qᵀ dS    dVᵀ = dOutᵀ P
//
// The last two are taken transposed, so that the large matrices never are. A task is one query
// head, and keeps its own dK and dV, which are then added up in the order of the heads.
type attentionBackward[T kernel.Float] struct {
	attentionShape[T]
	grads  tensor.AttentionViews
	padded int // tokens, rounded up to whole panels

	// For each key head, the panels of Kᵀ, Vᵀ and K.
	keysAcross, valuesAcross, keysDown []T
	// shares is [batch, heads, panels, d+dv, width]: each query head's dKᵀ above its dVᵀ.
	shares []T
	// sinkShares is [batch, heads]: what each sequence adds to the gradient of each sink.
	sinkShares []float64
}

func (e *engine[T]) attentionBackward(at, grads tensor.AttentionViews, spec tensor.AttentionSpec) {
	a := &attentionBackward[T]{attentionShape: e.shapeOf(at, spec), grads: grads}
	a.padded = roundUp(a.tokens, a.by.Width)
	a.sinkShares = make([]float64, a.batch*a.heads)
	keyHeads := a.batch * a.kvHeads
	for _, part := range []struct {
		memory *[]T
		size   int
	}{
		{&a.keysAcross, keyHeads * a.padded * a.keySteps},
		{&a.valuesAcross, keyHeads * a.padded * a.valueSteps},
		{&a.keysDown, keyHeads * a.padded / a.by.Depth * roundUp(a.d, a.by.Width)},
		{&a.shares, a.batch * a.heads * a.padded * (a.d + a.dv)},
	} {
		memory, recycle := temporary[T](e.pool, part.size)
		defer recycle()
		*part.memory = memory
	}
	e.team.each(keyHeads, a.packHead)
	e.team.each(a.batch*a.heads, a.differentiateHead)
	panels, sharesPerPanel := keyHeads*a.padded/a.by.Width, a.by.Width*(a.d+a.dv)*a.heads/a.kvHeads
	e.team.split(panels, sharesPerPanel, func(s *scratch, from, to int) {
		for panel := from; panel < to; panel++ {
			a.addShares(s, panel)
			s.reset()
		}
	})
	if grads.Sinks != nil {
		a.storeSinkGrads()
	}
}

func (a *attentionBackward[T]) storeSinkGrads() {
	grads := elements[T](flat(*a.grads.Sinks))[:a.heads]
	clear(grads)
	for head, share := range a.sinkShares {
		grads[head%a.heads] += T(share)
	}
}

// partOf is one of so many equal parts of values.
func partOf[T any](values []T, index, parts int) []T {
	size := len(values) / parts
	return values[index*size:][:size]
}

func (a *attentionBackward[T]) panelsOf(keyHead int) (keysAcross, valuesAcross, keysDown []T) {
	keyHeads := a.batch * a.kvHeads
	own := func(panels []T) []T { return partOf(panels, keyHead, keyHeads) }
	return own(a.keysAcross), own(a.valuesAcross), own(a.keysDown)
}

func (a *attentionBackward[T]) packHead(s *scratch, keyHead int) {
	keysAcross, valuesAcross, keysDown := a.panelsOf(keyHead)
	keys, values, width := headOf(a.K, keyHead), headOf(a.V, keyHead), a.by.Width
	a.packRight(s, a.by, keysAcross, a.keySteps*width, keys.transposed(), a.d, a.tokens)
	a.packRight(s, a.by, valuesAcross, a.valueSteps*width, values.transposed(), a.dv, a.tokens)
	a.packRight(s, a.by, keysDown, a.padded/a.by.Depth*width, keys, a.tokens, a.d)
}

// scoreBlock is a few queries of one head, against the keys from..to, where from starts a panel.
type scoreBlock[T kernel.Float] struct {
	head, first, count int
	from, to           int
	query, outGrad     matrix // the queries are already scaled
	// weights is first S and then P. slopes is first dP and then dS. Both are [count, stride].
	weights, slopes []T
	stride          int
	tile            kernel.Tile[T]
}

func (a *attentionBackward[T]) differentiateHead(s *scratch, head int) {
	clear(partOf(a.shares, head, a.batch*a.heads))
	stride := paddedStride(min(a.padded, roundUp(a.window+2*backwardQueries, a.by.Width)))
	scaled := take[T](s, backwardQueries*a.d)
	b := &scoreBlock[T]{
		head: head, query: a.matrixOver(scaled, a.d), stride: stride,
		weights: take[T](s, backwardQueries*stride), slopes: take[T](s, backwardQueries*stride),
	}
	keysAcross, valuesAcross, keysDown := a.panelsOf(a.keyHeadOf(head))
	weights, slopes, mark := a.matrixOver(b.weights, stride), a.matrixOver(b.slopes, stride), s.used
	for ; b.first < a.tokens; b.first += backwardQueries {
		b.count = min(backwardQueries, a.tokens-b.first)
		b.from, b.to = a.firstKey(b.first)/a.by.Width*a.by.Width, b.first+b.count
		b.outGrad = headOf(a.grads.Out, head).at(b.first, 0)
		a.loadMatrix(s, scaled, a.d, headOf(a.Q, head).at(b.first, 0), b.count, a.d)
		a.Affine(scaled[:b.count*a.d], scaled, a.scale, 0)

		a.multiplyAcross(s, b, b.weights, b.query, a.d, keysAcross)
		a.multiplyAcross(s, b, b.slopes, b.outGrad, a.dv, valuesAcross)
		a.differentiateSoftmax(s, b)
		a.storeQueryGrad(s, b, slopes, keysDown)
		a.addShare(s, b, 0, b.query, a.d, slopes)
		a.addShare(s, b, a.d, b.outGrad, a.dv, weights)
		s.release(mark)
	}
}

// multiplyAcross fills dst with the product of the block's rows of left with each of its keys' columns.
func (a *attentionBackward[T]) multiplyAcross(
	s *scratch, b *scoreBlock[T], dst []T, left matrix, depth int, panels []T,
) {
	steps := ceilDiv(depth, a.by.Depth)
	words := take[T](s, b.count*steps)
	a.packLeft(s, a.by, words, steps, left, b.count, depth)
	b.tile = kernel.Tile[T]{AStride: steps, CStride: b.stride, Steps: steps}
	for key := b.from; key < b.to; key += a.by.Width {
		multiplyPanel(a.by, &b.tile, dst[key-b.from:], words, panels[key*steps:], b.count)
	}
}

// differentiateSoftmax turns scores into P and dP into dS. Both are zero where a query cannot see.
func (a *attentionBackward[T]) differentiateSoftmax(s *scratch, b *scoreBlock[T]) {
	n := b.to - b.from
	terms, capSlopes := take[T](s, n), take[T](s, n)
	multiply := a.Binary[tensor.OpMul]
	for i := range b.count {
		low, high := a.firstKey(b.first+i)-b.from, b.first+i+1-b.from
		weights := keepOnly(b.weights[i*b.stride:][:n], low, high)
		slopes := keepOnly(b.slopes[i*b.stride:][:n], low, high)
		terms, capSlopes := terms[:high-low], capSlopes[:high-low]
		if a.softCap > 0 {
			a.capScores(weights)
			multiply(capSlopes, weights, weights)
			a.Affine(capSlopes, capSlopes, -1/(a.softCap*a.softCap), 1) // 1 - tanh²
		}
		sinkP := a.softmaxRow(weights, weights, a.sinkOf(b.head))
		multiply(terms, slopes, weights)
		mean := total(terms, a.Sum)
		a.Affine(slopes, slopes, 1, T(-mean))
		multiply(slopes, slopes, weights)
		if a.softCap > 0 {
			multiply(slopes, slopes, capSlopes)
		}
		a.sinkShares[b.head] -= sinkP * mean // a sink's dP is zero, since it has no value
	}
}

// keepOnly returns row[low:high], and zeroes the rest.
func keepOnly[T any](row []T, low, high int) []T {
	clear(row[:low])
	clear(row[high:])
	return row[low:high]
}

func (a *attentionBackward[T]) storeQueryGrad(s *scratch, b *scoreBlock[T], slopes matrix, keysDown []T) {
	width, depth := a.by.Width, a.by.Depth
	columns, wordStride := roundUp(a.d, width), paddedStride(keyBlock/depth)
	sums, words := take[T](s, b.count*columns), take[T](s, b.count*wordStride)
	for key := b.from; key < b.to; key += keyBlock {
		keys := min(keyBlock, b.to-key)
		a.packLeft(s, a.by, words, wordStride, slopes.at(0, key-b.from), b.count, keys)
		b.tile = kernel.Tile[T]{
			AStride: wordStride, CStride: columns, Steps: ceilDiv(keys, depth), Accumulate: key > b.from,
		}
		for left := 0; left < columns; left += width {
			b.tile.Spare = max(0, left+width-a.d)
			multiplyPanel(a.by, &b.tile, sums[left:], words, keysDown[(left*a.padded+key*width)/depth:], b.count)
		}
	}
	out := headOf(a.grads.Q, b.head).at(b.first, 0)
	for i := range b.count {
		a.storeScaled(s, out.row(i), sums[i*columns:][:a.d], a.scale)
	}
}

// addShare adds leftᵀ x right to so many rows of the head's share, from top on.
func (a *attentionBackward[T]) addShare(s *scratch, b *scoreBlock[T], top int, left matrix, rows int, right matrix) {
	width, steps := a.by.Width, ceilDiv(b.count, a.by.Depth)
	words, panel := take[T](s, rows*steps), take[T](s, steps*width)
	a.packLeft(s, a.by, words, steps, left.transposed(), rows, b.count)
	share := partOf(a.shares, b.head, a.batch*a.heads)[top*width:]
	b.tile = kernel.Tile[T]{AStride: steps, CStride: width, Steps: steps, Accumulate: true}
	for key := b.from; key < b.to; key += width {
		a.packRight(s, a.by, panel, len(panel), right.at(0, key-b.from), b.count, min(width, b.to-key))
		multiplyPanel(a.by, &b.tile, share[key*(a.d+a.dv):], words, panel, rows)
	}
}

// addShares writes dK and dV for one panel of keys, with panels counted across the key heads.
func (a *attentionBackward[T]) addShares(s *scratch, panel int) {
	width, height, group := a.by.Width, a.d+a.dv, a.heads/a.kvHeads
	keyHead, first := panel*width/a.padded, panel*width%a.padded
	shares := matrix{a.matrixOver(a.shares, 0).from((keyHead*group*a.padded + first) * height), a.padded * height}
	sums := a.foldColumns(s, tensor.OpAdd, shares, group, height*width)
	rows, keys := take[T](s, width*height), min(width, a.tokens-first)
	a.Transpose(rows, height, sums, width, height, keys)
	keyGrad, valueGrad := headOf(a.grads.K, keyHead), headOf(a.grads.V, keyHead)
	for i := range keys {
		a.storeScaled(s, keyGrad.row(first+i), rows[i*height:][:a.d], 1)
		a.storeScaled(s, valueGrad.row(first+i), rows[i*height+a.d:][:a.dv], 1)
	}
}
