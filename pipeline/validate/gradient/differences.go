package gradient

import (
	"math"
	"math/rand/v2"
	"slices"
)

// stepSizes are tried in order, as shares of each token's own size, until one agrees. The first
// nearly always does. Curvature yields to a smaller step and rounding to a larger one, but a wrong
// gradient is wrong at all of them.
var stepSizes = [...]float64{0x1p-11, 0x1p-14, 0x1p-8, 0x1p-17}

const (
	// roundoff is the largest relative error of one F32 operation.
	roundoff = 0x1p-24
	// outputRoundoffs is how many of those an output is taken to have gathered.
	outputRoundoffs = 8
)

// claim is backpropagation's word on the scalar outputGradient · evaluate(input): that its
// gradient is inputGradient - skipped. All the slices hold one row for each token.
type claim struct {
	tokens                               int
	input, inputGradient, outputGradient []float32
	// skipped, if not nil, is the part of inputGradient that came by a path around evaluate.
	skipped []float32
	// intermediateSize is added to an output's size in judging its rounding.
	intermediateSize float64
	evaluate         func(input []float32) ([]float32, error)
}

// derivative is the slope along one direction, found in both ways.
type derivative struct {
	backpropagated, measured float64
	// rounding is how far F32 arithmetic alone could set the two apart.
	rounding float64
}

// relativeError takes a slope that is too small to resolve as being of the least size that is not.
func (d derivative) relativeError() float64 {
	if d.backpropagated == d.measured {
		return 0
	}
	return math.Abs(d.backpropagated-d.measured) / max(math.Abs(d.backpropagated), math.Abs(d.measured), d.rounding/Tolerance)
}

// verify returns the derivative at the step size that agrees best.
func (c claim) verify(random *rand.Rand, normEpsilon float64) (derivative, error) {
	direction := c.direction(random, normEpsilon)
	var best derivative
	for i, size := range stepSizes {
		d, err := c.differentiate(direction, size)
		if err != nil {
			return d, err
		}
		if i > 0 {
			// A smaller step has to agree better, not merely be excused for more noise.
			d.rounding = min(d.rounding, best.rounding)
		}
		if i == 0 || d.relativeError() < best.relativeError() {
			best = d
		}
		if best.relativeError() <= Tolerance/4 {
			break
		}
	}
	return best, nil
}

func (c claim) gradient(i int) float64 {
	if c.skipped == nil {
		return float64(c.inputGradient[i])
	}
	return float64(c.inputGradient[i]) - float64(c.skipped[i])
}

// direction mixes, for each token, three vectors of the length that the norm divides it by,
// so that tokens move alike once normalized, even when some are 10,000 times the size of others:
//
//   - the claimed gradient, which makes the slope large against rounding;
//   - a random vector, which meets whatever the claim left out;
//   - the token itself. The norm cancels that move, so the true slope along it is nil, and a
//     fault in the norm's rule, a mere 1/width of the slope along the gradient, stands out.
func (c claim) direction(random *rand.Rand, normEpsilon float64) []float32 {
	width := len(c.input) / c.tokens
	direction := make([]float32, len(c.input))
	for first := 0; first < len(c.input); first += width {
		token := c.input[first : first+width]
		var squares, along float64
		for i, x := range token {
			g := c.gradient(first + i)
			squares, along = squares+g*g, along+g*float64(x)
		}
		size := math.Sqrt(dot(token, token)/float64(width) + normEpsilon)
		var gain float64
		if squares > 0 {
			gain = math.Sqrt(float64(width) / squares)
		}
		outward := math.Copysign(1, along) // so that the tokens' faults add up
		for i, x := range token {
			direction[first+i] = float32(size*(gain*c.gradient(first+i)+random.NormFloat64()) + outward*float64(x))
		}
	}
	return direction
}

// differentiate takes all sums in F64, and over the step as F32 rounded it rather than as it was meant.
func (c claim) differentiate(direction []float32, size float64) (derivative, error) {
	var d derivative
	ahead, behind := slices.Clone(c.input), slices.Clone(c.input)
	for i, move := range direction {
		ahead[i] += float32(size) * move
		behind[i] -= float32(size) * move
		span := float64(ahead[i]) - float64(behind[i])
		d.backpropagated += c.gradient(i) * span
		d.rounding += roundoff * math.Abs(float64(c.inputGradient[i])*span)
	}
	high, err := c.evaluate(ahead)
	if err != nil {
		return d, err
	}
	low, err := c.evaluate(behind)
	if err != nil {
		return d, err
	}

	// Rounding errors may all lean one way within a token, but not from token to token.
	var squares float64
	width := len(high) / c.tokens
	for first := 0; first < len(high); first += width {
		var magnitude float64
		for i := first; i < first+width; i++ {
			weight := float64(c.outputGradient[i])
			d.measured += weight * (float64(high[i]) - float64(low[i]))
			magnitude += math.Abs(weight) * (math.Abs(float64(high[i])) + c.intermediateSize)
		}
		squares += magnitude * magnitude
	}
	d.rounding += outputRoundoffs * roundoff * math.Sqrt(squares)
	return derivative{d.backpropagated / (2 * size), d.measured / (2 * size), d.rounding / (2 * size)}, nil
}
