package main

import (
	"context"
	"fmt"
	"math"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/tensor"
)

type timing struct {
	Device          string  `json:"device"`
	Tokens          int     `json:"tokens"`
	Blocks          int     `json:"blocks"`
	Seconds         float64 `json:"seconds"`
	TokensPerSecond float64 `json:"tokens_per_second"`
}

// timeForward times the embedding, every block and the logits of every position.
func (p *probe) timeForward() (any, error) {
	stored, err := p.open(p.args[0])
	if err != nil {
		return nil, err
	}
	windows := p.randomWindows(stored)
	return p.fastest(stored.Layers, func() error {
		hidden, err := stored.Run(context.Background(), windows...)
		if err != nil {
			return err
		}
		return stored.WithHead(func(head *model.Head) error {
			for _, window := range hidden.Chunk(0, len(windows)) {
				head.Forward(window).Free()
			}
			return nil
		})
	})
}

// timeBackward times the leading blocks forward, and then backward to their input. As in
// training, nothing is recomputed: the tape holds on to the blocks' weights.
func (p *probe) timeBackward() (any, error) {
	stored, err := p.open(p.args[0])
	if err != nil {
		return nil, err
	}
	if p.blocks > stored.Layers {
		return nil, fmt.Errorf("the model has only %d blocks", stored.Layers)
	}
	embedded, err := stored.Embed(p.randomWindows(stored)...)
	if err != nil {
		return nil, err
	}
	outputGradient := p.dev.Normal(rand.New(rand.NewPCG(p.seed, 1)), tensor.F32, embedded.Shape()...)
	return p.fastest(p.blocks, func() error {
		input := embedded.Variable()
		hidden := input
		err := model.Stream(context.Background(), stored.Places()[:p.blocks], func(_ model.Place, block *model.Block) error {
			hidden = block.Forward(hidden).Keep()
			return nil
		})
		if err != nil {
			return err
		}
		hidden.BackwardWith(outputGradient)
		if sum := input.Grad().Sum().Item(); math.IsNaN(sum) || math.IsInf(sum, 0) {
			return fmt.Errorf("the input's gradient sums to %v", sum)
		}
		return nil
	})
}

func (p *probe) randomWindows(stored *model.Stored) [][]int32 {
	random, tokens := rand.New(rand.NewPCG(p.seed, 0)), make([]int32, p.windows*p.seqLen)
	for i := range tokens {
		tokens[i] = random.Int32N(int32(stored.Vocabulary))
	}
	return slices.Collect(slices.Chunk(tokens, p.seqLen))
}

func (p *probe) fastest(blocks int, work func() error) (timing, error) {
	p.dev.SetPrecision(tensor.Fast)
	result := timing{Device: p.dev.Name(), Tokens: p.windows * p.seqLen, Blocks: blocks, Seconds: math.Inf(1)}
	for range p.repeats {
		start := time.Now()
		if err := p.dev.Scope(work); err != nil {
			return result, err
		}
		if err := p.dev.Sync(); err != nil {
			return result, err
		}
		result.Seconds = min(result.Seconds, time.Since(start).Seconds())
	}
	result.TokensPerSecond = float64(result.Tokens) / result.Seconds
	return result, nil
}
