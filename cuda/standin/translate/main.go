// Translate turns a PTX module into C++ for the stand-in driver:
//
//	translate MODULE.ptx > MODULE.cpp
//
// Each form of instruction, such as add.s32, becomes a function that does it for a whole warp, and each kernel
// becomes a table of calls to those. The C++ compiler's work thus grows with the forms and hardly with the kernels.
package main

import (
	"fmt"
	"os"
)

func main() {
	if len(os.Args) != 2 {
		fmt.Fprintln(os.Stderr, "usage: translate MODULE.ptx > MODULE.cpp")
		os.Exit(2)
	}
	if err := run(os.Args[1]); err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", os.Args[1], err)
		os.Exit(1)
	}
}

func run(path string) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	kernels, err := translate(string(text))
	if err != nil {
		return err
	}
	_, err = os.Stdout.Write(render(kernels, string(text)))
	return err
}

// refusal is how the parser and the linker give up, by panic, on PTX that they cannot translate.
type refusal struct{ error }

func refuse(line int, format string, args ...any) {
	panic(refusal{fmt.Errorf("line %d: %s", line, fmt.Sprintf(format, args...))})
}

func translate(text string) (kernels []*kernel, err error) {
	defer func() {
		switch cause := recover().(type) {
		case nil:
		case refusal:
			kernels, err = nil, cause.error
		default:
			panic(cause)
		}
	}()
	m := parse(text)
	for _, entry := range m.entries {
		kernels = append(kernels, link(m, entry))
	}
	return kernels, nil
}
