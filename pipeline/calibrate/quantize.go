package calibrate

import (
	"cmp"
	"errors"
	"slices"

	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/quant/round"
	"github.com/requant-project/requant/tensor"
)

// quantize goes through the block's inputs from last to first,
// since a layer's rows take the scales of the input that it produces.
func (b *block) quantize() (err error) {
	defer func() {
		saveErr := b.sourcePass.Wait()
		err = cmp.Or(err, saveErr)
	}()
	b.expertTokens = map[int]int{}
	isSkipped := func(mapping model.Mapping) bool { return len(b.quantizedOf(mapping)) == 0 }
	mappings := slices.DeleteFunc(slices.Clone(b.mappings), isSkipped)
	slices.Reverse(mappings)
	for number, part := range b.placement.splitByBudget(mappings, b.hasGradients(), b.budget) {
		err := b.group.Scope(func() error {
			byRank, err := b.gather(part, number == 0)
			for _, wave := range wavesOf(part) {
				if err == nil {
					err = b.quantizeWave(b.inputsOf(part, wave, byRank))
				}
			}
			return err
		})
		if err != nil {
			return err
		}
	}
	if b.isTuned() {
		b.freeWeights() // training needs the memory
	}
	return b.foldDense()
}

// wavesOf groups the positions of mappings that can be rounded at once. A mapping comes after those that its layers produce.
func wavesOf(mappings []model.Mapping) (waves [][]int) {
	earliest := map[string]int{}
	for i, mapping := range mappings {
		wave := 0
		for _, linear := range mapping.Consumers {
			wave = max(wave, earliest[linear.Module])
		}
		if producer := mapping.Producer; producer != nil {
			earliest[producer.Module] = max(earliest[producer.Module], wave+1)
		}
		if wave == len(waves) {
			waves = append(waves, nil)
		}
		waves[wave] = append(waves[wave], i)
	}
	return waves
}

// input is the rounding of the layers that read one input.
type input struct {
	model.Mapping
	fold    fold
	canFold bool
	// statistics and scales are by device. The statistics are nil if there are no tokens.
	statistics []*round.Statistics
	scales     [][]float32
}

func (b *block) inputsOf(mappings []model.Mapping, wave []int, byRank []sums) (inputs []*input) {
	for _, i := range wave {
		in := &input{Mapping: mappings[i], scales: make([][]float32, len(byRank))}
		in.fold, in.canFold = b.foldOf(in.Mapping)
		for _, own := range byRank {
			in.statistics = append(in.statistics, own.inputs[i])
			if own.inputs[i] != nil && in.Expert != model.AllTokens {
				b.expertTokens[in.Expert] = own.inputs[i].Tokens
			}
		}
		inputs = append(inputs, in)
	}
	return inputs
}

// quantizeWave has each device round its own inputs, and then all round those that they share.
func (b *block) quantizeWave(inputs []*input) error {
	ownerOf := func(in *input) int { return b.placement.rankOf(in.Consumers[0]) }
	err := b.eachDevice(func(dev *tensor.Device) error {
		own, taskBytes := []*input{}, 0
		for _, in := range inputs {
			if !b.placement.isShared(in.Mapping) && b.group[ownerOf(in)] == dev {
				own, taskBytes = append(own, in), max(taskBytes, int(factorBytes(widthOf(in.Mapping), b.hasGradients())))
			}
		}
		return dev.Try(len(own), taskBytes, func(i int) error { return b.quantizeInput(dev, own[i]) })
	})
	if err != nil {
		return err
	}
	// These take collectives, and so go one at a time.
	err = b.group.Run(func(dev *tensor.Device) error {
		for _, in := range inputs {
			if b.placement.isShared(in.Mapping) {
				if err := dev.Scope(func() error { return b.quantizeInput(dev, in) }); err != nil {
					return err
				}
			}
		}
		return nil
	})
	for _, in := range inputs {
		if scales := in.scales[ownerOf(in)]; scales != nil {
			in.fold.apply(scales)
		}
	}
	return err
}

// eachDevice runs work on all the devices at once, but not as members of a group.
func (b *block) eachDevice(work func(*tensor.Device) error) error {
	return b.group.Run(func(dev *tensor.Device) error { return tensor.Group{dev}.Run(work) })
}

// quantizeInput rounds one device's share of the layers that read an input.
func (b *block) quantizeInput(dev *tensor.Device, in *input) (err error) {
	rank, consumers := slices.Index(b.group, dev), b.quantizedOf(in.Mapping)
	known := round.Uncalibrated(dev, widthOf(in.Mapping))
	if statistics := in.statistics[rank]; statistics != nil {
		if known, err = statistics.Finish(b.stages.Feedback, b.shift); errors.Is(err, round.ErrNotFinite) {
			return consumers[0].source.Refuse("cannot be calibrated: %v", err)
		} else if err != nil {
			return err
		}
	}
	task := round.Task{Format: consumers[0].grid.Format, Stages: b.stages}
	consumers = slices.DeleteFunc(consumers, func(p *param) bool { return p.dev != dev })
	task.Emit = func(index int, result round.Result) error { return b.accept(consumers[index], result) }
	for _, consumer := range consumers {
		consumer.heldOut, consumer.weight.GroupSize = known.HeldOut, consumer.grid.GroupSize
		task.Weights = append(task.Weights, consumer.weight)
		if known.HeldOut != nil {
			known.HeldOut.KeepUntilFree() // the read-back needs it
		}
	}
	if in.canFold {
		task.Fold = in.fold.representable
	}
	in.scales[rank], err = known.Quantize(b.ctx, task)
	return err
}
