package calibrate

import (
	"cmp"
	"encoding/json"
	"maps"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/pipeline/tune"
	"github.com/requant-project/requant/pipeline/validate"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/quant/round"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/tensor"
)

// accept takes a result. A block waits in memory as 4-bit codes, since shared scales may yet be withdrawn.
func (b *block) accept(p *part, result round.Result) error {
	defer p.source.Release()
	if p.stored == nil {
		b.rounded += int64(p.source.Elements())
		b.phase(roundingPhase)(b.rounded, b.toRound)
	}
	p.errors, p.kept = result.Errors, result.Kept
	if p.weight.KeepUnrounded {
		p.trained = &tune.Matrix{Format: p.grid.Format, Codes: result.Codes, Decoded: p.dtype}
	}
	return b.pack(p, result.Codes)
}

// pack lays codes out, and works out what they stand for without the help of a decoder.
func (b *block) pack(p *part, codes round.Codes) (err error) {
	p.stored = b.Plan.FormatOf(p.Entry).(codec.Calibrated).Pack(p.source, codes)
	steps, size := p.grid.Stored(codes.Steps), p.grid.GroupSize
	var levels [256]float32
	for code := range byte(16) {
		levels[code] = p.grid.Level(code)
	}
	p.checksum, err = checksum(b.ctx, len(codes.Codes), func(dst []float32, first int) {
		for at := 0; at < len(dst); at += size {
			step, zero := steps[(first+at)/size], float32(codes.Zeros[(first+at)/size])
			values := dst[at : at+size]
			for i, code := range codes.Codes[first+at:][:len(values)] {
				values[i] = (levels[code] - zero) * step
			}
		}
		quant.Fast.Round(dst, p.grid.Decoded)
	})
	return err
}

// foldDense puts the scales into the norms, biases and routers.
func (b *block) foldDense() error {
	for _, p := range b.parts {
		if p.quantized {
			continue
		}
		if err := b.dev.Scope(func() error { return b.packDense(p, p.folded(b.dev)) }); err != nil {
			return err
		}
	}
	return nil
}

// denseDType is the type in which the output stores a part that is not quantized.
func (b *block) denseDType(p *part) tensor.DType {
	if cast, isCast := b.Plan.FormatOf(p.Entry).(codec.Dense); isCast {
		return cast.DType
	}
	return p.source.DType
}

func (b *block) packDense(p *part, values []float32) (err error) {
	dtype := b.denseDType(p)
	quant.Fast.Round(values, dtype)
	p.values, p.stored = values, [][]byte{make([]byte, len(values)*dtype.Size())}
	quant.Fast.Narrow(p.stored[0], values, dtype)
	p.checksum, err = checksum(b.ctx, len(values), func(dst []float32, first int) { copy(dst, values[first:]) })
	return err
}

// eachTensor goes through the shard from its start to its end, as object stores need.
func (b *block) eachTensor(write func(name string, data []byte) error) error {
	data := map[string][]byte{}
	for _, p := range b.parts {
		for i, info := range b.Plan.Tensors(p.source, p.Entry) {
			data[info.Name] = p.stored[i]
		}
	}
	layout, err := safetensors.NewLayout(b.Tensors(b.task.Index))
	if err != nil {
		return err
	}
	byOffset := func(x, y string) int { return cmp.Compare(layout.Offsets[x], layout.Offsets[y]) }
	for _, name := range slices.SortedFunc(maps.Keys(data), byOffset) {
		if err := write(name, data[name]); err != nil {
			return err
		}
	}
	return nil
}

// write fills the shard and saves the block's figures.
func (b *block) write() error {
	if err := b.eachTensor(func(name string, data []byte) error { return b.attempt.WriteTensor(name, 0, data) }); err != nil {
		return err
	}
	for _, p := range b.parts {
		p.stored, p.trained = nil, nil
	}
	figures, err := json.Marshal(b.figures())
	if err != nil {
		return err
	}
	return storage.WriteFile(b.ctx, b.Store, b.attempt.Path(validate.CalibrationExtension), figures)
}
