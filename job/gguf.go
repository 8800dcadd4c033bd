package job

// ToGGUF is the target for llama.cpp.
const ToGGUF = "gguf"

// The types of a GGUF file's matrices, as llama.cpp spells them.
const (
	TypeBF16 = "BF16"
	TypeF16  = "F16"
)
