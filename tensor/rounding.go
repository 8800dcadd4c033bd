package tensor

import (
	byteorder "encoding/binary" // this package has a function named binary
	"slices"
)

// Rounding holds the kernels of calibrated quantization. Their views are F32 unless a method says
// otherwise. Weights lie transposed, as [inputs, outputs], so that neighbours are independent.
//
// The nearest point to x of a grid with a step and a zero is
//
//	(clamp(round(x/step) + zero, 0, GridTop) - zero) * step
//
// or, unless levels is nil, (the level nearest to x/step + zero, less zero) * step.
type Rounding interface {
	// AddGram adds x xᵀ to the symmetric sum [n, n], for a BF16 x [n, count].
	AddGram(sum, x View)
	// CholeskyPanel takes the first rows of a symmetric matrix, as src - explained [rows, n] with ridge [rows] added
	// to the diagonal. It writes the same rows of the upper triangular R for which the matrix is RᵀR. There are at
	// most PanelRows. A pivot that is not positive gives NaN. src has any strides, and dst may have gaps between rows.
	// explained may be overwritten.
	CholeskyPanel(dst, src, explained, ridge View)
	// GridErrors tries grids on w [groups, size, n]. With step and zero [candidates, groups, n], it
	// writes to dst, of that shape, the sums of importance [groups, size] times the squared errors.
	GridErrors(dst, w, importance, step, zero View, levels *Levels)
	// RoundPanel goes through the rows of w [rows, n] from last to first. With R as factor
	// [rows, rows], it writes errors[j] = w[j] - nearest(w[j] + (carried[j] + R[j, j+1:] errors[j+1:]) / R[j, j]).
	// Each element has a step and a zero of its own. There are at most PanelRows.
	RoundPanel(errors, w, carried, factor, step, zero View, levels *Levels)
	// RoundGroup is RoundPanel with a search. The rows, an even number, share a grid in each column. It tries every
	// grid of step and zero [n, candidates], and keeps the first under which R errors + carried has the least
	// norm. It writes that one's index to the I32 chosen [n].
	RoundGroup(errors, chosen, w, carried, factor, step, zero View, levels *Levels)
	// Snap writes the point nearest to each of x [n], on a grid whose step is 1 and whose zero is 0.
	Snap(dst, x View, levels *Levels)
	// PackCodes writes the codes of the points that Snap would, CodesPerWord to each I32 of dst, from its low bits up.
	// Codes past the end of x are 0.
	PackCodes(dst, x View, levels *Levels)
}

// Levels are the values of a grid's codes, ascending. Nil stands for the codes themselves.
type Levels [GridTop + 1]float32

// Bounds gives, for each level but the first, the value above which it is nearer than the one below.
func (l *Levels) Bounds() (bounds Levels) {
	for code := 1; code < len(l); code++ {
		bounds[code] = (l[code-1] + l[code]) / 2
	}
	return bounds
}

const (
	// GridTop is the highest code of a grid.
	GridTop = 15
	// CodesPerWord is how many codes fit 32 bits.
	CodesPerWord = 8
	// PanelRows is how many rows of a triangular system are solved between two matrix products.
	PanelRows = 128
	// CandidateMultiple divides the number of grids that RoundGroup tries, and MaxCandidates bounds it.
	CandidateMultiple, MaxCandidates = 64, 256
)

// checkRounding checks the operands of an op that has no gradient and computes in F32 alone.
func checkRounding(op string, rank int, first *Tensor, others ...*Tensor) {
	for _, t := range append(others, first) {
		checkLive(op, t)
		checkConstant(op, "an operand", t)
		if t.dtype != F32 {
			panic(dtypeError(op, "F32", t.dtype))
		}
	}
	if first.Rank() != rank {
		panic(misuse(op, ErrShape, "want %d axes: got %v", rank, first.shape))
	}
}

func checkShape(op string, t *Tensor, shape ...int) {
	if !slices.Equal(t.shape, shape) {
		panic(shapeError(op, "the second shape", t.shape, shape))
	}
}

func (t *Tensor) whole() View { return t.dense(t.shape...) }

// AddGram adds XᵀX to the symmetric t [n, n], where X is x [count, n] rounded to BF16. Unlike other
// ops it changes t, which may be too large to hold twice, and so t must have no views.
func (t *Tensor) AddGram(x *Tensor) {
	const op = "AddGram"
	checkRounding(op, 2, x, t)
	checkShape(op, t, x.shape[1], x.shape[1])
	if !t.writable() {
		panic(misuse(op, ErrArgument, "the sum shares its storage"))
	}
	d := t.device
	defer d.leave(d.enter())
	d.backend.AddGram(t.whole(), x.Transpose(0, 1).Cast(BF16).whole())
}

