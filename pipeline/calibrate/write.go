package calibrate

import (
	"cmp"
	"maps"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/pipeline/tune"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/quant/round"
	"github.com/requant-project/requant/tensor"
)

// accept packs a rounded weight. It stays in memory, since it is rounded again if its scales fail another weight.
func (b *block) accept(p *param, result round.Result) error {
	defer p.source.Release()
	if p.stored == nil {
		b.progressOf(roundingPhase)(b.rounded.Add(int64(p.source.Elements())), b.toRound)
	}
	p.errors, p.kept = result.Errors, result.Kept
	if p.weight.KeepUnrounded {
		p.trained = &tune.Matrix{Format: p.grid.Format, Codes: result.Codes, Outputs: p.weight.Outputs, Decoded: p.dtype}
	}
	return b.pack(p, result.Codes)
}

// pack lays codes out in their format. It works out their values without the format's decoder, to check that.
func (b *block) pack(p *param, codes round.Codes) (err error) {
	p.stored = b.Plan.FormatOf(p.Entry).(codec.Calibrated).Pack(p.source, codes)
	steps, size := p.grid.Stored(codes), p.grid.GroupSize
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
	return b.eachParam(func(_ int, p *param) error {
		if p.quantized {
			return nil
		}
		return b.packDense(p, p.folded(p.dev))
	})
}

// denseDType is the type in which the output stores a param that is not quantized.
func (b *block) denseDType(p *param) tensor.DType {
	if cast, isCast := b.Plan.FormatOf(p.Entry).(codec.Dense); isCast {
		return cast.DType
	}
	return p.source.DType
}

func (b *block) packDense(p *param, values []float32) (err error) {
	dtype := b.denseDType(p)
	quant.Fast.Round(values, dtype)
	p.values = values
	p.stored = [][]byte{make([]byte, len(values)*dtype.Size())}
	quant.Fast.Narrow(p.stored[0], values, dtype)
	p.checksum, err = checksum(b.ctx, len(values), func(dst []float32, first int) { copy(dst, values[first:]) })
	return err
}

// writeTensors fills a shard from its start to its end, as object stores need.
func (b *block) writeTensors(shard *safetensors.Writer) error {
	data := map[string][]byte{}
	for _, p := range b.params {
		for i, info := range b.Plan.Tensors(p.source, p.Entry) {
			data[info.Name] = p.stored[i]
		}
	}
	byOffset := func(x, y string) int { return cmp.Compare(shard.Offsets[x], shard.Offsets[y]) }
	for _, name := range slices.SortedFunc(maps.Keys(data), byOffset) {
		if err := shard.WriteTensor(name, 0, data[name]); err != nil {
			return err
		}
	}
	return nil
}

// write fills the shard, and saves the block's figures and fold factors.
func (b *block) write() error {
	if err := b.writeTensors(b.attempt.Writer); err != nil {
		return err
	}
	for _, p := range b.params {
		p.stored, p.trained = nil, nil
	}
	if err := work.WriteJSON(b.ctx, b.Units.Store, b.attempt.Path(work.FoldsExtension), b.foldFactors()); err != nil {
		return err
	}
	return work.WriteJSON(b.ctx, b.Store, b.attempt.Path(work.FiguresExtension), b.figures())
}
