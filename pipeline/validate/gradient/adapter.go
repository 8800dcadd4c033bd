package gradient

import (
	"context"
	"fmt"
	"math"

	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/tensor"
)

const (
	adapterRank         = 8
	adapterSteps        = 4
	adapterLearningRate = 1e-3
)

// trainAdapter fits LoRA adapters on the last block's linear layers to the window, and throws them away.
// Routers and routed experts get none, though gradients pass through them.
func (c *checker) trainAdapter(ctx context.Context, lastInput []float32) error {
	last := c.candidate.Places()[c.candidate.Layers-1:]
	return model.Stream(ctx, last, func(place model.Place, block *model.Block) error {
		var variables []*tensor.Tensor
		block.WrapLinears(func(linear model.Linear, base model.Layer) model.Layer {
			if linear.Role != model.Plain {
				return base
			}
			adapter := model.NewLoRA(c.dev, c.random, linear, base, adapterRank)
			variables = append(variables, adapter.Down, adapter.Up)
			return adapter
		})
		optimizer := tensor.NewAdamW(variables...)
		optimizer.LearningRate = adapterLearningRate

		return c.withLosses(c.candidate, func(losses model.Layer) error {
			input := c.upload(lastInput)
			for step := range adapterSteps + 1 {
				err := c.dev.Scope(func() error {
					loss := losses.Forward(block.Forward(input)).Mean()
					freezeRouting(block)
					value := loss.Item()
					if math.IsNaN(value) || math.IsInf(value, 0) {
						const message = "block %d, adapter: the candidate's loss is not finite after %d steps"
						return nonFinite(fmt.Sprintf(message, place.Layer, step))
					}
					c.result.AdapterLoss = append(c.result.AdapterLoss, value)
					if step < adapterSteps {
						loss.Backward()
						optimizer.Step()
						optimizer.ZeroGrad()
					}
					c.advance()
					return ctx.Err()
				})
				if err != nil {
					return err
				}
			}
			return nil
		})
	})
}
