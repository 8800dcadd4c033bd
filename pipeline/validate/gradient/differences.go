package gradient

import (
	"math"
	"math/rand/v2"
	"slices"
)

// Steps are shares of each token's own size. usualStep nearly always agrees; stepLadder is for when it does not.
const usualStep = 0x1p-9

var stepLadder = [...]float64{0x1p-3, 0x1p-5, 0x1p-7, 0x1p-9, 0x1p-11, 0x1p-13, 0x1p-15, 0x1p-17, 0x1p-19, 0x1p-21}

const (
	// roundoff is the largest relative error of one F32 operation.
	roundoff = 0x1p-24
	// outputRoundoffs is how many of those an output is taken to have gathered.
	outputRoundoffs = 8
	// gradientLead is the slope along the gradient's part of a direction, in standard deviations of
	// that along the random part. Less could let the two cancel; more would drown the random part.
	gradientLead = 8
	// spreadMargin allows for three noisy measurements that happen to lie close together.
	spreadMargin = 4
)

// claim is what backpropagation says of the scalar outputGradient · evaluate(input): that its
// gradient is inputGradient - skipped. All the slices hold one row for each token.
type claim struct {
	tokens                               int
	input, inputGradient, outputGradient []float32
	// movable are the widths of the runs of channels that begin each row: the hidden state, and any shared keys.
	// Each run has a size of its own. Channels after them are token ids, which must not move.
	movable []int
	// skipped, if not nil, is the part of inputGradient that came by a path around evaluate.
	skipped []float32
	// intermediateSize is added to an output's size in judging its rounding.
	intermediateSize float64
	evaluate         func(input []float32) ([]float32, error)
}

// derivative is the slope along one direction, found in both ways.
type derivative struct {
	backpropagated, measured float64
	// uncertainty is how far apart the two could be with nothing wrong.
	uncertainty float64
}

func (d derivative) gap() float64 { return d.backpropagated - d.measured }

// relativeError divides the gap by the slope or, if that is too small to measure, by the least measurable slope.
func (d derivative) relativeError() float64 {
	if d.gap() == 0 {
		return 0
	}
	return math.Abs(d.gap()) / max(math.Abs(d.backpropagated), math.Abs(d.measured), d.uncertainty/Tolerance)
}

// verify measures the derivative along a random direction. Noisy measurements can agree by chance
// on a small gap, so a narrow failure among them has to show along a second direction too.
func (c claim) verify(random *rand.Rand, normEpsilon float64) (derivative, error) {
	d, err := c.measure(c.direction(random, normEpsilon))
	isNoisy := d.uncertainty > math.Abs(d.gap())/spreadMargin
	if err == nil && isNoisy && d.relativeError() > Tolerance {
		return c.measure(c.direction(random, normEpsilon))
	}
	return d, err
}

// measure takes the usual step and, unless that clearly agrees, every step of the ladder.
func (c claim) measure(direction []float32) (derivative, error) {
	usual, err := c.differentiate(direction, usualStep)
	if err != nil || usual.relativeError() <= Tolerance/4 {
		return usual, err
	}
	var ladder [len(stepLadder)]derivative
	for i, size := range stepLadder {
		if ladder[i], err = c.differentiate(direction, size); err != nil {
			return usual, err
		}
	}
	return steadiest(ladder[:]), nil
}

// steadiest picks the measurement to judge by.
//
// Curvature spoils large steps and rounding small ones, and where attention scores run to
// thousands, no step is clear of both. Such errors change from step to step, while a wrong
// gradient is wrong alike at all of them. So a result is judged at the three neighbouring
// steps that agree best with each other, and is excused in proportion to how they differ.
//
// A softmax that is nearly a hard maximum is a staircase, and large steps agree on its mean slope, not on
// the local one. So whatever smaller steps see beyond their own noise counts as a difference too.
func steadiest(ladder []derivative) derivative {
	// Noise grows as steps shrink, and is all that the last two differ by.
	last := len(ladder) - 1
	noise := math.Abs(ladder[last].gap()-ladder[last-1].gap()) * stepLadder[last]
	best := derivative{uncertainty: math.Inf(1)}
	for i := 1; i < last; i++ {
		larger, middle, smaller := ladder[i-1].gap(), ladder[i].gap(), ladder[i+1].gap()
		spread := max(larger, middle, smaller) - min(larger, middle, smaller)
		spread = max(spread, noise/stepLadder[i])
		for j := i + 2; j <= last; j++ {
			ownNoise := max(ladder[j].uncertainty, spreadMargin*noise/stepLadder[j])
			spread = max(spread, math.Abs(ladder[j].gap()-middle)-ownNoise)
		}
		if uncertainty := max(ladder[i].uncertainty, spreadMargin*spread); uncertainty < best.uncertainty {
			best = derivative{ladder[i].backpropagated, ladder[i].measured, uncertainty}
		}
	}
	return best
}

func (c claim) gradient(i int) float64 {
	if c.skipped == nil {
		return float64(c.inputGradient[i])
	}
	return float64(c.inputGradient[i]) - float64(c.skipped[i])
}

// direction moves each run of channels by its own measure.
func (c claim) direction(random *rand.Rand, normEpsilon float64) []float32 {
	direction, first := make([]float32, len(c.input)), 0
	for _, width := range c.movable {
		if width > 0 {
			c.moveChannels(direction, first, width, random, normEpsilon)
		}
		first += width
	}
	return direction
}

// moveChannels fills width channels of a direction, from first on.
// It mixes three vectors for each token, in units of what the norm divides it by, so
// that tokens move alike once normalized, even when some are 10,000 times the size of others:
//
//   - the claimed gradient, which keeps the slope away from zero and shows a wrong scale;
//   - a random vector, which meets a term that the claim left out;
//   - the token itself. The norm cancels that move, so the true slope along it is nil, and a
//     fault in the norm's rule, a mere 1/width of the slope along the gradient, stands out.
func (c claim) moveChannels(direction []float32, first, width int, random *rand.Rand, normEpsilon float64) {
	start := func(token int) int { return token*len(c.input)/c.tokens + first }
	rows := make([]struct{ size, gradientLength, outward float64 }, c.tokens)
	var slope, variance float64 // along whole gradient vectors, and of the slope along random ones
	for t := range rows {
		token := c.input[start(t):][:width]
		var squares, along float64
		for i, x := range token {
			g := c.gradient(start(t) + i)
			squares += g * g
			along += g * float64(x)
		}
		row := &rows[t]
		row.size = math.Sqrt(dot(token, token)/float64(width) + normEpsilon)
		row.gradientLength = math.Sqrt(squares)
		row.outward = math.Copysign(1, along) // so that the tokens' faults add up
		slope += row.size * row.gradientLength
		variance += row.size * row.size * squares
	}

	for t, row := range rows {
		var gain float64
		if slope > 0 && row.gradientLength > 0 {
			gain = gradientLead * math.Sqrt(variance) / slope / row.gradientLength
		}
		for i := start(t); i < start(t)+width; i++ {
			move := gain*c.gradient(i) + random.NormFloat64()
			direction[i] = float32(row.size*move + row.outward*float64(c.input[i]))
		}
	}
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
		d.uncertainty += roundoff * math.Abs(float64(c.inputGradient[i])*span)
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
	d.uncertainty += outputRoundoffs * roundoff * math.Sqrt(squares)
	return derivative{d.backpropagated / (2 * size), d.measured / (2 * size), d.uncertainty / (2 * size)}, nil
}
