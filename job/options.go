package job

import "slices"

// This file is the table of options. It drives Normalize, the command's flags, the web form and the
// table in docs/commands.md, which `go test ./job -update` rewrites.

// Request is a *Convert or a *Validate.
type Request interface {
	// Arguments lists the positional arguments of its command, and Options the flags.
	Arguments() []Option
	Options() []Option
	Normalize() error
	WorkerDevice() string
}

func sourceArgument(source *string) Option {
	return Option{
		Flag: "source", Field: source, Label: "Source", IsPath: true, MayBeHub: true,
		Help:        "a folder, a file of weights, a Hub name or an s3:// URL",
		DefaultHelp: "such as HuggingFaceTB/SmolLM2-135M-Instruct",
	}
}

// Arguments lists the source and the output.
func (r *Convert) Arguments() []Option {
	return []Option{sourceArgument(&r.Source), {
		Flag: "output", Field: &r.Output, Label: "Output folder", IsPath: true, DefaultHelp: "a new or empty folder",
		Help: "it appears only once the result has passed validation",
	}}
}

// Arguments lists the source and the candidate.
func (r *Validate) Arguments() []Option {
	return []Option{sourceArgument(&r.Source), {
		Flag: "candidate", Field: &r.Candidate, Label: "Candidate", IsPath: true, MayBeHub: true,
		Help: "the converted checkpoint to judge, from requant or another tool",
	}}
}

// Options lists every option of a conversion.
func (r *Convert) Options() []Option {
	return slices.Concat(r.Encoding.Options(), r.FileChoice.Options(), r.Checks.Options(), r.OutputOptions())
}

// Options lists the options that change the weights.
func (e *Encoding) Options() []Option {
	nf4, awq, fp8, fourBit := []string{ToNF4}, []string{ToAWQ}, []string{ToFP8}, []string{ToNF4, ToAWQ}
	return []Option{{
		Flag: "to", Field: &e.To, Label: "Format", Choices: Targets, Required: true,
		Help: "the format to write (required)", Argument: "format", Docs: "formats.md",
	}, {
		Flag: "double-quant", Field: &e.DoubleQuant, Label: "Double quantization", For: nf4, Default: true,
		Help: "quantize the scales too, which saves 0.37 bits per weight",
	}, {
		Flag: "layout", Field: &e.Layout, Label: "Layout", For: awq,
		Choices: []string{LayoutCompressedTensors, LayoutGEMM}, DefaultHelp: "`compressed-tensors`",
		Help: "how the weights are packed", Docs: "calibration.md",
	}, {
		Flag: "group-size", Field: &e.GroupSize, Label: "Group size", For: awq,
		Choices: []string{"32", "64", "128"}, DefaultHelp: "the largest that divides every width",
		Help: "how many weights share a scale",
	}, {
		Flag: "awq-stages", Field: &e.AWQStages, Label: "Stages", For: awq, StartsCalibration: true,
		Default: allStages, Examples: []string{allStages, StageScales + "," + StageRange, NoStages},
		Help: "the stages of calibration to run, or `none` for plain rounding", Argument: "stages",
	}, {
		Flag: "calibrated", Field: &e.Calibrated, Label: "Calibrate", For: nf4, StartsCalibration: true,
		Help: "choose the codes by the model's activations, which is slower and much closer to the source",
		Docs: "calibration.md#calibrated-nf4",
	}, {
		Flag: "fast", Field: &e.Fast, Label: "No backward pass", For: fourBit, NeedsCalibration: true,
		Help: "calibrate with a forward pass alone, which is quicker and further from the source",
		Docs: "calibration.md#rounding-with-gradients",
	}, {
		Flag: "tune", Field: &e.Tune, Label: "Tuning steps", For: fourBit, StartsCalibration: true,
		Max: MaxTuneSteps, DefaultHelp: "0", Argument: "steps", Docs: "calibration.md#tuning",
		Help: "after calibrating, train each block towards the source's for this many steps, such as 100",
	}, {
		Flag: "target-kl", Field: &e.TargetKL, Label: "Target for the mean KL", For: fourBit, StartsCalibration: true,
		Positive: true, DefaultHelp: "none", Argument: "limit", Docs: "target-kl.md",
		Help: "give the most sensitive layers more bits, as few as bring the mean KL under this limit",
	}, {
		Flag: "target-size", Field: &e.TargetSize, Label: "Target for the size", For: fourBit, StartsCalibration: true,
		DefaultHelp: "none", Argument: "size", Docs: "target-kl.md",
		Help: "give the most sensitive layers more bits, until the weights files have this size, such as `4GB`",
	}, {
		Flag: "calibration", Field: &e.Calibration, Label: "Calibration data", For: fourBit, NeedsCalibration: true,
		IsPath: true, MayBeHub: true, DefaultHelp: "a built-in text", Argument: "file", Docs: "calibration-data.md",
		Help: "what to calibrate on: a file (text, JSON, JSON Lines, Parquet, Arrow), a folder or a Hub data set",
	}, {
		Flag: "calibration-samples", Field: &e.CalibrationSamples, Label: "Windows to calibrate on", For: fourBit,
		NeedsCalibration: true, Positive: true, Default: DefaultCalibrationSamples,
		Help: "how many windows of `--seq-len` tokens to calibrate on",
	}, {
		Flag: "scales", Field: &e.Scales, Label: "Scales", For: fp8,
		Choices: []string{ScalesBlock, ScalesChannel}, DefaultHelp: "`block` where 128 divides the shapes",
		Help: "one scale for each 128x128 block, or for each output channel",
	}, {
		Flag: "type", Field: &e.Type, Label: "Type", For: []string{ToGGUF}, Choices: []string{TypeBF16, TypeF16},
		Required: true, Help: "the type of the matrices (required)", Docs: "formats.md#gguf",
	}, {
		Flag: "pack-experts", Field: &e.PackExperts, Label: "Quantize routed experts",
		For:  []string{ToNF4, ToAWQ, ToFP8, ToInt8},
		Help: "quantize routed experts even where only vLLM can load the result", Docs: "models.md",
	}, {
		Flag: "skip", Field: &e.Skip, Label: "Tensors to leave unquantized", checkText: checkSkipPattern,
		Argument: "pattern",
		Help: "leave unquantized the tensors that match a pattern, " +
			"such as `layers.0`, `*.down_proj` or `re:REGEXP`",
	}, {
		Flag: "max-shard-size", Field: &e.MaxShardSize, Label: "Largest shard", Default: DefaultMaxShardSize,
		Help: "the largest shard, unless one tensor is larger",
	}}
}

