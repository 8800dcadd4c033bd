package gradient

import (
	"math/rand/v2"

	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/tensor"
)

// withLosses loads the layer that maps a model's last hidden states to each position's loss. That is the next token's
// cross-entropy or, if the source has no head, the mean squared distance of the normalized state from a random target.
func (c *checker) withLosses(stored *model.Stored, visit func(losses model.Layer) error) error {
	if c.source.Headless {
		return stored.WithFinalNorm(func(norm model.Layer) error {
			sameForBoth := rand.New(rand.NewPCG(1, 1))
			targets := c.dev.Normal(sameForBoth, tensor.F32, 1, len(c.targets), stored.Hidden)
			return visit(model.LayerFunc(func(hidden *tensor.Tensor) *tensor.Tensor {
				difference := norm.Forward(hidden).Sub(targets)
				return difference.Mul(difference).Mean(-1)
			}))
		})
	}
	return stored.WithHead(func(head *model.Head) error {
		targets := tensor.FromSlice(c.dev, c.targets, 1, len(c.targets))
		return visit(model.LayerFunc(func(hidden *tensor.Tensor) *tensor.Tensor {
			return head.Forward(hidden).Categorical().NLL(targets)
		}))
	})
}
