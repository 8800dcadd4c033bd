package tensor

import "slices"

// Categorical reads the last axis of logits as distributions over classes. It works out each
// row's log-sum-exp once, however many measures are then taken, and without recording none
// of them needs memory of the logits' size. It belongs to a scope, like a tensor.
type Categorical struct {
	logits *Tensor
	// logSumExp is a constant: the rules below differentiate through it by themselves.
	logSumExp *Tensor
}

// Categorical returns the distributions softmax(t).
func (t *Tensor) Categorical() Categorical {
	checkFloat("Categorical", t)
	t.axis("Categorical", -1)
	logits := t.Contiguous()
	return Categorical{logits, t.device.compose(func() *Tensor { return logits.Detach().LogSumExp() })}
}

// Free is Tensor.Free for the distributions.
func (c Categorical) Free() {
	c.logits.Free()
	c.logSumExp.Free()
}

// LogSumExp returns each row's log-sum-exp, as a constant.
func (c Categorical) LogSumExp() *Tensor { return c.logSumExp.Detach() }

func (c Categorical) save(tape *Tape) Categorical {
	return Categorical{tape.Save(c.logits), tape.Save(c.logSumExp)}
}

func (c Categorical) logProbabilities() *Tensor {
	return c.logits.wide().Sub(c.logSumExp.Unsqueeze(-1))
}

// NLL returns each row's negative log-likelihood of its I32 target, in nats, as F32 (F64 for
// F64). targets and the result have the logits' shape without its last axis.
func (c Categorical) NLL(targets *Tensor) *Tensor {
	last := c.logits.checkTargets("NLL", targets)
	return c.logits.applyUnary("NLL", func(tape *Tape) (*Tensor, gradientOf) {
		index := targets.Unsqueeze(-1)
		result := c.logSumExp.Sub(c.logits.Gather(last, index).Squeeze(last).wide())
		logits, index := tape.Save(c.logits), tape.Save(index)
		return result, func(grad *Tensor) *Tensor {
			grad = grad.Unsqueeze(-1)
			return logits.wide().Softmax().update(OpMul, grad).scatter(last, index, grad.Neg()).Cast(logits.dtype)
		}
	})
}

// checkTargets returns the axis of classes.
func (t *Tensor) checkTargets(op string, targets *Tensor) int {
	last := t.checkIndex(op, -1, targets)
	if !slices.Equal(targets.shape, t.shape[:last]) {
		panic(shapeError(op, "logits [..., classes] and targets [...]", t.shape, targets.shape))
	}
	return last
}

// KL returns each row's divergence KL(c || other), in nats, as F32 (F64 for F64).
// Equal rows give exactly zero. Both sides are differentiable.
func (c Categorical) KL(other Categorical) *Tensor {
	checkFloat("KL", c.logits, other.logits)
	checkSameShape("KL", c.logits, other.logits)
	dtype, rows := c.logits.dtype, c.logSumExp.Len()
	return Apply("KL", []*Tensor{c.logits, other.logits}, func(tape *Tape) (*Tensor, Rule) {
		result := c.logSumExp.emptyLike()
		result.device.backend.KL(result.dense(rows), c.logits.rows(), other.logits.rows(),
			c.logSumExp.dense(rows), other.logSumExp.dense(rows))
		p, q, divergence := c.save(tape), other.save(tape), tape.SaveFor(0, result)
		return result, tape.each(
			func(grad *Tensor) *Tensor {
				logP := p.logProbabilities()
				weight, zero := logP.Exp(), logP.scalar(0)
				logRatio := logP.update(OpSub, q.logProbabilities())
				terms := logRatio.update(OpSub, divergence.Unsqueeze(-1)).update(OpMul, weight)
				// A class masked with -Inf would give 0 * Inf.
				return Where(weight.Equal(zero), zero, terms).update(OpMul, grad.Unsqueeze(-1)).Cast(dtype)
			},
			func(grad *Tensor) *Tensor {
				gap := q.logits.wide().Softmax().update(OpSub, p.logits.wide().Softmax())
				return gap.update(OpMul, grad.Unsqueeze(-1)).Cast(dtype)
			})
	})
}

// CrossEntropy is the mean over rows of Categorical.NLL, for logits t.
func (t *Tensor) CrossEntropy(targets *Tensor) *Tensor {
	t.checkTargets("CrossEntropy", targets)
	return t.device.compose(func() *Tensor { return t.Categorical().NLL(targets).Mean() })
}

// KL is the mean over rows of KL(softmax(t) || softmax(other)).
func (t *Tensor) KL(other *Tensor) *Tensor {
	checkFloat("KL", t, other)
	return t.device.compose(func() *Tensor { return t.Categorical().KL(other.Categorical()).Mean() })
}
