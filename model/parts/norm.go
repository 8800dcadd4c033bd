package parts

import "github.com/requant-project/requant/tensor"

// Norm is an RMS norm. Its gain, by which it multiplies each channel, is its stored weight plus Offset.
type Norm struct {
	// Weight is the weight's name. A spec gives it relative to the norm's parent, and Path.Norm completes it.
	// A norm without one has a gain of 1.
	Weight  string
	Offset  float64
	Epsilon float64 `key:"rms_norm_eps"`

	width int
}

// Parameter is the stored weight of a norm that has its full name.
func (n Norm) Parameter() Parameter { return Parameter{n.Weight, []int{n.width}} }

// weightsOf lists the stored weights of norms that have their full names. Any may be nil or weightless.
func weightsOf(norms ...*Norm) (weights []Parameter) {
	for _, norm := range norms {
		if norm != nil && norm.Weight != "" {
			weights = append(weights, norm.Parameter())
		}
	}
	return weights
}

// Gain returns the gain that a stored weight stands for.
func (n Norm) Gain(weight *tensor.Tensor) *tensor.Tensor { return shifted(weight, n.Offset) }

// WeightFor returns the weight to store for a gain.
func (n Norm) WeightFor(gain *tensor.Tensor) *tensor.Tensor { return shifted(gain, -n.Offset) }

// Apply normalizes the last axis of x, given the stored weight.
func (n Norm) Apply(x, weight *tensor.Tensor) *tensor.Tensor {
	return x.RMSNorm(n.Gain(weight), n.Epsilon)
}

func shifted(x *tensor.Tensor, offset float64) *tensor.Tensor {
	if offset == 0 {
		return x
	}
	return x.AddScalar(offset)
}
