package tensor

import (
	"fmt"
	"math"
	"slices"
)

// RoutingRule turns a router's logits [tokens, experts] into each token's experts and their weights.
type RoutingRule struct {
	// PerToken is how many experts a token goes to.
	PerToken int
	// Sigmoid scores each expert alone. Otherwise the scores are a softmax over all of them.
	Sigmoid bool
	// Groups, if above 1, cuts the experts into that many runs. A token may then use only
	// its KeptGroups best, where a group is worth the sum of its two highest scores.
	Groups, KeptGroups int
	// Normalize makes a token's weights sum to 1, before Scale.
	Normalize bool
	// Scale multiplies the weights. Zero means 1.
	Scale float64
}

// Check says why the rule cannot choose among a number of experts, if it cannot.
func (r RoutingRule) Check(experts int) error {
	open := experts
	if r.Groups > 1 {
		if experts%r.Groups != 0 || experts/r.Groups < 2 {
			return fmt.Errorf("%d experts do not make %d equal groups of two or more", experts, r.Groups)
		}
		if r.KeptGroups < 1 || r.KeptGroups > r.Groups {
			return fmt.Errorf("a token cannot use %d of %d groups", r.KeptGroups, r.Groups)
		}
		open = experts / r.Groups * r.KeptGroups
	}
	if r.PerToken < 1 || r.PerToken > open {
		return fmt.Errorf("a token cannot go to %d of the %d experts open to it", r.PerToken, open)
	}
	return nil
}

func (r RoutingRule) scores(op string, logits *Tensor) *Tensor {
	checkFloat(op, logits)
	if logits.Rank() != 2 {
		panic(shapeError(op, "logits [tokens, experts]", logits.shape))
	}
	if r.Sigmoid {
		return logits.wide().Sigmoid()
	}
	return logits.wide().Softmax()
}

// Choose picks each token's experts, the lower index first among equals. bias [experts], which
// may be nil, is added to the scores for the choice alone. It waits for the device.
func (r RoutingRule) Choose(logits, bias *Tensor) *Routing {
	const op = "Choose"
	checkLive(op, logits)
	d := logits.device
	defer d.leave(d.enter())
	scores := r.scores(op, logits.Detach())
	tokens, experts := scores.shape[0], scores.shape[1]
	if err := r.Check(experts); err != nil {
		panic(misuse(op, ErrArgument, "%v", err))
	}
	if bias != nil {
		scores = scores.Add(bias.Detach().Cast(scores.dtype))
	}
	if r.Groups > 1 {
		grouped := scores.Reshape(tokens, r.Groups, -1)
		bestTwo, _ := grouped.TopK(2)
		_, kept := bestTwo.Sum(-1).TopK(r.KeptGroups)
		zeros := d.Zeros(scores.dtype, tokens, r.Groups)
		open := zeros.ScatterAdd(1, kept, d.Full(scores.dtype, 1, kept.shape...)).Greater(zeros)
		scores = Where(open.Unsqueeze(-1), grouped, scores.scalar(math.Inf(-1))).Reshape(tokens, experts)
	}
	_, chosen := scores.TopK(r.PerToken)
	return NewRouting(chosen.Int32s(), r.PerToken, experts)
}

// Weights returns [tokens, PerToken], what each chosen expert's output counts for. It is
// differentiable with the choice held fixed, which need not have come from these logits.
func (r RoutingRule) Weights(logits *Tensor, routing *Routing) *Tensor {
	checkLive("Weights", logits)
	d := logits.device
	return d.compose(func() *Tensor {
		scores := r.scores("Weights", logits)
		weights := scores.Gather(1, routing.Choices(d))
		if r.Normalize {
			// Sigmoids can all underflow to zero.
			weights = weights.Div(weights.Sum(-1).AddScalar(1e-20).Unsqueeze(-1))
		}
		if r.Scale != 0 {
			weights = weights.MulScalar(r.Scale)
		}
		return weights.Cast(logits.dtype)
	})
}

