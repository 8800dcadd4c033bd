// Package jinja renders the Jinja of chat templates with the settings of transformers: trim_blocks, lstrip_blocks,
// loop controls, its own tojson, and a sandbox in which lists and dicts cannot change. Values behave as Python's do,
// since a template's text, and so its token ids, depends on such details as how None and 1.0 are printed.
//
// A template cannot open files. Nothing here limits its time or memory, so run an untrusted one in a child process.
package jinja

import (
	"errors"
	"fmt"
	"maps"
	"strings"
)

// ErrUnsupported marks something that Jinja may render and this package does not.
var ErrUnsupported = errors.New("not supported")

// Template is a parsed template.
type Template struct{ body statement }

// Function is a value that a template can call.
type Function func(Arguments) any

// Parse reads a template's source.
func Parse(source string) (template *Template, err error) {
	p := &parser{}
	defer catch(&err, &p.line)
	p.tokens = lex(source, &p.line)
	body, _ := p.body()
	return &Template{body: body}, nil
}

// Render runs the template. A variable is a Function or a value that FromJSON could return.
func (t *Template) Render(variables map[string]any) (text string, err error) {
	top := &scope{variables: maps.Clone(globals), line: new(int)}
	maps.Copy(top.variables, variables)
	defer catch(&err, top.line)
	return t.body.capture(top), nil
}

// failure is the panic with which any step of parsing or rendering reports an error. catch recovers it.
type failure struct{ error }

// Fail ends the rendering with an error. Only a Function may call it.
func Fail(err error) { panic(failure{err}) }

// failf formats the argument of a panic.
func failf(format string, args ...any) failure { return failure{fmt.Errorf(format, args...)} }

func unsupported(format string, args ...any) failure {
	return failf("%s is %w", fmt.Sprintf(format, args...), ErrUnsupported)
}

func catch(err *error, line *int) {
	switch cause := recover().(type) {
	case nil:
	case failure:
		*err = fmt.Errorf("line %d: %w", *line, cause.error)
	default:
		panic(cause)
	}
}

// scope holds the variables of the top level, of one iteration of a loop, or of one call of a macro.
type scope struct {
	variables map[string]any
	parent    *scope
	line      *int // of the statement that is running
}

func (s *scope) child() *scope { return &scope{variables: map[string]any{}, parent: s, line: s.line} }

func (s *scope) lookUp(name string) any {
	for ; s != nil; s = s.parent {
		if value, found := s.variables[name]; found {
			return value
		}
	}
	return undefined(name)
}

// The parser turns the source straight into these closures.
type (
	expression func(*scope) any
	statement  func(*scope, *strings.Builder) jump
)

// jump says whether a statement has ended the current iteration with break or continue.
type jump int

const (
	noJump jump = iota
	breakLoop
	continueLoop
)

// capture returns the output of a statement, which runs in a scope of its own.
func (run statement) capture(s *scope) string {
	var output strings.Builder
	run(s.child(), &output)
	return output.String()
}

// Arguments are those of a call.
type Arguments struct {
	positional []any
	named      *Dict
}

// get returns the argument at a position or with a name, or else the fallback.
func (a Arguments) get(position int, name string, fallback any) any {
	if position < len(a.positional) {
		return a.positional[position]
	}
	if value, found := a.named.Get(name); found {
		return value
	}
	return fallback
}

func (a Arguments) need(position int, name string) any {
	return a.get(position, name, undefined("the argument "+name))
}

// from drops the first positional arguments.
func (a Arguments) from(position int) Arguments {
	return Arguments{positional: a.positional[min(position, len(a.positional)):], named: a.named}
}

// Text returns the first argument as Python's str would.
func (a Arguments) Text() string { return str(a.need(0, "text")) }

// maxRange is the sandbox's limit on the length of a range.
const maxRange = 100_000

var globals = map[string]any{
	"dict":      Function(func(a Arguments) any { return newDictFrom(a) }),
	"namespace": Function(func(a Arguments) any { return namespace{newDictFrom(a)} }),
	"range": Function(func(a Arguments) any {
		start, stop, step := 0, integer(a.need(0, "stop")), integer(a.get(2, "step", 1))
		if len(a.positional) > 1 {
			start, stop = stop, integer(a.positional[1])
		}
		numbers := []any{}
		for n := start; step > 0 && n < stop || step < 0 && n > stop; n += step {
			if numbers = append(numbers, n); len(numbers) > maxRange {
				panic(failf("a range is longer than %d", maxRange))
			}
		}
		return numbers
	}),
	"joiner": Function(func(a Arguments) any {
		var next any = ""
		return Function(func(Arguments) (separator any) {
			separator, next = next, a.get(0, "sep", ", ")
			return separator
		})
	}),
}

// newDictFrom is Python's dict(...).
func newDictFrom(a Arguments) *Dict {
	source := a.get(0, "", []any{})
	if mapping, isDict := source.(*Dict); isDict {
		source = mapping.items()
	}
	dict := &Dict{}
	for _, pair := range append(iterate(source), a.named.items()...) {
		entry := unpack(pair, 2)
		dict.Set(entry[0], entry[1])
	}
	return dict
}
