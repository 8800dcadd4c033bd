package architecture

import (
	"strings"

	"github.com/dlclark/regexp2"
)

// action is what a rule does besides giving a tensor the first of its new names.
type action string

const (
	// pairwise gives each expression of a rule a replacement of its own.
	pairwise action = "pairwise"
	// stack puts the matrices of experts that are stored apart into one tensor.
	stack action = "stack"
	// regroup splits, joins or permutes tensors, which it cannot do to quantized ones.
	regroup action = "regroup"
)

// rule renames stored tensors as transformers does when it loads them.
type rule struct {
	ruleEntry
	expressions []*regexp2.Regexp
	// scopes are the prefixes under which the rule applies, to the rest of a name. The first that a name has counts.
	scopes []string
}

func newRule(entry ruleEntry, scopes []string) *rule {
	r := &rule{ruleEntry: entry, scopes: scopes}
	for _, expression := range entry.From {
		r.expressions = append(r.expressions, regexp2.MustCompile(expression, regexp2.RE2))
	}
	return r
}

// converts reports whether the rule changes values too. The loader applies one such rule at most, after all the others.
func (r *rule) converts() bool { return r.Action == stack || r.Action == regroup }

// apply returns the names that a tensor gets, which are several if it is split, and nil if the rule does not match.
func (r *rule) apply(name string) []string {
	for _, scope := range r.scopes {
		if rest, found := strings.CutPrefix(name, scope); found {
			return r.replace(scope, rest)
		}
	}
	return nil
}

func (r *rule) replace(scope, rest string) (names []string) {
	for i, expression := range r.expressions {
		match, _ := expression.FindStringMatch(rest) // it fails only with a timeout, and none is set
		if match == nil {
			continue
		}
		replacements := r.To
		if r.Action == pairwise {
			replacements = r.To[i : i+1]
		}
		for _, replacement := range replacements {
			if group := match.GroupByNumber(1); group != nil {
				replacement = strings.ReplaceAll(replacement, `\1`, group.String())
			}
			names = append(names, scope+strings.Replace(rest, match.String(), replacement, 1))
		}
		return names
	}
	return nil
}

// rename applies a class's rules to a stored name. It returns the action of the rule that converts the tensor, if any.
func rename(rules []*rule, name string) ([]string, action) {
	for _, r := range rules {
		if r.converts() {
			continue
		}
		if names := r.apply(name); names != nil {
			name = names[0]
		}
	}
	for _, r := range rules {
		if !r.converts() {
			continue
		}
		if names := r.apply(name); names != nil {
			return names, r.Action
		}
	}
	return []string{name}, ""
}
