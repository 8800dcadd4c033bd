package job

import (
	"slices"
	"strings"
)

// The names of the targets.
const (
	ToBF16 = "bf16"
	ToF16  = "f16"
	ToF32  = "f32"
	ToNF4  = "nf4"
	ToAWQ  = "awq"
	ToFP8  = "fp8"
	ToInt8 = "int8"
)

// Target describes a value of --to.
type Target struct {
	Name, Label string
	Bits        int
	Help        string
	// Aliases are the names that PyTorch, vLLM and other tools use for it.
	Aliases []string
}

// TargetTable lists every format that a conversion can write.
var TargetTable = []Target{
	{ToBF16, "BF16", 16, "Loads anywhere.", []string{"bfloat16"}},
	{ToF16, "F16", 16, "For older GPUs.", []string{"fp16", "float16", "half"}},
	{ToF32, "F32", 32, "Full precision.", []string{"fp32", "float32", "float"}},
	{ToNF4, "NF4", 4, "Quick; for QLoRA.", nil},
	{ToAWQ, "AWQ", 4, "Calibrated; for serving.", nil},
	{ToFP8, "FP8", 8, "Loses little.", []string{"f8", "float8", "fp8_e4m3", "float8_e4m3fn"}},
	{ToInt8, "INT8", 8, "Weights only; needs no FP8 hardware.", []string{"w8a16"}},
	{ToGGUF, "GGUF", 16, "For llama.cpp.", nil},
}

// Targets lists the names in TargetTable.
var Targets = func() (names []string) {
	for _, target := range TargetTable {
		names = append(names, target.Name)
	}
	return names
}()

// canonicalTarget returns the name of the target that a spelling means. It returns an unknown spelling unchanged.
func canonicalTarget(spelling string) string {
	name := strings.TrimPrefix(strings.ToLower(strings.TrimSpace(spelling)), "torch.")
	for _, target := range TargetTable {
		if name == target.Name || slices.Contains(target.Aliases, name) {
			return target.Name
		}
	}
	return spelling
}
