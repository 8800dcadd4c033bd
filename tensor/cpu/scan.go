package cpu

import (
	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu/internal/kernel"
)

const (
	// scanChunk is how many tokens are taken at a time. A longer chunk passes over the state less often,
	// but has more pairs of tokens for each token.
	scanChunk = 6 * kernel.TileRows
	// scanHeads is the most heads in a task. Their states stay in the L2 cache.
	scanHeads = 8
	// negligibleWeight is where a decaying weight is cut to zero, since many CPUs are slow on subnormals.
	negligibleWeight = 0x1p-64
)

// scanTask runs a few heads that share their queries and keys, a chunk of tokens at a time. Let S be the state
// before the chunk, c[i] the share of S that is left at token i, and W[i,j] token j's rate times the decays
// after it up to token i. Then, with * elementwise:
//
//	R = V, or under the delta rule the solution of R = V - diag(c) K S - (W * K Kᵀ below the diagonal) R
//	Out = diag(c) Q S + (W * Q Kᵀ) R
//	next S = c[last] S + Kᵀ diag(W[last]) R
//
// The columns of S do not mix, so it is kept in panels, which the micro-kernel both reads and writes in place.
type scanTask[T kernel.Float] struct {
	*engine[T]
	tensor.ScanViews
	tensor.ScanSpec
	sequence, d, width int
	first, count       int // the chunk's tokens, in the order of the scan
	stride             int // scanChunk, rounded up to whole panels

	queries, keys          []T // [scanChunk, d]
	keysAcross, keyPanels  []T // Kᵀ [d, stride], and its panels
	queryScores, keyScores []T // Q Kᵀ and -K Kᵀ, [scanChunk, stride]

	// Those of the current head.
	carried                     []T // c
	weights, mixing, correction []T // W, and its products with queryScores and keyScores

	residuals, sums []T // one panel of R, and of a product, [scanChunk, width]
	tile            kernel.Tile[T]
}

func (e *engine[T]) scan(at tensor.ScanViews, spec tensor.ScanSpec) {
	batch, heads := at.Out.Shape[0], at.Out.Shape[2]
	group := heads / at.K.Shape[2]
	together := min(group, scanHeads)
	for together > 1 && (group%together != 0 || batch*heads/together < 4*e.team.size()) {
		together--
	}
	e.team.each(batch*heads/together, func(s *scratch, task int) {
		e.newScanTask(s, at, spec, task*together/heads).run(s, task*together%heads, together)
	})
}

func (e *engine[T]) newScanTask(s *scratch, at tensor.ScanViews, spec tensor.ScanSpec, sequence int) *scanTask[T] {
	d, width := at.K.Shape[3], e.Plain.Width
	stride := roundUp(scanChunk, width)
	square := func() []T { return takeZeros[T](s, scanChunk*stride) }
	return &scanTask[T]{
		engine: e, ScanViews: at, ScanSpec: spec, sequence: sequence, d: d, width: width, stride: stride,
		queries: take[T](s, scanChunk*d), keys: take[T](s, scanChunk*d),
		keysAcross: takeZeros[T](s, d*stride), keyPanels: take[T](s, d*stride),
		queryScores: square(), keyScores: square(), weights: square(), mixing: square(), correction: square(),
		carried: take[T](s, scanChunk), residuals: takeZeros[T](s, scanChunk*width), sums: take[T](s, scanChunk*width),
	}
}

func takeZeros[T any](s *scratch, n int) []T {
	values := take[T](s, n)
	clear(values)
	return values
}

// rowsOf is the part of an operand that a head reads, from the chunk's first token on.
func (t *scanTask[T]) rowsOf(v tensor.View, head int) matrix {
	rows := matrixOf(v, t.sequence)
	rows.run = rows.from(head / (t.Out.Shape[2] / v.Shape[2]))
	rows.stride = v.Strides[len(v.Strides)-1]
	return rows.inOrder(v.Shape[1], t.Reverse).at(t.first, 0)
}

func (t *scanTask[T]) run(s *scratch, firstHead, heads int) {
	tokens, dv := t.Out.Shape[1], t.Out.Shape[3]
	states := takeZeros[T](s, heads*t.d*roundUp(dv, t.width))
	for t.first = 0; t.first < tokens; t.first += scanChunk {
		t.count = min(scanChunk, tokens-t.first)
		t.score(s, firstHead)
		for i := range heads {
			head, state := firstHead+i, partOf(states, i, heads)
			values, out := t.rowsOf(t.V, head), t.rowsOf(t.Out, head)
			t.weigh(head)
			for left := 0; left < dv; left += t.width {
				t.advance(s, state[left*t.d:][:t.d*t.width], values.at(0, left), out.at(0, left), min(t.width, dv-left))
			}
		}
	}
}

// score loads the chunk's queries and keys, and multiplies them on and below the diagonal.
func (t *scanTask[T]) score(s *scratch, head int) {
	t.loadRows(s, t.queries, t.d, t.rowsOf(t.Q, head), t.d)
	t.loadRows(s, t.keys, t.d, t.rowsOf(t.K, head), t.d)
	t.Transpose(t.keysAcross, t.stride, t.keys, t.d, t.count, t.d)
	t.Plain.Spread(t.keyPanels, t.d*t.width, t.keysAcross, t.stride, t.d, t.stride/t.width)
	t.multiplyLower(t.queryScores, t.queries)
	if t.Delta {
		t.multiplyLower(t.keyScores, t.keys)
		t.Unary[tensor.OpNeg](t.keyScores, t.keyScores)
	}
}

