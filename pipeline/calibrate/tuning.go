package calibrate

import (
	"fmt"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/tune"
	"github.com/requant-project/requant/pipeline/validate"
	"github.com/requant-project/requant/pipeline/work"
)

func (b *block) isTuned() bool { return b.Plan.Encoding.Tune > 0 }

// isFrozen tells the layers that tuning leaves as they were calibrated. A routed expert sees few
// of a step's tokens, and training all of them would take many times the block's memory.
func isFrozen(linear model.Linear) bool { return linear.Role == model.Routed }

// tune trains the calibrated block, and packs it again if that helped.
func (b *block) tune() error {
	if err := b.outputStates.compute(b.layer); err != nil {
		return err
	}
	task := tune.Task{
		Matrices: map[string]*tune.Matrix{}, Steps: b.Plan.Encoding.Tune,
		Seed: uint64(b.layer), Progress: b.phase(tuningPhase),
	}
	for _, p := range b.parts {
		if p.trained != nil {
			task.Matrices[strings.TrimSuffix(p.Name, codec.WeightSuffix)] = p.trained
		}
	}
	if len(task.Matrices) == 0 {
		return nil
	}
	norms := b.trainedNorms()
	task.Norms = make([]*tune.Norm, len(norms))
	for i, p := range norms {
		if p != nil {
			task.Norms[i] = &tune.Norm{Norm: p.norm, Values: p.values, DType: b.denseDType(p)}
		}
	}
	b.data = b.trainingData()
	task.Data = b.data
	err := b.withDraft(func(block *model.Block) error {
		curve, err := tune.Block(b.ctx, b.dev, block, task)
		b.tuning = &curve
		return err
	})
	if err != nil || b.tuning.KeptStep == 0 {
		return err
	}
	return b.packTuned(norms, task.Norms)
}

// packTuned replaces the calibrated weights with what training made of them.
func (b *block) packTuned(norms []*part, trained []*tune.Norm) error {
	for _, p := range b.parts {
		var err error
		if i := slices.Index(norms, p); i >= 0 {
			err = b.packDense(p, trained[i].Values)
		} else if p.trained != nil {
			err = b.pack(p, p.trained.Codes)
		} else {
			continue
		}
		if err != nil {
			return err
		}
		p.isTuned = true
	}
	return nil
}

// trainedNorms returns the norm before each sublayer. One that a skipped layer reads stays as it is, and is nil.
func (b *block) trainedNorms() []*part {
	preNorms := b.model.PreNorms(b.layer)
	norms := make([]*part, len(preNorms))
	for _, mapping := range b.model.Mappings(b.layer) {
		if mapping.Norm == nil || len(b.quantizedOf(mapping)) < len(mapping.Consumers) {
			continue
		}
		if i := slices.IndexFunc(preNorms, func(n *model.Norm) bool { return n != nil && *n == *mapping.Norm }); i >= 0 {
			norms[i] = b.parts[mapping.Norm.Weight]
		}
	}
	return norms
}

// trainingData pairs the block's input in the quantized model with its output in the source.
func (b *block) trainingData() *tune.Data {
	windows := b.Plan.Calibration.Windows
	data := &tune.Data{Windows: len(windows), Length: len(windows[0]), Hidden: b.model.Hidden}
	data.Scan = func(visit func(tune.Window) error) error {
		inputs, targets := b.outputStates.reader(b.layer), b.sourceStates.reader(b.layer+1)
		for number, batch := range b.batches {
			input, err := inputs.bytes(number)
			if err != nil {
				return err
			}
			target, err := targets.bytes(number)
			if err != nil {
				return err
			}
			size := len(input) / len(batch)
			for i := range batch {
				if err := visit(tune.Window{Input: input[i*size:][:size], Target: target[i*size:][:size]}); err != nil {
					return err
				}
			}
		}
		return nil
	}
	return data
}

// withDraft lends the block as it would be written now. It goes through a file, so that
// whatever is not trained, a mixture's experts above all, is read as any stored model's is.
func (b *block) withDraft(use func(*model.Block) error) error {
	path := b.attempt.Path("untuned." + work.StatesExtension)
	file, err := safetensors.Create(b.ctx, b.Store, path, b.Tensors(b.task.Index))
	if err != nil {
		return err
	}
	defer file.Close() // which deletes it
	if err := b.eachTensor(func(name string, data []byte) error { return file.WriteTensor(name, 0, data) }); err != nil {
		return err
	}
	if err := file.Finish(); err != nil {
		return err
	}
	shard, err := b.OpenShards(b.ctx, b.task.Files, path)
	if err != nil {
		return err
	}
	defer shard.Close()
	return b.withBlockOf(shard, b.layer, use)
}

// withBlockOf lends a block whose weights are a shard's, and the source's where that has none.
func (b *block) withBlockOf(shard *codec.Model, layer int, use func(*model.Block) error) error {
	return withBlock(b.ctx, b.model.Overlay(shard), layer, use)
}

// verifyTuned runs the written block, which must be no worse than the calibrated one on the held-out windows.
func (b *block) verifyTuned(written *codec.Model, comparison *validate.Comparison) error {
	// Training multiplied dense weights, which rounds otherwise than packed ones do.
	const slack = 0.02
	return b.withBlockOf(written, b.layer, func(block *model.Block) error {
		loss, err := b.data.HeldOutLoss(b.dev, block)
		if before := b.tuning.Points[0].HeldOut; err == nil && !(loss <= before*(1+slack)) {
			comparison.Fail(fmt.Sprintf("block %d as written has a held-out loss of %.3g, and had %.3g before it was tuned",
				b.layer, loss, before))
		}
		return err
	})
}
