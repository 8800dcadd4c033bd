package main

import (
	"fmt"
	"maps"
	"math"
	"math/rand/v2"
	"slices"

	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu"
)

const (
	window       = 64 // bytes that the model reads at once
	batch        = 8  // windows to a step
	heldOutShare = 10 // the last tenth of the text is never trained on
	peakRate     = 3e-3
	warmUpSteps  = 20
	reportEvery  = 50
)

var config = model.Config{
	Family: "llama", Vocabulary: 256, Hidden: 64, Intermediate: 192, Layers: 2, Heads: 4, KVHeads: 2, HeadDim: 16,
	NormEpsilon: 1e-6, Windows: []int{0, 0},
	RoPE: model.RoPE{Kind: "default", Theta: 10_000, Amplitude: 1},
}

// progress holds the losses after a step, in nats per byte.
type progress struct {
	step              int
	training, heldOut float64
}

// train reports before the first step, every reportEvery steps and after the last.
func train(text []byte, steps int, seed uint64, report func(progress)) error {
	if least := heldOutShare * (window + 1); len(text) < least {
		return fmt.Errorf("the text has %d bytes, but at least %d are needed", len(text), least)
	}
	split := len(text) - len(text)/heldOutShare
	training, heldOut := text[:split], text[split:]

	device := tensor.NewDevice(cpu.Default())
	defer device.Close()
	return device.Scope(func() error {
		random := rand.New(rand.NewPCG(seed, 0))
		weights := config.NewVariables(device, random)
		optimizer := tensor.NewAdamW(slices.Collect(maps.Values(weights))...)

		// Every report measures the same windows, so its losses compare with the last one's.
		trainingSample, heldOutSample := draw(device, random, training, 4*batch), draw(device, random, heldOut, 4*batch)
		measure := func(step int) {
			device.NoGrad(func() {
				report(progress{step, loss(weights, trainingSample).Item(), loss(weights, heldOutSample).Item()})
			})
		}
		measure(0)
		for step := 1; step <= steps; step++ {
			// A scope per step keeps memory flat, however long training runs.
			err := device.Scope(func() error {
				loss(weights, draw(device, random, training, batch)).Backward()
				optimizer.LearningRate = learningRate(step, steps)
				optimizer.Step()
				optimizer.ZeroGrad()
				if step%reportEvery == 0 || step == steps {
					measure(step)
				}
				return nil
			})
			if err != nil {
				return err
			}
		}
		return nil
	})
}

// learningRate rises over the first steps, and falls along a cosine.
func learningRate(step, steps int) float64 {
	return peakRate * min(1, float64(step)/warmUpSteps) * (1 + math.Cos(math.Pi*float64(step-1)/float64(steps))) / 2
}

// draw cuts windows from random places in the text, each with the byte that follows it.
func draw(device *tensor.Device, random *rand.Rand, text []byte, count int) *tensor.Tensor {
	var tokens []int32
	for range count {
		for _, b := range text[random.IntN(len(text)-window):][:window+1] {
			tokens = append(tokens, int32(b))
		}
	}
	return tensor.FromSlice(device, tokens, count, window+1)
}

func loss(weights model.Tensors, windows *tensor.Tensor) *tensor.Tensor {
	return config.Logits(weights, windows.Narrow(1, 0, window)).CrossEntropy(windows.Narrow(1, 1, window))
}