func (t *scanTask[T]) loadRows(s *scratch, dst []T, dstStride int, src matrix, columns int) {
	for i := range t.count {
		t.prefetchRow(src, i+rowsAhead, t.count, columns)
		t.loadInto(s, dst[i*dstStride:][:columns], src.row(i))
	}
}

// multiplyLower writes the tiles of rows x Kᵀ that reach the diagonal or lie below it.
func (t *scanTask[T]) multiplyLower(dst, rows []T) {
	t.tile = kernel.Tile[T]{AStride: t.d, CStride: t.stride, Steps: t.d}
	for top := 0; top < t.count; top += kernel.TileRows {
		t.tile.A, t.tile.Rows = rows[top*t.d:], min(kernel.TileRows, t.count-top)
		for left, end := 0, top+t.tile.Rows; left < end; left += t.width {
			t.tile.B, t.tile.C, t.tile.Spare = t.keyPanels[left*t.d:], dst[top*t.stride+left:], max(0, left+t.width-end)
			t.Plain.Multiply(&t.tile)
		}
	}
}

// weigh builds a head's W row by row. Running products stay accurate after a strong decay,
// which differences of summed logarithms do not.
func (t *scanTask[T]) weigh(head int) {
	decays, rates := t.rowsOf(t.Decay, head), t.rowsOf(t.Rate, head)
	carried, oldest := T(1), 0
	for i := range t.count {
		decay, row := elements[T](decays.row(i))[0], t.weights[i*t.stride:][:i+1]
		if carried *= decay; negligible(carried) {
			carried = 0
		}
		t.carried[i] = carried
		if i > 0 {
			t.Affine(row[:i], t.weights[(i-1)*t.stride:], decay, 0)
		}
		row[i] = elements[T](rates.row(i))[0]
		for ; oldest < i && negligible(row[oldest]); oldest++ {
			row[oldest] = 0
		}
	}
	t.Binary[tensor.OpMul](t.mixing[:t.count*t.stride], t.weights, t.queryScores)
	if t.Exclusive {
		for i := range t.count {
			t.mixing[i*t.stride+i] = 0
		}
	}
	if t.Delta {
		t.Binary[tensor.OpMul](t.correction[:t.count*t.stride], t.weights, t.keyScores)
	}
}

func negligible[T kernel.Float](weight T) bool {
	return -negligibleWeight < weight && weight < negligibleWeight
}

// advance takes one panel of a head's state through the chunk, and writes that panel's columns of the output.
func (t *scanTask[T]) advance(s *scratch, state []T, values, out matrix, columns int) {
	t.loadRows(s, t.residuals, t.width, values, columns)
	if t.Delta {
		t.subtractPredictions(state, columns)
	}

	t.readState(state, t.queries, columns)
	t.tile = kernel.Tile[T]{
		B: t.residuals, AStride: t.stride, CStride: t.width, Spare: t.width - columns, Accumulate: true,
	}
	for top := 0; top < t.count; top += kernel.TileRows {
		rows := min(kernel.TileRows, t.count-top)
		t.tile.C, t.tile.A, t.tile.Rows, t.tile.Steps = t.sums[top*t.width:], t.mixing[top*t.stride:], rows, top+rows
		t.Plain.Multiply(&t.tile)
	}
	for i := range t.count {
		copy(elements[T](out.row(i))[:columns], t.sums[i*t.width:])
	}

	last := t.count - 1
	t.scaleRows(t.residuals, t.weights[last*t.stride:], columns)
	t.Affine(state, state, t.carried[last], 0)
	t.tile.Steps = t.count
	multiplyPanel(t.Plain, &t.tile, state, t.keysAcross, t.residuals, t.d)
}

// readState sets sums to diag(c) x rows x state.
func (t *scanTask[T]) readState(state, rows []T, columns int) {
	t.tile = kernel.Tile[T]{AStride: t.d, CStride: t.width, Steps: t.d, Spare: t.width - columns}
	multiplyPanel(t.Plain, &t.tile, t.sums, rows, state, t.count)
	t.scaleRows(t.sums, t.carried, columns)
}

func (t *scanTask[T]) scaleRows(panel, scales []T, columns int) {
	for i, scale := range scales[:t.count] {
		row := panel[i*t.width:][:columns]
		t.Affine(row, row, scale, 0)
	}
}

// subtractPredictions turns the values into the delta rule's residuals, by forward substitution.
func (t *scanTask[T]) subtractPredictions(state []T, columns int) {
	t.readState(state, t.keys, columns)
	t.Binary[tensor.OpSub](t.residuals[:t.count*t.width], t.residuals, t.sums)
	t.tile = kernel.Tile[T]{B: t.residuals, Rows: 1, Spare: t.width - columns, Accumulate: true}
	for i := 1; i < t.count; i++ {
		t.tile.C, t.tile.A, t.tile.Steps = t.residuals[i*t.width:], t.correction[i*t.stride:], i
		t.Plain.Multiply(&t.tile)
	}
}
