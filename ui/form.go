package ui

import (
	"strconv"
	"strings"

	"github.com/requant-project/requant/job"
)

// field is a control of the form for a new job. Its key is the request's.
type field struct {
	Key, Label, Help string
	// Type is text, number, lines, checkbox or select.
	Type string
	// Default is shown in an empty control. A checkbox is ticked if it is "true".
	Default string
	Choices []string
	// For lists the formats, or the kinds of job, that have the option. Empty means all,
	// and "calibrating" the conversions that read calibration data.
	For string
}

type format struct{ Name, Label, Help string }

type form struct {
	Formats                  []format
	Source                   field
	Places, Encoding, Checks []field
}

func newForm() form {
	return form{
		Source: field{Key: "source", Label: "Source", Type: "text", Default: "such as HuggingFaceTB/SmolLM2-135M-Instruct", Help: "A folder, a file of weights, a Hub name or an s3:// URL."},
		Places: []field{
			{Key: "output", Label: "Output folder", Type: "text", For: "convert", Default: "a new or empty folder", Help: "It appears only once the result has passed validation."},
			{Key: "overwrite", Label: "Replace a checkpoint that is already there", Type: "checkbox", For: "convert"},
			{Key: "candidate", Label: "Candidate", Type: "text", For: "validate", Help: "The converted checkpoint to judge, from requant or another tool."},
		},
		Formats: []format{
			{job.ToNF4, "NF4", "4 bits. Quick; for QLoRA."},
			{job.ToAWQ, "AWQ", "4 bits, calibrated. For serving."},
			{job.ToFP8, "FP8", "8 bits. Loses little."},
			{job.ToBF16, "BF16", "16 bits. Loads anywhere."},
			{job.ToF16, "F16", "16 bits. For older GPUs."},
			{job.ToF32, "F32", "32 bits. Full precision."},
		},
		Encoding: []field{
			{Key: "double_quant", Label: "Quantize the scales too", Type: "checkbox", Default: "true", For: "nf4", Help: "Saves 0.37 bits per weight."},
			{Key: "calibrated", Label: "Calibrate", Type: "checkbox", For: "nf4", Help: "Slower, and much closer to the source."},
			{Key: "tune", Label: "Tuning steps", Type: "number", Default: "none", For: "nf4 awq", Help: "Trains each block towards the source's after calibrating. Try 100."},
			{Key: "target_kl", Label: "Target for the mean KL", Type: "number", Default: "none", For: "nf4 awq", Help: "Keeps dense the fewest bytes that bring the output under it."},
			{Key: "calibration", Label: "Calibration data", Type: "text", Default: "a built-in text", For: "calibrating", Help: "A file of text, JSON, Parquet or Arrow, a folder, or a Hub data set."},
			{Key: "calibration_samples", Label: "Windows to calibrate on", Type: "number", Default: strconv.Itoa(job.DefaultCalibrationSamples), For: "calibrating", Help: "Fewer are quicker. Their length is under Validation options."},
			{Key: "awq_stages", Label: "Stages", Type: "text", Default: strings.Join(job.Stages, ","), For: "awq", Help: "Some of the three, or none for plain rounding."},
			{Key: "layout", Label: "Layout", Type: "select", Default: "automatic", Choices: []string{job.LayoutCompressedTensors, job.LayoutGEMM}, For: "awq"},
			{Key: "group_size", Label: "Group size", Type: "number", Default: "automatic", For: "awq", Help: "Weights that share a scale: 32, 64 or 128."},
			{Key: "scales", Label: "Scales", Type: "select", Default: "automatic", Choices: []string{job.ScalesBlock, job.ScalesChannel}, For: "fp8"},
			{Key: "pack_experts", Label: "Quantize routed experts", Type: "checkbox", For: "nf4 awq", Help: "Even where only vLLM can then load the result."},
			{Key: "skip", Label: "Tensors to leave unquantized", Type: "lines", Help: "One pattern a line, such as layers.0 or *.down_proj."},
			{Key: "include", Label: "Further files to copy", Type: "lines", Help: "One pattern a line, such as evals/*.json. The tokenizer, licences and model card are always copied."},
			{Key: "exclude", Label: "Files not to copy", Type: "lines", Help: "One pattern a line, such as adapter_*."},
			{Key: "max_shard_size", Label: "Largest shard", Type: "text", Default: job.DefaultMaxShardSize.String()},
		},
		Checks: []field{
			{Key: "validate", Label: "Checks", Type: "select", Default: job.ValidateFull, Choices: []string{job.ValidateWeights}, Help: "weights reads every weight back; full also runs the model."},
			{Key: "device", Label: "Device", Type: "text", Default: job.DefaultDevice, Help: "auto, cpu, cuda or cuda:N."},
			{Key: "text", Label: "Validation text", Type: "text", Default: "a built-in passage", Help: "A file of text like the model will see."},
			{Key: "max_kl", Label: "Limit on the mean KL", Type: "number", Default: "set by the format", Help: "Above it, nothing is published."},
			{Key: "samples", Label: "Windows of text", Type: "number", Default: strconv.Itoa(job.DefaultSamples)},
			{Key: "seq_len", Label: "Tokens in a window", Type: "number", Default: strconv.Itoa(job.DefaultSeqLen)},
		},
	}
}
