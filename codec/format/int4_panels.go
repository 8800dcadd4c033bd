package format

import (
	"runtime"
	"slices"
	"sync"

	"github.com/requant-project/requant/quant"
)

// panels decodes a transposed matrix through a small cache of its rows.
type panels struct {
	matrix *quant.Int4
	stored quant.Int4Codes

	mutex sync.Mutex
	// cached is in the order of last use.
	cached []*panel
}

// panel holds quant.Int4Panel rows in their own order, from firstRow on.
type panel struct {
	firstRow, readers int
	rows              func() *quant.Int4
}

func (p *panels) decode(k quant.Kernels, dst []float32, first int) {
	height := quant.Int4Panel
	if k != quant.Fast {
		height = 1
	}
	for size := height * p.stored.Columns; len(dst) > 0; {
		count, firstRow := min(len(dst), size-first%size), first/size*height
		if k == quant.Fast {
			held := p.hold(firstRow)
			held.rows().DecodeWith(k, dst[:count], first%size)
			p.release(held)
		} else {
			// The portable kernels check the vector code, so they must not read what it has transposed.
			p.part(firstRow, 1, p.stored.Row(firstRow)).DecodeWith(k, dst[:count], first%size)
		}
		dst, first = dst[count:], first+count
	}
}

// hold finds a panel, or makes it in the memory of the one that has been idle longest.
func (p *panels) hold(firstRow int) *panel {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	var held *panel
	if i := slices.IndexFunc(p.cached, func(c *panel) bool { return c.firstRow == firstRow }); i >= 0 {
		held = p.cached[i]
		p.cached = slices.Delete(p.cached, i, i+1)
	} else {
		var buffer []byte
		// Each core is in the middle of one panel, and may come back to the one before.
		idle := slices.IndexFunc(p.cached, func(c *panel) bool { return c.readers == 0 })
		if idle >= 0 && len(p.cached) >= 2*runtime.GOMAXPROCS(0) {
			buffer = p.cached[idle].rows().Codes
			p.cached = slices.Delete(p.cached, idle, idle+1)
		}
		held = &panel{firstRow: firstRow, rows: sync.OnceValue(func() *quant.Int4 { return p.transpose(buffer, firstRow) })}
	}
	held.readers++
	p.cached = append(p.cached, held)
	return held
}

func (p *panels) release(held *panel) {
	p.mutex.Lock()
	defer p.mutex.Unlock()
	held.readers--
}

func (p *panels) transpose(buffer []byte, firstRow int) *quant.Int4 {
	rows := min(quant.Int4Panel, p.stored.Rows-firstRow)
	return p.part(firstRow, rows, p.stored.Window(quant.Fast, buffer, firstRow, rows, 0, p.stored.Columns).Data)
}

// part joins the codes of some rows to their scales and zero points.
func (p *panels) part(firstRow, rows int, codes []byte) *quant.Int4 {
	part, skipped := *p.matrix, firstRow*p.matrix.GroupsPerRow()
	part.Dims, part.Codes = []int{rows, p.stored.Columns}, codes
	part.Scales, part.Zeros = part.Scales[skipped:], part.Zeros[skipped:]
	return &part
}
