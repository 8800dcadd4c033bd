package jinja

import (
	"slices"
	"strings"
)

// body reads statements up to and including one of the keywords, or without any to the end of the template.
func (p *parser) body(endings ...string) (body statement, ending string) {
	var statements []statement
	var lines []int
	for ending == "" {
		first := p.next()
		switch {
		case first.kind == endToken && len(endings) > 0:
			panic(failf("the template ends before its %s", endings[len(endings)-1]))
		case first.kind == endToken:
			ending = first.text
		case first.is("{%") && p.at(endings...):
			ending = p.name()
		default:
			statements, lines = append(statements, p.statement(first)), append(lines, first.line)
		}
	}
	return func(s *scope, output *strings.Builder) jump {
		for i, run := range statements {
			*s.line = lines[i]
			if jump := run(s, output); jump != noJump {
				return jump
			}
		}
		return noJump
	}, ending
}

// block reads from the end of an opening tag to the end of the closing one.
func (p *parser) block(ending string) statement {
	p.expect("%}")
	body, _ := p.body(ending)
	p.expect("%}")
	return body
}

func printing(value expression) statement {
	return func(s *scope, output *strings.Builder) jump {
		output.WriteString(str(value(s)))
		return noJump
	}
}

func silent(run func(*scope)) statement {
	return func(s *scope, _ *strings.Builder) jump {
		run(s)
		return noJump
	}
}

func (p *parser) statement(first token) statement {
	if first.kind == dataToken {
		return printing(constant(first.text))
	}
	if first.is("{{") {
		value := p.tuple(p.expression)
		p.expect("}}")
		return printing(value)
	}
	switch keyword := p.name(); keyword {
	case "if":
		return p.ifStatement()
	case "for":
		return p.forStatement()
	case "set":
		return p.setStatement()
	case "with":
		return p.withStatement()
	case "macro":
		name := p.name()
		macro := p.macro("endmacro", p.parameters())
		return silent(func(s *scope) { s.variables[name] = macro(s) })
	case "call":
		return p.callStatement()
	case "filter":
		return printing(p.filteredBlock("endfilter", true))
	case "generation": // transformers' mark around the assistant's text
		return printing(p.filteredBlock("endgeneration", false))
	case "break", "continue":
		p.expect("%}")
		result := map[string]jump{"break": breakLoop, "continue": continueLoop}[keyword]
		return func(*scope, *strings.Builder) jump { return result }
	default:
		panic(failf("the tag %q is misplaced or not supported", keyword))
	}
}

func (p *parser) ifStatement() statement {
	condition := p.tuple(p.or)
	p.expect("%}")
	then, ending := p.body("elif", "else", "endif")
	var otherwise statement
	if ending == "elif" {
		otherwise = p.ifStatement()
	} else {
		otherwise = p.elseBlock(ending, "endif")
	}
	return func(s *scope, output *strings.Builder) jump {
		if isTrue(condition(s)) {
			return then(s, output)
		}
		return otherwise(s, output)
	}
}

// elseBlock reads the rest of a statement whose body has stopped at the keyword found.
func (p *parser) elseBlock(found, ending string) statement {
	if found == "else" {
		return p.block(ending)
	}
	p.expect("%}")
	return printing(constant(""))
}

func (p *parser) forStatement() statement {
	assign := p.target()
	p.expect("in")
	source, condition := p.tuple(p.or), constant(true)
	if p.accept("if") {
		condition = p.expression()
	}
	p.expect("%}")
	body, ending := p.body("else", "endfor")
	otherwise := p.elseBlock(ending, "endfor")
	return func(s *scope, output *strings.Builder) jump {
		iterationScope := func(item any) *scope {
			inner := s.child()
			assign(inner, item)
			return inner
		}
		items := slices.DeleteFunc(iterate(source(s)), func(item any) bool {
			return !isTrue(condition(iterationScope(item)))
		})
		if len(items) == 0 {
			return otherwise(s.child(), output)
		}
		for index, item := range items {
			inner := iterationScope(item)
			inner.variables["loop"] = &loop{items: items, index: index}
			if body(inner, output) == breakLoop {
				break
			}
		}
		return noJump
	}
}

// assignment stores a value under the names of a target.
type assignment func(*scope, any)

func (p *parser) target() assignment {
	parts := []assignment{p.singleTarget()}
	if !p.at(",") {
		return parts[0]
	}
	for p.accept(",") && !p.at(")") {
		parts = append(parts, p.singleTarget())
	}
	return func(s *scope, value any) {
		for i, part := range unpack(value, len(parts)) {
			parts[i](s, part)
		}
	}
}

func (p *parser) singleTarget() assignment {
	if p.accept("(") {
		inner := p.target()
		p.expect(")")
		return inner
	}
	name := p.name()
	if !p.accept(".") {
		return func(s *scope, value any) { s.variables[name] = value }
	}
	field := p.name()
	return func(s *scope, value any) { as[namespace](s.lookUp(name), "a namespace").Set(field, value) }
}

func (p *parser) setStatement() statement {
	assign := p.target()
	var value expression
	if p.accept("=") {
		value = p.tuple(p.expression)
		p.expect("%}")
	} else {
		value = p.filteredBlock("endset", false)
	}
	return silent(func(s *scope) { assign(s, value(s)) })
}

// filteredBlock reads any filters, and then the block whose output they take.
func (p *parser) filteredBlock(ending string, startsWithFilter bool) expression {
	var body statement
	var result expression = func(s *scope) any { return body.capture(s) }
	if startsWithFilter {
		result = p.filter(result)
	}
	result = p.filtersAndTests(result)
	body = p.block(ending)
	return result
}

func (p *parser) withStatement() statement {
	var targets []assignment
	var values []expression
	for more := !p.at("%}"); more; more = p.accept(",") {
		targets = append(targets, p.singleTarget())
		p.expect("=")
		values = append(values, p.expression())
	}
	body := p.block("endwith")
	return func(s *scope, output *strings.Builder) jump {
		inner := s.child()
		for i, assign := range targets {
			assign(inner, values[i](s))
		}
		return body(inner, output)
	}
}

type parameter struct {
	name     string
	fallback expression
}

// parameters reads a parameter list in parentheses, if there is one.
func (p *parser) parameters() (parameters []parameter) {
	if !p.accept("(") {
		return nil
	}
	p.commaSeparated(")", func() {
		name := p.name()
		fallback := constant(undefined(name))
		if p.accept("=") {
			fallback = p.expression()
		}
		parameters = append(parameters, parameter{name, fallback})
	})
	return parameters
}

// macro reads a body. The expression gives a function that renders it, and sees the scope of its definition.
func (p *parser) macro(ending string, parameters []parameter) expression {
	body := p.block(ending)
	return func(s *scope) any {
		return Function(func(a Arguments) any {
			inner, unused := s.child(), a.named.Clone()
			for i, parameter := range parameters {
				inner.variables[parameter.name] = a.get(i, parameter.name, parameter.fallback(inner))
				unused.Delete(parameter.name)
			}
			if caller, found := unused.Get("caller"); found {
				inner.variables["caller"] = caller
			}
			inner.variables["varargs"], inner.variables["kwargs"] = tuple(a.from(len(parameters)).positional), unused
			return body.capture(inner)
		})
	}
}

func (p *parser) callStatement() statement {
	parameters := p.parameters()
	callee := p.primary()
	arguments := p.arguments()
	caller := p.macro("endcall", parameters)
	return printing(func(s *scope) any {
		given := arguments(s)
		given.named.Set("caller", caller(s))
		return call(callee(s), given)
	})
}
