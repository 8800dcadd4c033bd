package main

import (
	"flag"
	"fmt"
	"go/format"
	"os"
	"regexp"
	"strings"

	"github.com/requant-project/requant/internal/simd/gen/isa"
)

var stub = regexp.MustCompile(`(?m)^func (\w+)` + isa.AVX2.Name + `(\(.*)$`)

// appendTables adds to the stubs a struct of the kernels that every instruction set has, and
// one value of it for each set, so that the package binds each kernel once.
func appendTables() error {
	path := flag.Lookup("stubs").Value.String()
	source, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	kernels := stub.FindAllSubmatch(source, -1)
	source = append(source, "\n// assembly is the kernels of one instruction set.\n"...)
	source = append(source, "type assembly struct {\nlanes int\n"...)
	for _, kernel := range kernels {
		source = fmt.Appendf(source, "%s func%s\n", kernel[1], kernel[2])
	}
	source = append(source, "}\n"...)
	for _, s := range isa.All {
		source = fmt.Appendf(source, "\nvar %s = assembly{\nlanes: %d,\n", strings.ToLower(s.Name), s.Lanes)
		for _, kernel := range kernels {
			source = fmt.Appendf(source, "%s: %[1]s%s,\n", kernel[1], s.Name)
		}
		source = append(source, "}\n"...)
	}
	if source, err = format.Source(source); err != nil {
		return err
	}
	return os.WriteFile(path, source, 0o644)
}
