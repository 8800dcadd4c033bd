package codec

import (
	"slices"
	"sync"

	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// Transposed returns a float weight of two or more axes with the last two exchanged. It is decoded a band at a time.
func (w *Weight) Transposed() *Weight {
	shape := slices.Clone(w.Shape)
	slices.Reverse(shape[len(shape)-2:])
	return &Weight{Name: w.Name, Shape: shape, DType: w.DType, Format: w.Format, Parts: w.Parts, Storage: transposed{w}}
}

type transposed struct{ original *Weight }

func (t transposed) Traits() Traits { return t.original.Traits() }

func (transposed) Span(*Weight, int, int) (from, to int) { return 0, 0 }

func (transposed) Packed(w *Weight) (tensor.Packed, error) { return packedView(w) }

func (t transposed) Decoder(w *Weight) (Decoder, error) {
	original, err := t.original.Decoder()
	rank := len(w.Shape)
	return &transposedDecoder{original: original, rows: w.Shape[rank-2], columns: w.Shape[rank-1]}, err
}

// bandRows is how many rows are transposed at a time. It is a multiple of the formats' blocks.
const bandRows = 64

// transposedDecoder gives matrices of so many rows and columns.
type transposedDecoder struct {
	original      Decoder
	rows, columns int
	// bands holds a *band for each core, which nearly always goes on where it stopped.
	bands sync.Pool
}

// band holds the elements from first on: up to bandRows whole rows of one matrix.
type band struct {
	first        int
	values, tile []float32
}

// originalIndex returns where the original has an element.
func (d *transposedDecoder) originalIndex(element int) int {
	within := element % (d.rows * d.columns)
	return element - within + within%d.columns*d.rows + within/d.columns
}

func (d *transposedDecoder) Decode(k quant.Kernels, dst []float32, first int) {
	if k != quant.Fast { // the portable kernels check the vector code, so they must not read what it has transposed
		for i := range dst {
			d.original.Decode(k, dst[i:i+1], d.originalIndex(first+i))
		}
		return
	}
	held, found := d.bands.Get().(*band)
	if !found {
		held = &band{values: make([]float32, 0, bandRows*d.columns), tile: make([]float32, bandRows*bandRows)}
	}
	defer d.bands.Put(held)
	for len(dst) > 0 {
		if first < held.first || first >= held.first+len(held.values) {
			d.fill(held, first)
		}
		count := copy(dst, held.values[first-held.first:])
		dst, first = dst[count:], first+count
	}
}

// fill makes b the band that holds an element.
func (d *transposedDecoder) fill(b *band, element int) {
	row := element / d.columns % d.rows
	height := min(bandRows, d.rows-row/bandRows*bandRows)
	b.first = element - element%d.columns - row%bandRows*d.columns
	b.values = b.values[:height*d.columns]
	start := d.originalIndex(b.first)
	for left := 0; left < d.columns; left += bandRows {
		width := min(bandRows, d.columns-left)
		for column := range width {
			d.original.Decode(quant.Fast, b.tile[column*height:][:height], start+(left+column)*d.rows)
		}
		quant.Fast.Transpose(b.values[left:], d.columns, b.tile[:width*height], height)
	}
}

// Check bounds no single element: a run crosses the original's blocks, so only the weight as a whole can be judged.
func (*transposedDecoder) Check(k quant.Kernels, source, decoded []float32, _ int) (quant.Error, int) {
	return k.Compare(source, decoded), k.FirstBeyond(decoded, tensor.F32)
}
