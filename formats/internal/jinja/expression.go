package jinja

import "slices"

// parser reads tokens by recursive descent, with Jinja's precedence.
type parser struct {
	tokens []token
	line   int // of the last token read
}

func (p *parser) next() token {
	first := p.tokens[0]
	if first.kind != endToken {
		p.tokens = p.tokens[1:]
	}
	p.line = first.line
	return first
}

func (t token) is(words ...string) bool {
	return (t.kind == nameToken || t.kind == symbolToken) && slices.Contains(words, t.text)
}

// at reports whether the next token is one of the keywords or symbols.
func (p *parser) at(words ...string) bool { return p.tokens[0].is(words...) }

func (p *parser) accept(word string) bool {
	if !p.at(word) {
		return false
	}
	p.next()
	return true
}

func (p *parser) expect(word string) {
	if found := p.next(); !found.is(word) {
		panic(failf("expected %q, found %.40q", word, found.text))
	}
}

func (p *parser) name() string {
	found := p.next()
	if found.kind != nameToken {
		panic(failf("expected a name, found %.40q", found.text))
	}
	return found.text
}

// commaSeparated calls item until the closing bracket, which may follow a comma.
func (p *parser) commaSeparated(closing string, item func()) {
	for !p.accept(closing) {
		item()
		if !p.at(closing) {
			p.expect(",")
		}
	}
}

func constant(value any) expression { return func(*scope) any { return value } }

func evaluateAll(items []expression, s *scope) []any {
	return mapped(items, func(item expression) any { return item(s) })
}

// tuple reads one item, or several with commas between them.
func (p *parser) tuple(item func() expression) expression {
	items := []expression{item()}
	if !p.at(",") {
		return items[0]
	}
	for p.accept(",") && !p.at(")", "]", "}}", "%}") {
		items = append(items, item())
	}
	return func(s *scope) any { return tuple(evaluateAll(items, s)) }
}

func (p *parser) expression() expression {
	result := p.or()
	for p.accept("if") {
		then, condition, otherwise := result, p.or(), constant(undefined("the result of an if without else"))
		if p.accept("else") {
			otherwise = p.expression()
		}
		result = func(s *scope) any {
			if isTrue(condition(s)) {
				return then(s)
			}
			return otherwise(s)
		}
	}
	return result
}

func (p *parser) or() expression  { return p.shortCircuit("or", true, p.and) }
func (p *parser) and() expression { return p.shortCircuit("and", false, p.not) }

func (p *parser) shortCircuit(keyword string, decisive bool, operand func() expression) expression {
	left := operand()
	if !p.accept(keyword) {
		return left
	}
	right := p.shortCircuit(keyword, decisive, operand)
	return func(s *scope) any {
		if value := left(s); isTrue(value) == decisive {
			return value
		}
		return right(s)
	}
}

func (p *parser) not() expression {
	if !p.accept("not") {
		return p.comparison()
	}
	operand := p.not()
	return func(s *scope) any { return !isTrue(operand(s)) }
}

// comparison reads a chain such as a < b <= c.
func (p *parser) comparison() expression {
	first := p.binary(0)
	var operators []string
	var operands []expression
	for p.at("==", "!=", "<", "<=", ">", ">=", "in", "not") {
		operator := p.next().text
		if operator == "not" {
			p.expect("in")
			operator = "not in"
		}
		operators, operands = append(operators, operator), append(operands, p.binary(0))
	}
	if operators == nil {
		return first
	}
	return func(s *scope) any {
		left := first(s)
		for i, operator := range operators {
			right := operands[i](s)
			if !applyComparison(operator, left, right) {
				return false
			}
			left = right
		}
		return true
	}
}

// binaryLevels lists the operators from the loosest to the tightest. All group to the left.
var binaryLevels = [][]string{{"+", "-"}, {"~"}, {"*", "/", "//", "%"}, {"**"}}

func (p *parser) binary(level int) expression {
	if level == len(binaryLevels) {
		return p.filtersAndTests(p.unary())
	}
	result := p.binary(level + 1)
	for p.at(binaryLevels[level]...) {
		operator, left := p.next().text, result
		right := p.binary(level + 1)
		result = func(s *scope) any { return operate(operator, left(s), right(s)) }
	}
	return result
}

func (p *parser) unary() expression {
	if !p.at("-", "+") {
		return p.postfix(p.primary())
	}
	operator := p.next().text
	operand := p.unary()
	return func(s *scope) any { return operate(operator, 0, operand(s)) }
}

var keywordValues = map[string]any{"true": true, "True": true, "false": false, "False": false, "none": nil, "None": nil}

