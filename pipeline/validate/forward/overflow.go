package forward

import (
	"fmt"

	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/tensor"
)

// peak follows the largest activation of a model that loaders run in F16. This pass computes
// in F32, so it would never see the overflow that they meet. A nil peak follows nothing.
type peak struct {
	largest report.Peak
	// extremes wait on the device until settle reads them all at once. There are two for each of places.
	extremes []*tensor.Tensor
	places   []string
}

func (p *peak) observe(x *tensor.Tensor, where string) {
	if p == nil {
		return
	}
	p.extremes = append(p.extremes, x.Max().KeepUntilFree())
	p.extremes = append(p.extremes, x.Min().KeepUntilFree())
	p.places = append(p.places, where)
}

// settle takes in what has been observed.
func (p *peak) settle() {
	if p == nil || len(p.places) == 0 {
		return
	}
	defer p.discard()
	read := readAtOnce(p.extremes)
	for i, where := range p.places {
		p.raise(report.Peak{Value: float64(max(read[2*i][0], -read[2*i+1][0])), Where: where})
	}
}

func (p *peak) discard() {
	if p == nil {
		return
	}
	for _, extreme := range p.extremes {
		extreme.Free()
	}
	p.extremes, p.places = nil, nil
}

func (p *peak) raise(to report.Peak) {
	if to.Value > p.largest.Value {
		p.largest = to
	}
}

// merge takes in another device's peak. Both are nil or neither.
func (p *peak) merge(other *peak) {
	if p != nil {
		p.raise(other.largest)
	}
}

func (p *peak) report() *report.Peak {
	if p == nil {
		return nil
	}
	return &p.largest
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
