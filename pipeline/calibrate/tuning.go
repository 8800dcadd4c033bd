package calibrate

import (
	"fmt"
	"math"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/pass"
	"github.com/requant-project/requant/pipeline/tune"
	"github.com/requant-project/requant/pipeline/validate"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/tensor"
)

func (b *block) isTuned() bool { return b.Plan.Encoding.Tune > 0 }

// maxTrainedExperts bounds the elements of the routed experts that one block trains, and so keeps their variables
// to about 12 GB.
const maxTrainedExperts = 640 << 20

// trainedLinears lists the layers that tuning trains. Of the routed experts, those past maxTrainedExperts stay as they
// were calibrated.
func trainedLinears(mappings []model.Mapping) (trained []model.Linear) {
	room := int64(maxTrainedExperts)
	// Going from last to first takes every down projection before any gate or up.
	for _, mapping := range slices.Backward(mappings) {
		for _, linear := range mapping.Consumers {
			if linear.Role == model.Routed {
				room -= int64(linear.Outputs) * int64(linear.Inputs)
			}
			if linear.Role != model.Routed || room >= 0 {
				trained = append(trained, linear)
			}
		}
	}
	return trained
}

// tune trains the calibrated block, and packs it again if that helped.
func (b *block) tune() error {
	if !b.isTuned() {
		return nil
	}
	if err := b.outputPass.Compute(b.ctx, b.layer); err != nil {
		return err
	}
	task := tune.Task{
		Matrices: map[string]*tune.Matrix{}, Data: b.trainingData(), Steps: b.Plan.Encoding.Tune,
		Seed: uint64(b.layer), Progress: b.progressOf(tuningPhase),
	}
	for _, p := range b.params {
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
	b.data = task.Data
	var err error
	if b.data.Metric, err = b.outputMetric(); err != nil {
		return err
	}
	err = b.withUntunedBlock(func(block *model.Block) error {
		curve, err := tune.Block(b.ctx, b.dev, block, task)
		b.tuning = &curve
		return err
	})
	if err != nil || b.tuning.KeptStep == 0 {
		return err
	}
	return b.packTuned(norms, task.Norms)
}

// outputMetric weighs each direction of the block's output by how much the model's predictions depend on it.
// It returns nil if there are no gradients to tell that from.
func (b *block) outputMetric() (*tensor.Tensor, error) {
	if !b.hasGradients() {
		return nil, nil
	}
	hidden := b.model.Hidden
	gram := b.dev.Zeros(tensor.F32, hidden, hidden)
	for batch := range b.Plan.Calibration.BackwardBatches {
		err := b.dev.Scope(func() error {
			gradient, err := b.outputGradient(b.dev, batch)
			if err == nil {
				gram.AddGram(gradient.Narrow(-1, 0, hidden).Reshape(-1, hidden))
			}
			return err
		})
		if err != nil {
			return nil, err
		}
	}
	mean := gram.Diagonal().Mean().Item()
	if !(mean > 0 && mean <= math.MaxFloat32) {
		return nil, nil
	}
	// The gradients get only a share. The rest counts all directions alike, since other text has other gradients.
	const share = 0.7
	channels := make([]float32, hidden)
	for i := range channels {
		channels[i] = float32(i)
	}
	identity := tensor.FromSlice(b.dev, channels, hidden, 1).Equal(tensor.FromSlice(b.dev, channels)).Cast(tensor.F32)
	return gram.MulScalar(share / mean).Add(identity.MulScalar(1 - share)), nil
}

// packTuned replaces the calibrated weights with what training made of them.
func (b *block) packTuned(norms []*param, trained []*tune.Norm) error {
	for _, p := range b.params {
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
func (b *block) trainedNorms() []*param {
	preNorms := b.model.PreNorms(b.layer)
	norms := make([]*param, len(preNorms))
	for _, mapping := range b.mappings {
		if mapping.Norm == nil || len(b.quantizedOf(mapping)) < len(mapping.Consumers) {
			continue
		}
		isProducer := func(norm *model.Norm) bool { return norm != nil && *norm == *mapping.Norm }
		if i := slices.IndexFunc(preNorms, isProducer); i >= 0 {
			norms[i] = b.params[mapping.Norm.Weight]
		}
	}
	return norms
}

// trainingData pairs the block's input in the quantized model with its output in the source.
func (b *block) trainingData() *tune.Data {
	windows := b.Plan.Calibration.Windows
	data := &tune.Data{Windows: len(windows), Length: len(windows[0]), Hidden: b.model.Hidden}
	data.Carried = b.model.StateWidth() - b.model.Hidden
	data.Scan = func(visit func(tune.Window) error) error {
		for number, batch := range b.sourcePass.Batches {
			input, err := b.outputPass.Bytes(b.ctx, b.layer, number)
			if err != nil {
				return err
			}
			target, err := b.sourcePass.Bytes(b.ctx, b.layer+1, number)
			if err != nil {
				return err
			}
			size := len(input) / len(batch)
			for i := range batch {
				window := tune.Window{Input: input[i*size:][:size], Target: target[i*size:][:size]}
				if err := visit(window); err != nil {
					return err
				}
			}
		}
		return nil
	}
	return data
}

// withUntunedBlock loads the block as it would be written now. It goes through a file, so that
// whatever is not trained, a mixture's experts above all, is read as any stored model's is.
func (b *block) withUntunedBlock(use func(*model.Block) error) error {
	path := b.attempt.Path("untuned." + work.StatesExtension)
	file, err := safetensors.Create(b.ctx, b.Store, path, b.Tensors(b.task.Index))
	if err != nil {
		return err
	}
	defer file.Close() // which deletes it
	if err := b.writeTensors(file); err != nil {
		return err
	}
	if err := file.Finish(); err != nil {
		return err
	}
	return b.withBlockIn(b.dev, path, b.layer, use)
}

// verifyTuned runs the written block, which must be no worse than the calibrated one on the held-out windows.
func (b *block) verifyTuned(written *codec.Model, comparison *validate.Comparison) error {
	// Training multiplied dense weights, which rounds otherwise than packed ones do.
	const slack = 0.02
	return pass.WithBlock(b.ctx, b.model.Overlay(written), b.layer, func(block *model.Block) error {
		loss, err := b.data.HeldOutLoss(b.dev, block)
		if before := b.tuning.Points[0].HeldOut; err == nil && !(loss <= before*(1+slack)) {
			comparison.Fail(fmt.Sprintf("block %d as written has a held-out loss of %.3g, "+
				"and had %.3g before it was tuned", b.layer, loss, before))
		}
		return err
	})
}
