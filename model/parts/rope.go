package parts

import "math"

// RoPE holds the settings of the rotary position embedding, with defaults filled in.
// Fields that its Kind does not read are zero, so equal values rotate alike.
type RoPE struct {
	// Kind is default, linear, dynamic, llama3, yarn, longrope or proportional.
	Kind   string  `key:"rope_type"`
	Theta  float64 `key:"rope_theta"`
	Factor float64 `key:"factor"`
	// Context is the length that the unscaled frequencies were trained for.
	Context float64 `key:"max_position_embeddings or its original"`
	// LowFrequency and HighFrequency bound llama3's blend, in turns per Context.
	LowFrequency  float64 `key:"low_freq_factor"`
	HighFrequency float64 `key:"high_freq_factor"`
	// BetaSlow and BetaFast bound yarn's blend likewise; Truncate rounds its ends outwards.
	BetaSlow float64 `key:"beta_slow"`
	BetaFast float64 `key:"beta_fast"`
	Truncate bool    `key:"truncate"`
	// Amplitude multiplies the cosines and sines.
	Amplitude float64 `key:"attention_factor"`
	// Width is how many of a head's first channels turn. Zero stands for all of them.
	Width int `key:"the rotated width (partial_rotary_factor)"`
	// TurningShare is the share of the pairs that turn under proportional RoPE. Unlike Width, it changes
	// neither which channels pair up nor their frequencies.
	TurningShare float64 `key:"partial_rotary_factor"`
	// Divisors are longrope's.
	Divisors *FrequencyDivisors
}

// FrequencyDivisors slow each pair's frequency: Short in a window that fits the Context, and Long in any other.
type FrequencyDivisors struct {
	Short []float64 `key:"short_factor"`
	Long  []float64 `key:"long_factor"`
}

// NoRoPE is for attention that knows no positions.
var NoRoPE = RoPE{Kind: "none"}

// Tables returns the cosines and sines [tokens, headDim/2] of a window's positions.
func (r RoPE) Tables(tokens, headDim int) (cos, sin []float32) {
	pairs := headDim / 2
	cos, sin = make([]float32, tokens*pairs), make([]float32, tokens*pairs)
	for pair := range pairs {
		frequency := float32(r.frequency(pair, headDim, tokens))
		for position := range tokens {
			// Models are trained and served with angles rounded to F32.
			s, c := math.Sincos(float64(float32(float32(position) * frequency)))
			cos[position*pairs+pair] = float32(c * r.Amplitude)
			sin[position*pairs+pair] = float32(s * r.Amplitude)
		}
	}
	return cos, sin
}

// frequency is the angle in radians by which a pair turns from one position to the next.
func (r RoPE) frequency(pair, headDim, tokens int) float64 {
	width, theta := float64(headDim), r.Theta
	if r.Kind == "dynamic" {
		stretch := max(float64(tokens)/r.Context, 1)
		theta *= math.Pow(r.Factor*(stretch-1)+1, width/(width-2))
	}
	frequency := math.Pow(theta, -2*float64(pair)/width)

	var slowed float64 // the share of the frequency that is divided by Factor
	switch r.Kind {
	case "linear":
		slowed = 1
	case "proportional":
		if pair >= int(r.TurningShare*width)/2 {
			return 0
		}
		slowed = 1
	case "llama3":
		slowed = 1 - ramp(r.Context*frequency/(2*math.Pi), r.LowFrequency, r.HighFrequency)
	case "yarn":
		first, last := r.yarnBlend(width)
		slowed = ramp(float64(pair), first, last)
	case "longrope":
		if float64(tokens) > r.Context {
			return frequency / r.Divisors.Long[pair]
		}
		return frequency / r.Divisors.Short[pair]
	default:
		return frequency
	}
	return frequency * (1 - slowed + slowed/r.Factor)
}

// yarnBlend returns the pairs between which yarn moves from plain to slowed frequencies.
func (r RoPE) yarnBlend(width float64) (first, last float64) {
	pairThatTurns := func(turns float64) float64 {
		return width * math.Log(r.Context/(2*math.Pi*turns)) / (2 * math.Log(r.Theta))
	}
	first, last = pairThatTurns(r.BetaFast), pairThatTurns(r.BetaSlow)
	if r.Truncate {
		first, last = math.Floor(first), math.Ceil(last)
	}
	first, last = max(first, 0), min(last, width-1)
	if first == last {
		last += 0.001
	}
	return first, last
}

// ramp rises from 0 at from to 1 at to, and is flat outside.
func ramp(x, from, to float64) float64 {
	return min(max((x-from)/(to-from), 0), 1)
}
