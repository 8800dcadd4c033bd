package codec

import (
	"slices"

	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// Stack returns weights of one shape and format as one with a new first axis. It reports false for any others.
func Stack(name string, members []*Weight) (*Weight, bool) {
	return join(name, members, members[0].Elements(), slices.Concat([]int{len(members)}, members[0].Shape))
}

// Interleave returns a weight that takes its rows from each of the members in turn. They are as for Stack.
func Interleave(name string, members ...*Weight) (*Weight, bool) {
	shape := slices.Clone(members[0].Shape)
	if len(shape) == 0 || shape[0] == 0 {
		return nil, false
	}
	rowSize := members[0].Elements() / shape[0]
	shape[0] *= len(members)
	return join(name, members, rowSize, shape)
}

func join(name string, members []*Weight, stripe int, shape []int) (*Weight, bool) {
	first := members[0]
	whole := &Weight{Name: name, Shape: shape, DType: first.DType, Format: first.Format}
	whole.Storage = joined{members, stripe}
	for _, member := range members {
		isStoredAlike := member.Format == first.Format && member.Traits() == first.Traits()
		if !isStoredAlike || !slices.Equal(member.Shape, first.Shape) {
			return nil, false
		}
		whole.Parts = append(whole.Parts, member.Parts...)
	}
	return whole, first.IsFloat() && first.DType != tensor.F64 && stripe > 0
}

// joined is the Storage of a weight that takes a stripe of so many elements from each member in turn.
type joined struct {
	members []*Weight
	stripe  int
}

func (j joined) Traits() Traits { return j.members[0].Traits() }

func (joined) Span(*Weight, int, int) (from, to int) { return 0, 0 }

func (joined) Packed(w *Weight) (tensor.Packed, error) { return packedView(w) }

func (j joined) Decoder(*Weight) (Decoder, error) {
	decoder := joinedDecoder{stripe: j.stripe}
	for _, member := range j.members {
		opened, err := member.Decoder()
		if err != nil {
			return nil, err
		}
		decoder.members = append(decoder.members, opened)
	}
	return decoder, nil
}

// unstack returns copies of the members of a Stack. It reports false unless they have so many rows.
func (j joined) unstack(rows int) ([]*Weight, bool) {
	var members []*Weight
	for _, member := range j.members {
		members = append(members, new(*member))
	}
	return members, j.stripe == members[0].Elements() && members[0].Shape[0] == rows
}

type joinedDecoder struct {
	members []Decoder
	stripe  int
}

// locate returns the member that holds an element, its index there, and how many elements are left in its stripe.
func (d joinedDecoder) locate(element int) (member Decoder, index, left int) {
	stripe, into := element/d.stripe, element%d.stripe
	return d.members[stripe%len(d.members)], stripe/len(d.members)*d.stripe + into, d.stripe - into
}

func (d joinedDecoder) Decode(k quant.Kernels, dst []float32, first int) {
	for len(dst) > 0 {
		member, index, left := d.locate(first)
		count := min(left, len(dst))
		member.Decode(k, dst[:count], index)
		dst, first = dst[count:], first+count
	}
}

func (d joinedDecoder) Check(k quant.Kernels, source, decoded []float32, first int) (total quant.Error, bad int) {
	for from := 0; from < len(source); {
		member, index, left := d.locate(first + from)
		to := min(from+left, len(source))
		difference, bad := member.Check(k, source[from:to], decoded[from:to], index)
		total.Add(difference)
		if bad >= 0 {
			return total, from + bad
		}
		from = to
	}
	return total, -1
}

// packedView gives the tensor library a view of quantized weights through its Decoder.
func packedView(w *Weight) (tensor.Packed, error) {
	decoder, err := w.Decoder()
	return decodedPacked{w, decoder}, err
}

type decodedPacked struct {
	weight  *Weight
	decoder Decoder
}

func (p decodedPacked) Shape() []int { return p.weight.Shape }

func (p decodedPacked) DType() tensor.DType { return p.weight.DType }

func (p decodedPacked) Decode(dst []float32, first int) {
	p.decoder.Decode(quant.Fast, dst, first)
	quant.Fast.Round(dst, p.weight.DType)
}
