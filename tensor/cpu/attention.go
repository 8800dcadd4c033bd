package cpu

import (
	"cmp"
	"math"

	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu/internal/kernel"
)

const (
	// queryBlock is the queries in a task, and keyBlock the keys that they score at a time.
	queryBlock = 16 * kernel.TileRows
	keyBlock   = 512
)

// attentionShape is what attention's two passes share.
type attentionShape[T kernel.Float] struct {
	*engine[T]
	tensor.AttentionViews
	by                    *kernel.Multiplier[T]
	scale, softCap        T
	batch, tokens, window int
	heads, kvHeads, d, dv int
	keySteps, valueSteps  int // words (see kernel.Multiplier) in a key and in a value
}

func (e *engine[T]) shapeOf(at tensor.AttentionViews, spec tensor.AttentionSpec) attentionShape[T] {
	by := e.multiplier(spec.Precision != tensor.Exact)
	tokens, d, dv := at.Q.Shape[1], at.Q.Shape[3], at.V.Shape[3]
	return attentionShape[T]{
		engine: e, AttentionViews: at, by: by, scale: T(spec.Scale), softCap: T(spec.SoftCap),
		batch: at.Q.Shape[0], tokens: tokens, window: min(tokens, cmp.Or(spec.Window, tokens)),
		heads: at.Q.Shape[2], kvHeads: at.K.Shape[2], d: d, dv: dv,
		keySteps: ceilDiv(d, by.Depth), valueSteps: ceilDiv(dv, by.Depth),
	}
}

// firstKey is the earliest key that a query sees.
func (a *attentionShape[T]) firstKey(query int) int { return max(0, query-a.window+1) }

// keyHeadOf counts both kinds of head across the batch.
func (a *attentionShape[T]) keyHeadOf(head int) int { return head / (a.heads / a.kvHeads) }

// sinkOf is the sink's logit for a head that is counted across the batch.
func (a *attentionShape[T]) sinkOf(head int) float64 {
	if a.Sinks == nil {
		return noSink
	}
	return float64(elements[T](flat(*a.Sinks))[head%a.heads])
}

// capScores applies the soft cap, if there is one.
func (a *attentionShape[T]) capScores(scores []T) {
	if a.softCap == 0 {
		return
	}
	a.Affine(scores, scores, 1/a.softCap, 0)
	a.Unary[tensor.OpTanh](scores, scores)
	a.Affine(scores, scores, a.softCap, 0)
}

func (a *attentionShape[T]) storeScaled(s *scratch, dst run, values []T, scale T) {
	mark := s.used
	row := a.target(s, dst, len(values))
	a.Affine(row, values, scale, 0)
	a.store(s, dst, row)
	s.release(mark)
}

// attention is one call of causal attention. Keys and values are packed once, in blocks, for
// all the query heads that share them; each task then folds the blocks that its queries can
// see into a running softmax.
type attention[T kernel.Float] struct {
	attentionShape[T]
	valueColumns      int // dv, rounded up to whole panels
	blocks, blockKeys int
	packed            []T // [batch, kvHeads, blocks] of key panels followed by value panels
}

// queries is the running softmax of one task.
type queries[T kernel.Float] struct {
	first, count int
	words        []T // [count, keySteps], already scaled
	shift, sum   []T // shift is a score that is at or near the largest so far
	weighted     []T // [count, valueColumns]: the sum of exp(score-shift) * value

	scores, weights []T // [TileRows, keyBlock], the weights as words
	tile            kernel.Tile[T]
}

func (e *engine[T]) attention(at tensor.AttentionViews, spec tensor.AttentionSpec) {
	a := &attention[T]{attentionShape: e.shapeOf(at, spec)}
	a.valueColumns = roundUp(a.dv, a.by.Width)
	a.blocks, a.blockKeys = ceilDiv(a.tokens, keyBlock), min(keyBlock, roundUp(a.tokens, a.by.Width))
	packed, recycle := temporary[T](e.pool, a.batch*a.kvHeads*a.blocks*a.blockSize())
	defer recycle()
	a.packed = packed
	e.team.each(a.batch*a.kvHeads*a.blocks, a.packBlock)
	tasksPerHead := ceilDiv(a.tokens, queryBlock)
	e.team.each(a.batch*a.heads*tasksPerHead, func(s *scratch, task int) {
		// Late queries see the most keys, so they go first.
		a.attend(s, task/tasksPerHead, (tasksPerHead-1-task%tasksPerHead)*queryBlock)
	})
}

func (a *attention[T]) valuePanelSize() int { return a.blockKeys / a.by.Depth * a.by.Width }

func (a *attention[T]) blockSize() int {
	return a.blockKeys*a.keySteps + a.valueColumns/a.by.Width*a.valuePanelSize()
}

func (a *attention[T]) block(index int) (keys, values []T) {
	block := a.packed[index*a.blockSize():][:a.blockSize()]
	return block[:a.blockKeys*a.keySteps], block[a.blockKeys*a.keySteps:]
}

// headOf is the [tokens, d] matrix of one head of v, with heads counted across the batch.
func headOf(v tensor.View, head int) matrix {
	tokens, heads, d := v.Shape[1], v.Shape[2], v.Shape[3]
	return matrix{flat(v).from((head/heads*tokens*heads + head%heads) * d), heads * d}
}

