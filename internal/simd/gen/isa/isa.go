// Package isa lets one avo generator body emit both AVX-512 and AVX2.
//
// Most float instructions (VADDPS, VFMADD231PS, VMOVUPS, VANDPS, VXORPS, VPADDD, VPSLLD) are
// spelled alike in both sets and need only registers of the right width. This package
// holds the rest. As in Go assembly, sources come first and the destination last.
package isa

import (
	"flag"
	"fmt"
	"log"
	"math"
	"os"
	"regexp"
	"strings"

	"github.com/mmcloughlin/avo/build"
	"github.com/mmcloughlin/avo/operand"
	"github.com/mmcloughlin/avo/reg"
)

// ISA is an instruction set to emit.
type ISA struct {
	Name      string // ends the name of each function
	Lanes     int    // 32-bit lanes in a vector
	Registers int    // vector registers
}

// The instruction sets.
var (
	AVX2   = ISA{Name: "AVX2", Lanes: 8, Registers: 16}
	AVX512 = ISA{Name: "AVX512", Lanes: 16, Registers: 32}
	All    = []ISA{AVX2, AVX512}
)

// Bytes is the size of a vector.
func (s ISA) Bytes() int { return 4 * s.Lanes }

// Func starts the function name+s.Name, which keeps none of its pointers.
func (s ISA) Func(name, signature string, doc ...string) {
	build.TEXT(name+s.Name, build.NOSPLIT, signature)
	build.Pragma("noescape")
	if len(doc) > 0 {
		build.Doc(append([]string{name + s.Name + " " + doc[0]}, doc[1:]...)...)
	}
}

// Return ends a function that used vectors.
func Return() {
	build.VZEROUPPER()
	build.RET()
}

// Pointer loads a pointer parameter.
func Pointer(name string) operand.Mem { return operand.Mem{Base: Int(name)} }

// Slice loads the address of a slice parameter's first element.
func Slice(name string) operand.Mem {
	return operand.Mem{Base: build.Load(build.Param(name).Base(), build.GP64())}
}

// Len loads the length of a slice parameter.
func Len(name string) reg.Register { return build.Load(build.Param(name).Len(), build.GP64()) }

// Int loads an int parameter.
func Int(name string) reg.Register { return build.Load(build.Param(name), build.GP64()) }

var labels int

// NewLabel returns a label name that has not been used.
func NewLabel(prefix string) string {
	labels++
	return fmt.Sprintf("%s%d", prefix, labels)
}

// Loop repeats body while count is at least step, taking step off it each time.
// What is left stays in count, for a narrower loop to finish.
func Loop(count reg.Register, step int, body func()) {
	top, done := NewLabel("loop"), NewLabel("done")
	build.CMPQ(count, operand.U32(step))
	build.JL(operand.LabelRef(done))
	build.Label(top)
	body()
	build.SUBQ(operand.U32(step), count)
	build.CMPQ(count, operand.U32(step))
	build.JGE(operand.LabelRef(top))
	build.Label(done)
}

// Advance moves a pointer on by a number of bytes.
func Advance(pointer operand.Mem, bytes int) { build.ADDQ(operand.U32(bytes), pointer.Base) }

var tables = map[string]operand.Mem{}

// Table returns read-only data holding the words. Equal tables are emitted once.
func Table(words ...uint32) operand.Mem {
	key := fmt.Sprint(words)
	if _, ok := tables[key]; !ok {
		tables[key] = build.GLOBL(fmt.Sprintf("table%d", len(tables)), build.RODATA|build.NOPTR)
		for i, word := range words {
			build.DATA(4*i, operand.U32(word))
		}
	}
	return tables[key]
}

// FloatTable is Table for floats.
func FloatTable(values ...float32) operand.Mem {
	words := make([]uint32, len(values))
	for i, value := range values {
		words[i] = math.Float32bits(value)
	}
	return Table(words...)
}

var upperRegister = regexp.MustCompile(`\b[XY](1[6-9]|2\d|3[01])\b|\bZ\d+\b|\bK[0-7]\b`)

// Generate is build.Generate with a check: avo hands out registers 16 to 31 when it runs
// short, and the assembler accepts them, but they fault on a CPU that has only AVX2.
func Generate() {
	build.Generate()
	assembly, err := os.ReadFile(flag.Lookup("out").Value.String())
	if err != nil {
		log.Fatal(err)
	}
	for _, function := range strings.Split(string(assembly), "\nTEXT ·")[1:] {
		name, _, _ := strings.Cut(function, "(")
		if register := upperRegister.FindString(function); register != "" && strings.HasSuffix(name, AVX2.Name) {
			log.Fatalf("%s uses %s, which AVX2 lacks", name, register)
		}
	}
}