func (p *parser) primary() expression {
	first := p.next()
	switch {
	case first.kind == nameToken:
		if value, isKeyword := keywordValues[first.text]; isKeyword {
			return constant(value)
		}
		return func(s *scope) any { return s.lookUp(first.text) }
	case first.kind == literalToken:
		for is[string](first.value) && is[string](p.tokens[0].value) {
			first.value = str(first.value) + str(p.next().value)
		}
		return constant(first.value)
	case first.is("("):
		if p.accept(")") {
			return constant(tuple{})
		}
		inner := p.tuple(p.expression)
		p.expect(")")
		return inner
	case first.is("["):
		var items []expression
		p.commaSeparated("]", func() { items = append(items, p.expression()) })
		return func(s *scope) any { return evaluateAll(items, s) }
	case first.is("{"):
		return p.dict()
	}
	panic(failf("expected a value, found %.40q", first.text))
}

func (p *parser) dict() expression {
	var keys, values []expression
	p.commaSeparated("}", func() {
		keys = append(keys, p.expression())
		p.expect(":")
		values = append(values, p.expression())
	})
	return func(s *scope) any {
		dict := &Dict{}
		for i, key := range keys {
			dict.Set(key(s), values[i](s))
		}
		return dict
	}
}

func (p *parser) postfix(target expression) expression {
	switch {
	case p.accept("."):
		if index := p.tokens[0].value; is[int](index) {
			p.next()
			return p.postfix(func(s *scope) any { return item(target(s), index) })
		}
		name := p.name()
		return p.postfix(func(s *scope) any { return attribute(target(s), name) })
	case p.accept("["):
		return p.postfix(p.subscript(target))
	case p.at("("):
		arguments := p.arguments()
		return p.postfix(func(s *scope) any { return call(target(s), arguments(s)) })
	}
	return target
}

func (p *parser) subscript(target expression) expression {
	bounds := []expression{constant(nil), constant(nil), constant(nil)}
	colons := 0
	for ; ; colons++ {
		if !p.at(":", "]") {
			bounds[colons] = p.expression()
		}
		if colons == 2 || !p.accept(":") {
			break
		}
	}
	p.expect("]")
	if colons == 0 {
		return func(s *scope) any { return item(target(s), bounds[0](s)) }
	}
	return func(s *scope) any { return slice(target(s), bounds[0](s), bounds[1](s), bounds[2](s)) }
}

// arguments reads an argument list in parentheses, if there is one.
func (p *parser) arguments() func(*scope) Arguments {
	var adders []func(*scope, *Arguments)
	if p.accept("(") {
		p.commaSeparated(")", func() { adders = append(adders, p.argument()) })
	}
	return func(s *scope) Arguments {
		arguments := Arguments{named: &Dict{}}
		for _, add := range adders {
			add(s, &arguments)
		}
		return arguments
	}
}

func (p *parser) argument() func(*scope, *Arguments) {
	switch {
	case p.accept("*"):
		list := p.expression()
		return func(s *scope, a *Arguments) { a.positional = append(a.positional, iterate(list(s))...) }
	case p.accept("**"):
		dict := p.expression()
		return func(s *scope, a *Arguments) {
			for key, value := range as[*Dict](dict(s), "a dict").All() {
				a.named.Set(key, value)
			}
		}
	case p.tokens[0].kind == nameToken && p.tokens[1].is("="):
		name := p.name()
		p.next()
		value := p.expression()
		return func(s *scope, a *Arguments) { a.named.Set(name, value(s)) }
	}
	value := p.expression()
	return func(s *scope, a *Arguments) { a.positional = append(a.positional, value(s)) }
}

func (p *parser) filtersAndTests(operand expression) expression {
	switch {
	case p.accept("|"):
		return p.filtersAndTests(p.filter(operand))
	case p.accept("is"):
		return p.filtersAndTests(p.test(operand))
	}
	return operand
}

func (p *parser) filter(operand expression) expression {
	name := p.name()
	arguments := p.arguments()
	return func(s *scope) any { return applyFilter(name, operand(s), arguments(s)) }
}

func (p *parser) test(operand expression) expression {
	isNegated := p.accept("not")
	name := p.name()
	var arguments func(*scope) Arguments
	// One argument may go without brackets, as in "is divisibleby 3".
	kind := p.tokens[0].kind
	if kind == literalToken || p.at("[", "{") || kind == nameToken && !p.at("else", "or", "and") {
		only := p.postfix(p.primary())
		arguments = func(s *scope) Arguments { return Arguments{positional: []any{only(s)}} }
	} else {
		arguments = p.arguments()
	}
	return func(s *scope) any { return applyTest(name, operand(s), arguments(s)) != isNegated }
}
