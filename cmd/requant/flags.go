package main

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/source"
	"github.com/requant-project/requant/storage"
)

// optional binds a flag to a pointer that stays nil unless the flag is given. Call the result after parsing.
func optional[T any](command *cobra.Command, name string, value *T, field **T) func() {
	return func() {
		if command.Flags().Changed(name) {
			*field = value
		}
	}
}

// addEncodingFlags returns a function to call after parsing.
func addEncodingFlags(command *cobra.Command, encoding *job.Encoding) (finish func() error) {
	flags := command.Flags()
	flags.StringVar(&encoding.To, "to", "", "the format to write: "+strings.Join(job.Targets, ", "))
	doubleQuant := flags.Bool("double-quant", true, "for nf4: quantize the scales too, which saves 0.37 bits per weight")
	flags.StringVar(&encoding.Layout, "layout", "", "for awq: compressed-tensors (default) or gemm")
	flags.IntVar(&encoding.GroupSize, "group-size", 0, "for awq: weights that share a scale: 32, 64 or 128 (default: the largest that divides every width)")
	flags.BoolVar(&encoding.Calibrated, "calibrated", false, "for nf4: choose the codes by the model's activations, which is slower and much closer to the source")
	flags.IntVar(&encoding.Tune, "tune", 0, "for nf4 and awq: after calibrating, train each block towards the source's for so many `steps`, such as 100")
	targetKL := flags.Float64("target-kl", 0, "for nf4 and awq: keep dense the fewest bytes that bring the mean KL under `X`")
	flags.StringVar(&encoding.Calibration, "calibration", "", "what to calibrate on: a `file` (text, JSON, JSON Lines, Parquet, Arrow), a folder or a Hub data set (default: a built-in text)")
	flags.IntVar(&encoding.CalibrationSamples, "calibration-samples", 0, fmt.Sprintf("how many windows of --seq-len tokens to calibrate on (default %d)", job.DefaultCalibrationSamples))
	flags.StringVar(&encoding.AWQStages, "awq-stages", "", "for awq: some of "+strings.Join(job.Stages, ",")+" (default: all), or none for plain rounding")
	flags.StringVar(&encoding.Scales, "scales", "", "for fp8: block (128x128) or channel (default: block where 128 divides the shapes)")
	flags.BoolVar(&encoding.PackExperts, "pack-experts", false, "quantize routed experts even where only vLLM can load the result")
	flags.StringArrayVar(&encoding.Skip, "skip", nil, "leave tensors unquantized: a `pattern` of whole name parts with * and ?, or re:REGEXP (repeatable)")
	encoding.MaxShardSize = job.DefaultMaxShardSize
	flags.Var(&encoding.MaxShardSize, "max-shard-size", "the largest shard, unless one tensor is larger")
	complete(command, "to", job.Targets...)
	complete(command, "layout", job.LayoutCompressedTensors, job.LayoutGEMM)
	complete(command, "scales", job.ScalesBlock, job.ScalesChannel)
	complete(command, "awq-stages", strings.Join(job.Stages, ","), job.StageScales+","+job.StageRange, job.NoStages)
	setDoubleQuant := optional(command, "double-quant", doubleQuant, &encoding.DoubleQuant)
	setTargetKL := optional(command, "target-kl", targetKL, &encoding.TargetKL)
	return func() error {
		if encoding.To == "" {
			return &job.UsageError{Flag: "to", Problem: "is required: one of " + strings.Join(job.Targets, ", ")}
		}
		setDoubleQuant()
		setTargetKL()
		if flags.Changed("calibrated") && !encoding.Calibrated && encoding.ImpliesCalibrated() {
			return &job.UsageError{Flag: "calibrated", Problem: "cannot be false with --calibration, --calibration-samples or --tune"}
		}
		if flags.Changed("calibration-samples") {
			if err := notZero("calibration-samples", encoding.CalibrationSamples); err != nil {
				return err
			}
		}
		return absolute(source.Absolute, &encoding.Calibration)
	}
}

func addFileFlags(command *cobra.Command, choice *job.FileChoice) {
	flags := command.Flags()
	flags.StringArrayVar(&choice.Include, "include", nil, "also copy the source's files or folders that match a `glob` (repeatable)")
	flags.StringArrayVar(&choice.Exclude, "exclude", nil, "do not copy the source's files or folders that match a `glob` (repeatable)")
}

// addCheckFlags returns a function to call after parsing.
func addCheckFlags(command *cobra.Command, checks *job.Checks) (finish func() error) {
	flags := command.Flags()
	addDeviceFlag(command, &checks.Device)
	flags.StringVar(&checks.Validate, "validate", job.ValidateFull, "weights reads every weight back; full adds the forward pass and the gradient check")
	flags.StringVar(&checks.Text, "text", "", "a `file` of validation text (default: a built-in passage)")
	flags.IntVar(&checks.Samples, "samples", job.DefaultSamples, "how many windows of validation text")
	flags.IntVar(&checks.SeqLen, "seq-len", job.DefaultSeqLen, "tokens in a window")
	setMaxKL := optional(command, "max-kl", flags.Float64("max-kl", 0, "stop the job if the mean KL is above this (default: set by the format)"), &checks.MaxKL)
	complete(command, "validate", job.ValidateFull, job.ValidateWeights)
	return func() error {
		setMaxKL()
		return cmp.Or(notZero("samples", checks.Samples), notZero("seq-len", checks.SeqLen), absolute(storage.Absolute, &checks.Text))
	}
}

func addDeviceFlag(command *cobra.Command, device *string) {
	command.Flags().StringVar(device, "device", job.DefaultDevice, "where tensor work runs: auto, cpu, cuda or cuda:N")
	complete(command, "device", job.DefaultDevice, "cpu", "cuda")
}

// notZero is for flags whose zero, in a request, would mean the default.
func notZero(flag string, value int) error {
	if value == 0 {
		return &job.UsageError{Flag: flag, Problem: "must be more than zero"}
	}
	return nil
}

func complete(command *cobra.Command, flag string, choices ...string) {
	cobra.CheckErr(command.RegisterFlagCompletionFunc(flag, cobra.FixedCompletions(choices, cobra.ShellCompDirectiveNoFileComp)))
}

// absolute rewrites names in place, since a worker has another working directory.
func absolute(resolve func(string) (string, error), names ...*string) (err error) {
	for _, name := range names {
		if err == nil && *name != "" {
			*name, err = resolve(*name)
		}
	}
	return err
}
