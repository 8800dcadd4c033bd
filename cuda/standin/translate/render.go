package main

import (
	"bytes"
	"fmt"
	"hash/fnv"
	"maps"
	"slices"
	"strings"
)

// render writes the C++ that the stand-in runs whenever a program loads the given PTX.
func render(kernels []*kernel, ptx string) []byte {
	var out bytes.Buffer
	printf := func(format string, args ...any) { fmt.Fprintf(&out, format+"\n", args...) }
	printf("#include \"instructions.h\"\n\nnamespace standin {\nnamespace {\n")

	numbers := map[*form]int{}
	for _, k := range kernels {
		for _, s := range k.code {
			if _, ok := numbers[s.form]; !ok {
				numbers[s.form] = len(numbers)
				printf("// %s\nvoid form%d(Warp &warp, Operands operands) { %s; }", s.form.signature, numbers[s.form], s.form.body)
			}
		}
	}
	for i, k := range kernels {
		printf("\nconst Instruction code%d[] = {", i)
		for _, s := range k.code {
			printf("{form%d, %d, %d, {%s}},", numbers[s.form], s.line, s.guard, commas(s.operands))
		}
		printf("};\nconst Literal literals%d[] = {", i)
		for _, value := range slices.Sorted(maps.Keys(k.literals)) {
			printf("{%d, %du},", k.literals[value], value)
		}
		printf("{}};\nconst u8 constants%d[] = {%s};", i, commas(append(k.constants, 0)))
	}
	printf("\nconst Kernel kernels[] = {")
	for i, k := range kernels {
		printf("{%q, %d, %d, %d, code%[5]d, literals%[5]d, constants%[5]d, {%s}},",
			k.name, k.maxThreads, k.start, k.registers, i, commas(k.bytes[:]))
	}
	digest := fnv.New64a()
	digest.Write([]byte(ptx))
	printf("{}};\nconst Registration registration(%du, kernels);\n\n}\n}", digest.Sum64())
	return out.Bytes()
}

func commas[Number int | byte](numbers []Number) string {
	return strings.ReplaceAll(strings.Trim(fmt.Sprint(numbers), "[]"), " ", ", ")
}