// Options lists the options that choose the side files.
func (c *FileChoice) Options() []Option {
	const docs = "outputs.md#what-an-output-holds"
	return []Option{{
		Flag: "include", Field: &c.Include, Label: "More files to copy", checkText: checkFilePattern, Docs: docs,
		Help: "also copy the source's files or folders that match a glob, such as `evals/*.json`", Argument: "glob",
	}, {
		Flag: "exclude", Field: &c.Exclude, Label: "Files not to copy", checkText: checkFilePattern, Docs: docs,
		Help: "do not copy the source's files or folders that match a glob, such as `adapter_*`", Argument: "glob",
	}}
}

// Options lists the options of validation.
func (c *Checks) Options() []Option {
	return []Option{{
		Flag: "device", Field: &c.Device, Label: "Device", checkText: checkDevice,
		Default: DefaultDevice, Examples: []string{DefaultDevice, "cpu", "cuda"},
		Help: "where tensor work runs: `auto`, `cpu`, `cuda` or `cuda:N`", Docs: "gpu.md",
	}, {
		Flag: "validate", Field: &c.Validate, Label: "Checks",
		Choices: []string{ValidateFull, ValidateWeights}, Default: ValidateFull, Docs: "validation.md",
		Help: "whether to run a forward pass and a gradient check, or only to read the weights back",
	}, {
		Flag: "text", Field: &c.Text, Label: "Validation text", IsPath: true, DefaultHelp: "a built-in passage",
		Help: "a file of validation text, like what the model will see", Argument: "file",
	}, {
		Flag: "samples", Field: &c.Samples, Label: "Windows of text", Positive: true, Default: DefaultSamples,
		Help: "how many windows of validation text",
	}, {
		Flag: "seq-len", Field: &c.SeqLen, Label: "Sequence length",
		Positive: true, Min: 2, Max: MaxSeqLen, Default: DefaultSeqLen,
		Help: "tokens in a window",
	}, {
		Flag: "max-kl", Field: &c.MaxKL, Label: "Limit on the mean KL", DefaultHelp: "set by the format",
		Help: "stop the job if the mean KL is above this limit", Argument: "limit",
	}}
}

// OutputOptions lists the options of publishing, which a plan does not take.
func (r *Convert) OutputOptions() []Option {
	return []Option{{
		Flag: "overwrite", Field: &r.Overwrite, Label: "Overwrite", Docs: "outputs.md#where-it-may-go",
		Help: "replace a checkpoint in the output folder once the new one has passed; your other files there stay",
	}}
}