// Routing says which experts each token goes to. It lives on the host and never changes.
// It orders rows, one for each choice, by expert and then by token.
type Routing struct {
	perToken int
	choices  []int32
	// Row i is token tokens[i], by choices[slots[i]]. Expert e has the rows from starts[e] to starts[e+1].
	slots, tokens []int32
	starts        []int
}

// NewRouting takes perToken choices for each token in turn.
func NewRouting(choices []int32, perToken, experts int) *Routing {
	wholeTokens := perToken >= 1 && len(choices) > 0 && len(choices)%perToken == 0
	if !wholeTokens || slices.Min(choices) < 0 || int(slices.Max(choices)) >= experts {
		panic(misuse("NewRouting", ErrArgument, "the choices are not %d of %d experts for each token",
			perToken, experts))
	}
	r := &Routing{
		perToken: perToken, choices: slices.Clone(choices),
		slots: make([]int32, len(choices)), tokens: make([]int32, len(choices)), starts: make([]int, experts+1),
	}
	for _, expert := range choices {
		r.starts[expert+1]++
	}
	for expert := range experts {
		r.starts[expert+1] += r.starts[expert]
	}
	next := slices.Clone(r.starts)
	for slot, expert := range choices {
		r.slots[next[expert]], r.tokens[next[expert]] = int32(slot), int32(slot/perToken)
		next[expert]++
	}
	return r
}

// Tokens is how many were routed.
func (r *Routing) Tokens() int { return len(r.choices) / r.perToken }

func (r *Routing) experts() int { return len(r.starts) - 1 }

// Choices returns each token's experts as I32 [tokens, PerToken], best first.
func (r *Routing) Choices(d *Device) *Tensor { return FromSlice(d, r.choices, r.Tokens(), r.perToken) }

// ExpertsOf lists a token's experts, best first. The caller must not change the list.
func (r *Routing) ExpertsOf(token int) []int32 { return r.choices[token*r.perToken:][:r.perToken] }

// TokensOf lists an expert's tokens in order. The caller must not change the list.
func (r *Routing) TokensOf(expert int) []int32 { return r.tokens[r.starts[expert]:r.starts[expert+1]] }

// Active lists, in order, the experts that have a token.
func (r *Routing) Active() []int {
	var active []int
	for expert := range r.experts() {
		if len(r.TokensOf(expert)) > 0 {
			active = append(active, expert)
		}
	}
	return active
}

// Dispatch copies each token of x [tokens, width] once for each of its experts, as rows [tokens*PerToken, width].
func (r *Routing) Dispatch(x *Tensor) *Tensor {
	checkMatrix("Dispatch", x, r.Tokens())
	return x.device.compose(func() *Tensor { return x.IndexSelect(0, FromSlice(x.device, r.tokens)) })
}

// Combine is the reverse of Dispatch. It sums each token's rows, in the order of the
// experts, times their weights [tokens, PerToken].
func (r *Routing) Combine(rows, weights *Tensor) *Tensor {
	const op = "Combine"
	checkMatrix(op, rows, len(r.choices))
	checkFloat(op, rows, weights)
	if !slices.Equal(weights.shape, []int{r.Tokens(), r.perToken}) {
		panic(shapeError(op, fmt.Sprintf("weights [%d %d]", r.Tokens(), r.perToken), weights.shape))
	}
	d := rows.device
	return d.compose(func() *Tensor {
		weighted := rows.Mul(weights.Reshape(-1, 1).IndexSelect(0, FromSlice(d, r.slots)))
		return d.Zeros(rows.dtype, r.Tokens(), rows.shape[1]).IndexAdd(0, FromSlice(d, r.tokens), weighted)
	})
}

func checkMatrix(op string, t *Tensor, rows int) {
	checkFloat(op, t)
	if t.Rank() != 2 || t.shape[0] != rows {
		panic(shapeError(op, fmt.Sprintf("a matrix of %d rows", rows), t.shape))
	}
}
