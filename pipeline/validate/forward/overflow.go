package forward

import (
	"fmt"

	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/tensor"
)

// peak follows the largest activation of a model that loaders run in F16. This pass computes
// in F32, so it would never see the overflow that they meet. A nil peak follows nothing.
type peak report.Peak

func (p *peak) observe(x *tensor.Tensor, where string) {
	if p == nil {
		return
	}
	highest, lowest := x.Max(), x.Min()
	defer highest.Free()
	defer lowest.Free()
	if largest := max(float64(highest.Item()), -float64(lowest.Item())); largest > p.Value {
		p.Value, p.Where = largest, where
	}
}

// watch observes every tensor of a block that a loader stores in the model's dtype, other than the hidden state.
func (p *peak) watch(block *model.Block) {
	if p == nil {
		return
	}
	block.WrapLinears(func(linear model.Linear, layer model.Layer) model.Layer {
		input, output := "the input of "+linear.Module, "the output of "+linear.Module
		return model.LayerFunc(func(x *tensor.Tensor) *tensor.Tensor {
			p.observe(x, input)
			y := layer.Forward(x)
			p.observe(y, output)
			return y
		})
	})
}

// observeHidden observes the hidden state in what enters or leaves one of a block's sublayers.
func (p *peak) observeHidden(place model.Place, state *tensor.Tensor) {
	if p != nil {
		p.observe(place.Model.HiddenState(state), fmt.Sprintf("the hidden state in layer %d", place.Layer))
	}
}
