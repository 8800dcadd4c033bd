package cpu

import (
	"math"

	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu/internal/kernel"
)

// floats is the elements of a contiguous F32 view.
func floats(v tensor.View) []float32 { return elements[float32](flat(v))[:count(v)] }

// AddGram implements tensor.Rounding.
func (b *Backend) AddGram(sum, x tensor.View) {
	defer b.keepFault("gram", trapFaults())
	n, depth, e := x.Shape[0], x.Shape[1], &b.single
	left := matrix{flat(x), depth}
	p := product[float32]{
		engine: e, by: e.multiplier(true), m: n, n: n, k: depth, a: left, b: left.transposed(), c: floats(sum),
		adds: true,
	}
	slab, recycle := temporary[float32](e.pool, p.cut())
	defer recycle()
	p.slab = slab
	p.run(b.team)
}

// strip is a tile's width of the columns of a panel, copied out so that they stay in L1.
type strip struct {
	by             *kernel.Multiplier[float32]
	left, width, n int
	rows           []float32 // [rows, by.Width]
	tile           kernel.Tile[float32]
}

// eachPanelStrip shares out the columns of a panel from first on. work fills in the strip, which then goes to dst.
func (b *Backend) eachPanelStrip(dst tensor.View, first int, work func(*strip)) {
	rows, n, by, out := dst.Shape[0], dst.Shape[1], b.single.Plain, floats(dst)
	b.team.split(ceilDiv(n-first, by.Width), 8*rows*by.Width, func(s *scratch, from, to int) {
		p := &strip{by: by, n: n, rows: take[float32](s, rows*by.Width)}
		for i := from; i < to; i++ {
			p.left = first + i*by.Width
			if p.width = min(by.Width, n-p.left); p.width < by.Width {
				clear(p.rows)
			}
			work(p)
			for j := range rows {
				copy(p.of(out, j), p.row(j))
			}
		}
	})
}

func (p *strip) row(j int) []float32 { return p.rows[j*p.by.Width:][:p.width] }

// of is the strip's part of a row of a whole panel.
func (p *strip) of(panel []float32, j int) []float32 { return panel[j*p.n+p.left:][:p.width] }

// addRows adds to row j a weighted sum of the rows from first on.
func (p *strip) addRows(j, first int, weights []float32) {
	if len(weights) > 0 {
		t := &p.tile
		t.C, t.A, t.B = p.rows[j*p.by.Width:], weights, p.rows[first*p.by.Width:]
		t.Rows, t.Steps, t.Accumulate = 1, len(weights), true
		p.by.Multiply(t)
	}
}

// CholeskyPanel implements tensor.Rounding.
func (b *Backend) CholeskyPanel(dst, src, explained, ridge tensor.View) {
	defer b.keepFault("cholesky", trapFaults())
	panel := explained
	b.Binary(tensor.OpSub, panel, src, explained)
	for j, value := range floats(ridge)[:ridge.Shape[0]] {
		floats(panel)[j*panel.Shape[1]+j] += value
	}
	b.factorInPlace(panel)
	b.Copy(dst, panel)
}

func (b *Backend) factorInPlace(panel tensor.View) {
	rows, n, values := panel.Shape[0], panel.Shape[1], floats(panel)
	// The diagonal block is factored as its negated transpose, whose rows weigh the strips' rows.
	lower, recycle := temporary[float32](&b.pool, rows*rows)
	defer recycle()
	for j := range rows {
		row := lower[j*rows:][:j+1]
		for i := range row {
			rest := float64(values[i*n+j])
			for k, value := range lower[i*rows:][:i] {
				rest -= float64(value) * float64(row[k])
			}
			switch {
			case i < j:
				row[i] = float32(rest / float64(lower[i*rows+i]))
			case rest > 0:
				row[i] = float32(-math.Sqrt(rest))
			default:
				row[i] = float32(math.NaN())
			}
		}
	}
	for j := range rows {
		clear(values[j*n:][:j])
		for i := j; i < rows; i++ {
			values[j*n+i] = -lower[i*rows+j]
		}
	}
	if rows == n {
		return
	}
	b.eachPanelStrip(panel, rows, func(p *strip) {
		for j := range rows {
			copy(p.row(j), p.of(values, j))
			p.addRows(j, 0, lower[j*rows:][:j])
			b.single.Affine(p.row(j), p.row(j), -1/lower[j*rows+j], 0)
		}
	})
}