// Cholesky returns the upper triangular R for which RᵀR is the symmetric t [n, n] with ridge [n] added
// to its diagonal. If that matrix is not positive definite, R's diagonal holds NaN.
func (t *Tensor) Cholesky(ridge *Tensor) *Tensor {
	const op = "Cholesky"
	checkRounding(op, 2, t, ridge)
	d, n := t.device, t.shape[0]
	checkShape(op, t, n, n)
	checkShape(op, ridge, n)
	factor := d.Zeros(F32, n, n)
	for first := 0; first < n; first += PanelRows {
		d.within(func() {
			rows := min(PanelRows, n-first)
			rest := func(m *Tensor) View { return m.Narrow(0, first, rows).Narrow(1, first, n-first).strided(rows, n-first) }
			var explained *Tensor
			if first == 0 {
				explained = d.Zeros(F32, rows, n)
			} else {
				above := factor.Narrow(0, 0, first).Narrow(1, first, n-first)
				explained = above.Narrow(1, 0, rows).Transpose(0, 1).MatMul(above)
			}
			d.backend.CholeskyPanel(rest(factor), rest(t), explained.whole(), ridge.Narrow(0, first, rows).whole())
		})
	}
	return factor
}

// within runs body in a scope of its own.
func (d *Device) within(body func()) {
	defer d.leave(d.enter())
	body()
}

// Diagonal returns a view of the diagonal of a constant matrix.
func (t *Tensor) Diagonal() *Tensor {
	checkRounding("Diagonal", 2, t)
	return t.view(layout{t.offset, []int{min(t.shape[0], t.shape[1])}, []int{t.strides[0] + t.strides[1]}})
}

// GridErrors is Rounding.GridErrors with t as the weights.
func (t *Tensor) GridErrors(importance, step, zero *Tensor, levels *Levels) *Tensor {
	const op = "GridErrors"
	checkRounding(op, 3, t, importance, step, zero)
	checkShape(op, importance, t.shape[:2]...)
	checkShape(op, step, step.Dim(0), t.shape[0], t.shape[2])
	checkSameShape(op, step, zero)
	return t.device.compose(func() *Tensor {
		errors := step.emptyLike()
		t.device.backend.GridErrors(errors.whole(), t.whole(), importance.whole(), step.whole(), zero.whole(), levels)
		return errors
	})
}

// Snap is Rounding.Snap for a constant of any shape.
func (t *Tensor) Snap(levels *Levels) *Tensor {
	checkRounding("Snap", t.Rank(), t)
	return t.device.compose(func() *Tensor {
		snapped := t.emptyLike()
		t.device.backend.Snap(snapped.dense(t.Len()), t.dense(t.Len()), levels)
		return snapped
	})
}

// ReadCodes waits for a constant, and writes to dst the code of the point that Snap gives for each element.
// The codes leave the device packed.
func (t *Tensor) ReadCodes(dst []byte, levels *Levels) {
	const op = "ReadCodes"
	checkRounding(op, t.Rank(), t)
	if len(dst) != t.Len() {
		panic(misuse(op, ErrShape, "%d bytes for %v", len(dst), t))
	}
	d := t.device
	defer d.leave(d.enter())
	packed := d.empty(I32, (len(dst)+CodesPerWord-1)/CodesPerWord)
	d.backend.PackCodes(packed.whole(), t.dense(len(dst)), levels)
	words := packed.Int32s()
	whole := len(dst) / CodesPerWord
	for i, word := range words[:whole] {
		byteorder.LittleEndian.PutUint64(dst[i*CodesPerWord:], spreadNibbles(word))
	}
	copy(dst[whole*CodesPerWord:], byteorder.LittleEndian.AppendUint64(nil, spreadNibbles(words[len(words)-1])))
}

// spreadNibbles gives each four bits of a word a byte.
func spreadNibbles(word int32) uint64 {
	x := uint64(uint32(word))
	x = (x | x<<16) & 0x0000ffff0000ffff
	x = (x | x<<8) & 0x00ff00ff00ff00ff
	return (x | x<<4) & 0x0f0f0f0f0f0f0f0f
}
