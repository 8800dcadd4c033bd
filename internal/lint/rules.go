//go:build ruleguard

// Package lint holds the rules that golangci-lint applies through gocritic's ruleguard.
package lint

import "github.com/quasilyte/go-ruleguard/dsl"

// concreteFamily finds strings that name a model family, or the config key that holds one. "llama3" is a kind of RoPE.
func concreteFamily(m dsl.Matcher) {
	m.Match(
		`$_($*_)`, `$_{$*_}`, `$_ == $_`, `$_ != $_`, `switch $*_ { $*_ }`, `return $*_`,
		`$*_ := $*_`, `$*_ = $*_`, `var $*_ = $*_`, `const $*_ = $*_`, `const ($*_)`,
	).
		Where(m["$$"].Text.Matches(`(?i)"(model_type|llama([^3]\w*)?|(mistral|mixtral|qwen|deepseek|gemma)\w*)"`)).
		Report(`only model/families names a family; ask the Spec`)
}
