package main

import (
	"slices"
	"strings"
)

// These follow warp.h. Each state space has a window of its own among the lowest addresses.
const (
	sharedWindow = iota + 1
	localWindow
	parameterWindow
	constantWindow
	windows

	windowBytes    = 1 << 18
	maxSharedBytes = 48 << 10
)

// A call's parameters, ".param", are a thread's own memory. A kernel's are in ".entry".
var windowOf = map[string]int{
	".shared": sharedWindow, ".local": localWindow, ".param": localWindow, ".entry": parameterWindow,
	".global": constantWindow, ".const": constantWindow,
}

// specialRegisters come first, in the order of warp.h.
var specialRegisters = []string{"_", "%tid.x", "%ntid.x", "%ctaid.x", "%nctaid.x", "%ctaid.y", "%nctaid.y", "%laneid"}

// namedNumbers are what these names stand for, since a block has one dimension and a grid two.
var namedNumbers = map[string]uint64{
	"%tid.y": 0, "%tid.z": 0, "%ctaid.z": 0, "%ntid.y": 1, "%ntid.z": 1, "%nctaid.z": 1, "WARP_SZ": 32,
}

// kernel is an entry point and the functions that it calls, with every name turned into a number.
type kernel struct {
	*function
	start, registers int
	code             []step
	literals         map[uint64]int // the register that holds each
	bytes            [windows]int
	constants        []byte
}

// step is an Instruction of warp.h.
type step struct {
	form        *form
	line, guard int
	operands    []int
}

type linker struct {
	*kernel
	module  *module
	places  map[*variable]int // a register's number, or an address
	aliases map[*variable]*variable
	callees map[*function]*callee
}

// callee is a function in a kernel's code. Nothing recurses, so one register can hold the place to return to.
type callee struct {
	start    int
	returnTo term
}

func link(m *module, entry *function) *kernel {
	l := &linker{
		kernel: &kernel{function: entry, registers: len(specialRegisters), literals: map[uint64]int{}},
		module: m, places: map[*variable]int{}, aliases: map[*variable]*variable{}, callees: map[*function]*callee{},
	}
	for _, parameter := range entry.parameters {
		l.place(parameter)
	}
	l.start = l.add(entry).start
	if size := l.bytes[sharedWindow]; size > maxSharedBytes {
		refuse(entry.line, "%s has %d bytes of static shared memory, and a GPU allows %d", entry.name, size, maxSharedBytes)
	}
	if slices.Max(l.bytes[:]) > windowBytes {
		refuse(entry.line, "%s has more than %d bytes of local or constant memory", entry.name, windowBytes)
	}
	return l.kernel
}

// add appends a function to the code, once, after those that it calls.
func (l *linker) add(f *function) *callee {
	if c, seen := l.callees[f]; seen {
		if c == nil {
			refuse(f.line, "%s calls itself, which is not modelled", f.name)
		}
		return c
	}
	l.callees[f] = nil
	targets := map[int]*callee{}
	for i, in := range f.body {
		if strings.TrimSuffix(in.opcode, ".uni") == "call" {
			targets[i] = l.add(l.bind(in))
		}
	}
	c := &callee{len(l.code), term{variable: &variable{space: ".reg"}}}
	for i, in := range f.body {
		switch opcode := strings.TrimSuffix(in.opcode, ".uni"); {
		case opcode == "call":
			l.emit(in, "call", targets[i].start, l.register(in, targets[i].returnTo))
		case opcode == "ret" && f != l.function:
			l.emit(in, "ret", l.register(in, c.returnTo))
		case opcode == "ret":
			l.emit(in, "exit")
		case opcode == "bra":
			l.emit(in, "bra", c.start+f.target(in))
		default:
			l.addPlain(in)
		}
	}
	l.callees[f] = c
	return c
}

func (f *function) target(branch instruction) int {
	if len(branch.operands) == 1 && branch.operands[0].shape == "r" {
		if place, ok := f.labels[branch.operands[0].terms[0].word]; ok {
			return place
		}
	}
	refuse(branch.line, "a branch to no label of %s", f.name)
	return 0
}

// bind returns the function of a call, and makes the call's results and arguments other names for that function's.
func (l *linker) bind(call instruction) *function {
	var f *function
	var actual []term
	for _, operand := range call.operands {
		if operand.shape == "list" {
			actual = append(actual, operand.terms...)
		} else if len(operand.terms) == 1 {
			f = l.module.functions[operand.terms[0].word]
		}
	}
	if f == nil || len(actual) != len(f.results)+len(f.parameters) {
		refuse(call.line, "a call that fits no function of the module")
	}
	for i, formal := range slices.Concat(f.results, f.parameters) {
		if actual[i].variable == nil || actual[i].space != ".param" {
			refuse(call.line, "%s is not a .param", actual[i].word)
		}
		l.aliases[actual[i].variable] = formal
	}
	return f
}

// addPlain gives each term a register, and follows an address's register with its offset.
func (l *linker) addPlain(in instruction) {
	signature, operands := in.opcode, []int(nil)
	for _, operand := range in.operands {
		for _, t := range operand.terms {
			operands = append(operands, l.register(in, t))
		}
		if operand.shape == "m" {
			operands = append(operands, operand.offset)
			if base := operand.terms[0]; base.variable != nil && base.space == ".entry" {
				operand.shape = "argument"
			}
		}
		signature += " " + operand.shape
	}
	l.emit(in, signature, operands...)
}

func (l *linker) emit(in instruction, signature string, operands ...int) {
	s := step{form: formOf(signature), line: in.line, operands: operands}
	if s.form == nil {
		refuse(in.line, "unknown instruction %q: add it to cuda/standin/translate/forms.go", signature)
	}
	if in.guard != nil {
		if s.guard = l.place(in.guard); in.negated {
			s.guard = -s.guard
		}
	}
	l.code = append(l.code, s)
}

// register returns the register that holds a term's value. That of a variable in memory is its address.
func (l *linker) register(in instruction, t term) int {
	if t.variable != nil && t.space == ".reg" {
		return l.place(t.variable)
	}
	if special := slices.Index(specialRegisters, t.word); special >= 0 {
		return special
	}
	value, ok := namedNumbers[t.word]
	if t.variable != nil {
		value, ok = uint64(l.place(t.variable)), true
	} else if !ok {
		value, ok = literal(t.word)
	}
	if !ok {
		refuse(in.line, "unknown operand %s", t.word)
	}
	if _, ok := l.literals[value]; !ok {
		l.literals[value] = l.place(&variable{space: ".reg"})
	}
	return l.literals[value]
}

// place finds room for a variable at its first use, so a kernel has only the memory that it names.
func (l *linker) place(v *variable) int {
	if formal, ok := l.aliases[v]; ok {
		v = formal
	}
	if place, ok := l.places[v]; ok {
		return place
	}
	if v.space == ".reg" {
		l.places[v] = l.registers
		l.registers++
		return l.places[v]
	}
	window := windowOf[v.space]
	offset := (l.bytes[window] + v.align - 1) / v.align * v.align
	l.places[v], l.bytes[window] = window*windowBytes+offset, offset+v.size
	if window == constantWindow {
		l.constants = append(l.constants, make([]byte, l.bytes[window]-len(l.constants))...)
		copy(l.constants[offset:], v.initial)
	}
	return l.places[v]
}
