package main

import (
	"encoding/binary"
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

type module struct {
	entries   []*function
	functions map[string]*function
}

type function struct {
	name                string
	line, maxThreads    int
	results, parameters []*variable
	body                []instruction
	labels              map[string]int // places in body
}

// variable is a register or a piece of memory.
type variable struct {
	space       string // as in PTX: ".reg", ".shared" and so on
	size, align int
	initial     []byte
}

// term is a variable or else a word that no scope declares: a number, a label, a function or a special register.
type term struct {
	*variable
	word string
}

// operand has a shape: "r" for one term, "v4" for four in braces, "r|r", "m" for [term+offset], or a call's "list".
type operand struct {
	shape  string
	terms  []term
	offset int
}

type instruction struct {
	line     int
	guard    *variable
	negated  bool
	opcode   string
	operands []operand
}

type token struct {
	text string
	line int
}

var tokenPattern = regexp.MustCompile(`//.*|"[^"]*"|-?[\w.$%]+(?:::[\w.]+)*|\S`)

type parser struct {
	tokens []token
	line   int // of the last token taken
	scopes []map[string]*variable
}

func parse(text string) *module {
	p := &parser{scopes: []map[string]*variable{{}}}
	for i, line := range strings.Split(text, "\n") {
		for _, word := range tokenPattern.FindAllString(line, -1) {
			if !strings.HasPrefix(word, "//") {
				p.tokens = append(p.tokens, token{word, i + 1})
			}
		}
	}
	m := &module{functions: map[string]*function{}}
	for len(p.tokens) > 0 {
		switch word := p.next(); word {
		case ".version", ".target", ".address_size":
			p.next()
		case ".visible", ".weak":
		case ".entry":
			m.entries = append(m.entries, p.function(".entry"))
		case ".func":
			if f := p.function(".param"); f.body != nil {
				m.functions[f.name] = f
			}
		case ".shared", ".global", ".const":
			p.declarations(word)
		case ".extern":
			refuse(p.line, "dynamic shared memory and functions from outside the module are not modelled")
		default:
			refuse(p.line, "unknown directive %s", word)
		}
	}
	return m
}

func (p *parser) next() string {
	if len(p.tokens) == 0 {
		refuse(p.line, "the module ends too soon")
	}
	first := p.tokens[0]
	p.tokens, p.line = p.tokens[1:], first.line
	return first.text
}

func (p *parser) accept(word string) bool {
	return len(p.tokens) > 0 && p.tokens[0].text == word && p.next() == word
}

func (p *parser) expect(want string) {
	if got := p.next(); got != want {
		refuse(p.line, "found %s in place of %s", got, want)
	}
}

// list reads items with commas between them, and the token that ends them.
func list[Item any](p *parser, end string, item func() Item) (items []Item) {
	for !p.accept(end) {
		if len(items) > 0 {
			p.expect(",")
		}
		items = append(items, item())
	}
	return items
}

// literal returns the bits of an integer, or of a float in the form 0f3F800000 or 0d3FF0000000000000.
func literal(word string) (bits uint64, ok bool) {
	digits, negative := strings.CutPrefix(strings.TrimSuffix(word, "U"), "-")
	if !negative && (strings.HasPrefix(digits, "0f") || strings.HasPrefix(digits, "0d")) {
		digits = "0x" + digits[2:]
	}
	bits, err := strconv.ParseUint(digits, 0, 64)
	if negative {
		bits = -bits
	}
	return bits, err == nil
}

func (p *parser) number() int {
	word := p.next()
	bits, ok := literal(word)
	if !ok {
		refuse(p.line, "found %s in place of a number", word)
	}
	return int(bits)
}

// function reads a kernel or a function, whose parameters lie in the given space. A prototype has no body.
func (p *parser) function(space string) *function {
	defer p.scope()()
	parameter := func() *variable {
		p.expect(".param")
		return p.declarator(p.element(space))
	}
	f := &function{line: p.line, maxThreads: 1024, labels: map[string]int{}}
	if p.accept("(") {
		f.results = list(p, ")", parameter)
	}
	f.name = p.next()
	p.expect("(")
	f.parameters = list(p, ")", parameter)
	for {
		switch word := p.next(); word {
		case ".maxntid":
			for f.maxThreads = p.number(); p.accept(","); {
				f.maxThreads *= p.number()
			}
		case ".minnctapersm", ".maxnreg":
			p.number()
		case "{":
			p.block(f)
			f.body = append(f.body, instruction{line: p.line, opcode: "ret"})
			return f
		case ";":
			return f
		default:
			refuse(p.line, "unknown directive %s", word)
		}
	}
}

func (p *parser) scope() (leave func()) {
	p.scopes = append(p.scopes, map[string]*variable{})
	return func() { p.scopes = p.scopes[:len(p.scopes)-1] }
}

func (p *parser) block(f *function) {
	defer p.scope()()
	for !p.accept("}") {
		switch word := p.next(); {
		case word == "{":
			p.block(f)
		case slices.Contains([]string{".reg", ".param", ".local", ".shared"}, word):
			p.declarations(word)
		case word == ".pragma":
			list(p, ";", p.next)
		case p.accept(":"):
			f.labels[word] = len(f.body)
		default:
			f.body = append(f.body, p.instruction(word))
		}
	}
}

func (p *parser) declarations(space string) {
	element := p.element(space)
	list(p, ";", func() *variable { return p.declarator(element) })
}

var typePattern = regexp.MustCompile(`^\.(?:[bsuf](8|16|32|64)|pred)$`)

// element reads a declaration's alignment and type.
func (p *parser) element(space string) variable {
	v := variable{space: space}
	if p.accept(".align") {
		v.align = p.number()
	}
	word := p.next()
	match := typePattern.FindStringSubmatch(word)
	if match == nil {
		refuse(p.line, "unknown type %s", word)
	}
	bits, _ := strconv.Atoi(match[1]) // a predicate has no size
	v.size, v.align = bits/8, max(v.align, bits/8, 1)
	return v
}

// declarator reads and declares a name, a range of registers such as %r<9>, or an array, with any initial values.
func (p *parser) declarator(element variable) *variable {
	scope, name, v := p.scopes[len(p.scopes)-1], p.next(), element
	if p.accept("<") {
		for i := range p.number() {
			scope[name+strconv.Itoa(i)] = &variable{space: element.space}
		}
		p.expect(">")
		return nil
	}
	if p.accept("[") {
		v.size *= p.number()
		p.expect("]")
	}
	if p.accept("=") {
		var values []int
		if p.accept("{") {
			values = list(p, "}", p.number)
		} else {
			values = []int{p.number()}
		}
		for _, value := range values {
			v.initial = append(v.initial, binary.LittleEndian.AppendUint64(nil, uint64(value))[:element.size]...)
		}
	}
	scope[name] = &v
	return &v
}

func (p *parser) instruction(first string) instruction {
	in := instruction{line: p.line, opcode: first}
	if first == "@" {
		in.negated = p.accept("!")
		guard := p.term()
		if in.guard = guard.variable; in.guard == nil {
			refuse(p.line, "unknown predicate %s", guard.word)
		}
		in.opcode = p.next()
	}
	in.operands = list(p, ";", p.operand)
	return in
}

func (p *parser) operand() operand {
	switch {
	case p.accept("{"):
		terms := list(p, "}", p.term)
		return operand{shape: fmt.Sprint("v", len(terms)), terms: terms}
	case p.accept("("):
		return operand{shape: "list", terms: list(p, ")", p.term)}
	case p.accept("["):
		address := operand{shape: "m", terms: []term{p.term()}}
		if p.accept("+") {
			address.offset = p.number()
		}
		p.expect("]")
		return address
	}
	first := p.term()
	if p.accept("|") {
		return operand{shape: "r|r", terms: []term{first, p.term()}}
	}
	return operand{shape: "r", terms: []term{first}}
}

func (p *parser) term() term {
	word := p.next()
	for _, scope := range slices.Backward(p.scopes) {
		if v, ok := scope[word]; ok {
			return term{v, word}
		}
	}
	return term{word: word}
}
