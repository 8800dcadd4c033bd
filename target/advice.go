package target

import (
	"strings"

	"github.com/requant-project/requant/job"
)

// The steps of the pipeline know no target by name, so their messages take these parts from here.
const (
	// EightBitFlag asks for the target to use when a mix of 4-bit and dense weights would be larger.
	EightBitFlag = "--to " + job.ToFP8
	// OverflowAdvice says how to get an output that loaders do not run in float16.
	OverflowAdvice = "use --to bf16, and quantize that, in any layout but gemm"
)

// UncalibratedAdvice says how to get the same format without calibration data.
func UncalibratedAdvice(options job.Encoding) string {
	if options.Calibrated {
		return "convert to plain " + strings.ToUpper(options.To) + ", without the calibration flags"
	}
	return "round without calibration, with --awq-stages none"
}