func (a *attention[T]) packBlock(s *scratch, index int) {
	head, first := index/a.blocks, index%a.blocks*keyBlock
	n := min(keyBlock, a.tokens-first)
	keys, values := a.block(index)
	a.packRight(s, a.by, keys, a.keySteps*a.by.Width, headOf(a.K, head).at(first, 0).transposed(), a.d, n)
	a.packRight(s, a.by, values, a.valuePanelSize(), headOf(a.V, head).at(first, 0), n, a.dv)
}

// attend computes the output of one block of one head's queries.
func (a *attention[T]) attend(s *scratch, head, first int) {
	q := a.newQueries(s, headOf(a.Q, head), first)
	for block := a.firstKey(first) / keyBlock; block*keyBlock < first+q.count; block++ {
		keys, values := a.block(a.keyHeadOf(head)*a.blocks + block)
		for top := 0; top < q.count; top += kernel.TileRows {
			a.foldBlock(q, top, block*keyBlock, keys, values)
		}
	}
	out := headOf(a.Out, head).at(first, 0)
	for i, sum := range q.sum {
		sum += T(math.Exp(a.sinkOf(head) - float64(q.shift[i])))
		a.storeScaled(s, out.row(i), q.weighted[i*a.valueColumns:][:a.dv], 1/sum)
	}
}

func (a *attention[T]) newQueries(s *scratch, src matrix, first int) *queries[T] {
	n := min(queryBlock, a.tokens-first)
	q := &queries[T]{
		first: first, count: n, words: take[T](s, n*a.keySteps),
		shift: take[T](s, n), sum: take[T](s, n), weighted: take[T](s, n*a.valueColumns),
		scores: take[T](s, kernel.TileRows*keyBlock), weights: take[T](s, kernel.TileRows*keyBlock),
	}
	a.Fill(q.shift, T(math.Inf(-1)))
	clear(q.sum)
	clear(q.weighted)
	scaled := take[T](s, a.d)
	for i := range n {
		a.prefetchRow(src, first+i+rowsAhead, first+n, a.d)
		a.Affine(scaled, a.load(s, src.row(first+i), a.d), a.scale, 0)
		if a.by.Depth == 2 {
			a.Pair(q.words[i*a.keySteps:], scaled)
		} else {
			copy(q.words[i*a.keySteps:], scaled)
		}
	}
	return q
}

// foldBlock adds the block of keys that starts at origin to one tile of queries.
func (a *attention[T]) foldBlock(q *queries[T], top, origin int, keys, values []T) {
	rows, query, width := min(kernel.TileRows, q.count-top), q.first+top, a.by.Width
	// The tile sees keys from..to of the block, where from starts a panel.
	from, to := max(0, a.firstKey(query)-origin)/width*width, min(keyBlock, query+rows-origin)
	if from >= to {
		return
	}
	tile := &q.tile
	*tile = kernel.Tile[T]{
		A: q.words[top*a.keySteps:], AStride: a.keySteps, CStride: keyBlock, Rows: rows, Steps: a.keySteps,
	}
	for key := from; key < to; key += width {
		tile.B, tile.C, tile.Spare = keys[key*a.keySteps:], q.scores[key-from:], max(0, key+width-to)
		a.by.Multiply(tile)
	}
	n := to - from
	for i := range rows {
		row := q.scores[i*keyBlock:][:roundUp(n, kernel.ExpRun)]
		// This query sees the keys low..high of the row.
		low := min(n, max(0, a.firstKey(query+i)-origin-from))
		high := max(low, min(n, query+i+1-origin-from))
		a.capScores(row[low:high])
		a.hide(row[:low])
		a.hide(row[high:])
		a.weigh(q, top+i, q.weights[i*keyBlock:][:len(row)/a.by.Depth], row)
	}
	*tile = kernel.Tile[T]{
		A: q.weights, AStride: keyBlock, CStride: a.valueColumns,
		Rows: rows, Steps: ceilDiv(n, a.by.Depth), Accumulate: true,
	}
	for left := 0; left < a.valueColumns; left += width {
		tile.B = values[left/width*a.valuePanelSize()+from/a.by.Depth*width:]
		tile.C = q.weighted[top*a.valueColumns+left:]
		tile.Spare = max(0, left+width-a.dv)
		a.by.Multiply(tile)
	}
}

// hide masks scores out of the softmax.
func (a *attention[T]) hide(scores []T) {
	if len(scores) > 0 {
		a.Fill(scores, T(math.Inf(-1)))
	}
}

// weigh turns query i's scores into weights. The shift of its earlier blocks nearly always serves
// again, which spares finding the largest score and rescaling the sums.
func (a *attention[T]) weigh(q *queries[T], i int, weights, scores []T) {
	const largestSum = 8 * keyBlock
	if q.sum[i] > 0 {
		if sum := a.by.ExpWords(weights, scores, q.shift[i]); sum <= largestSum {
			q.sum[i] += sum
			return
		}
	}
	shift := max(q.shift[i], a.Max(scores))
	if q.sum[i] != 0 {
		decay := T(math.Exp(float64(q.shift[i] - shift)))
		weighted := q.weighted[i*a.valueColumns:][:a.dv]
		a.Affine(weighted, weighted, decay, 0)
		q.sum[i] *= decay
	}
	q.shift[i] = shift
	q.sum[i] += a.by.ExpWords(weights, scores, shiftFor(shift))
}
