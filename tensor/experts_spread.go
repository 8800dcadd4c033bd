package tensor

import "slices"

// HomeOf is the rank that runs one of a mixture's experts, in a group of some size. Each gets a run of them.
func HomeOf(expert, experts, groupSize int) int { return expert * groupSize / experts }

// expertCall asks for the experts' outputs on some rows or, given the outputs' gradient, for that of the rows.
// The zero value asks for nothing.
type expertCall struct {
	routing    *Routing
	rows, grad *Tensor
}

// ServeExperts runs this member's experts for the other members' calls of Grouped, forward and backward, until every
// member has come here too. Members therefore need not have equally many batches.
func (d *Device) ServeExperts(experts Experts) {
	for isAsked := true; isAsked; {
		d.NoGrad(func() { _, isAsked = d.meetForExperts(expertCall{}, experts) })
	}
}

// meetForExperts answers one call of each member. It returns the answer to this one's, and whether any member had one.
func (d *Device) meetForExperts(call expertCall, experts Experts) (answer *Tensor, isAsked bool) {
	if d.GroupSize() == 1 {
		return call.answer(d, experts), call.routing != nil
	}
	calls := AllGatherValue(d, call)
	for _, isBackward := range []bool{false, true} {
		alike := slices.Clone(calls)
		for rank, c := range alike {
			if (c.grad != nil) != isBackward {
				alike[rank] = expertCall{}
			}
		}
		if slices.ContainsFunc(alike, func(c expertCall) bool { return c.routing != nil }) {
			if rows := d.answerAtHomes(alike, isBackward, experts); rows != nil {
				answer = rows
			}
			isAsked = true
		}
	}
	return answer, isAsked
}

// answerAtHomes sends the rows of the members' calls to their experts' homes, and the answers back.
func (d *Device) answerAtHomes(calls []expertCall, isBackward bool, experts Experts) *Tensor {
	defer d.leave(d.enter())
	own, counts := calls[d.Rank()], make([]int, len(calls))
	var arriving []int32 // the expert of each row that comes here
	for from, call := range calls {
		if call.routing == nil {
			continue
		}
		for _, expert := range call.routing.Active() {
			home, rows := HomeOf(expert, call.routing.experts(), len(calls)), len(call.routing.TokensOf(expert))
			if from == d.Rank() {
				counts[home] += rows
			}
			if home == d.Rank() {
				arriving = append(arriving, slices.Repeat([]int32{int32(expert)}, rows)...)
			}
		}
	}
	var here expertCall
	if len(arriving) > 0 {
		here.routing = NewRouting(arriving, 1, int(slices.Max(arriving))+1)
	}
	var received []int
	// Rows arrive by member, and an expert takes those of all the members at once.
	byExpert := func(rows *Tensor) *Tensor {
		if rows, received = d.AllToAll(rows, counts); rows == nil {
			return nil
		}
		defer rows.Free()
		return here.routing.Dispatch(rows)
	}
	if here.rows = byExpert(own.rows); isBackward {
		here.grad = byExpert(own.grad)
	}
	answers := here.answer(d, experts)
	here.rows.Free()
	here.grad.Free()
	if answers != nil {
		answers = here.routing.inTokenOrder(answers)
	}
	if answers, _ = d.AllToAll(answers, received); answers != nil {
		answers.Keep()
	}
	return answers
}

// inTokenOrder undoes the Dispatch of tokens that have one expert each. It frees rows.
func (r *Routing) inTokenOrder(rows *Tensor) *Tensor {
	defer rows.Free()
	places := make([]int32, len(r.tokens))
	for row, token := range r.tokens {
		places[token] = int32(row)
	}
	return rows.IndexSelect(0, FromSlice(rows.device, places))
}