// RoundPanel implements tensor.Rounding.
func (b *Backend) RoundPanel(errors, w, carried, factor, step, zero tensor.View, levels *tensor.Levels) {
	defer b.keepFault("round panel", trapFaults())
	rows, grid := w.Shape[0], kernel.NewGrid(b.level, levels)
	weights, carries, upper, steps, zeros := floats(w), floats(carried), floats(factor), floats(step), floats(zero)
	b.eachPanelStrip(errors, 0, func(p *strip) {
		for j := rows - 1; j >= 0; j-- {
			copy(p.row(j), p.of(carries, j))
			p.addRows(j, j+1, upper[j*rows+j+1:(j+1)*rows])
			grid.RoundShifted(p.row(j), p.of(weights, j), p.of(steps, j), p.of(zeros, j), 1/upper[j*rows+j])
		}
	})
}

// GridErrors implements tensor.Rounding.
func (b *Backend) GridErrors(dst, w, importance, step, zero tensor.View, levels *tensor.Levels) {
	defer b.keepFault("grid errors", trapFaults())
	const maxWidth = 512 // a group's strip stays in L2 while the candidates pass over it
	groups, size, n, grid := w.Shape[0], w.Shape[1], w.Shape[2], kernel.NewGrid(b.level, levels)
	out, weights, importances, steps, zeros := floats(dst), floats(w), floats(importance), floats(step), floats(zero)
	eachStrip(b.team, groups, size, n, maxWidth, func(_ *scratch, group, left, width int) {
		for at := group*n + left; at < len(out); at += groups * n {
			totals := out[at:][:width]
			clear(totals)
			for j := group * size; j < (group+1)*size; j++ {
				row := weights[j*n+left:][:width]
				grid.AddError(totals, row, steps[at:][:width], zeros[at:][:width], importances[j])
			}
		}
	})
}

// Snap implements tensor.Rounding.
func (b *Backend) Snap(dst, x tensor.View, levels *tensor.Levels) {
	defer b.keepFault("snap", trapFaults())
	out, in, grid := floats(dst), floats(x), kernel.NewGrid(b.level, levels)
	b.team.split(len(out), 1, func(_ *scratch, from, to int) { grid.Snap(out[from:to], in[from:to]) })
}

// PackCodes implements tensor.Rounding.
func (b *Backend) PackCodes(dst, x tensor.View, levels *tensor.Levels) {
	defer b.keepFault("pack codes", trapFaults())
	const perWord, tileWords = tensor.CodesPerWord, 256
	out, in, grid := elements[int32](flat(dst))[:count(dst)], floats(x), kernel.NewGrid(b.level, levels)
	grid.UseCodesAsLevels()
	b.team.split(len(out), perWord, func(s *scratch, from, to int) {
		codes := take[float32](s, tileWords*perWord)
		for ; from < to; from += tileWords {
			words := out[from:min(from+tileWords, to)]
			values := in[from*perWord : min((from+len(words))*perWord, len(in))]
			grid.Snap(codes[:len(values)], values)
			clear(codes[len(values) : len(words)*perWord])
			for i := range words {
				c := (*[perWord]float32)(codes[i*perWord:])
				// F32 holds 16 bits exactly, so each half needs only one conversion.
				low, high := c[0]+16*c[1]+256*c[2]+4096*c[3], c[4]+16*c[5]+256*c[6]+4096*c[7]
				words[i] = int32(low) | int32(high)<<16
			}
		}
	})
}
