// Package job holds what clients, workflows and workers say to each other: requests with
// their defaults and checks, results, progress and names. It imports nothing of requant.
package job

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"math"
	"regexp"
	"slices"
	"strings"
)

// The formats that a conversion can write.
const (
	ToBF16 = "bf16"
	ToF16  = "f16"
	ToF32  = "f32"
	ToNF4  = "nf4"
	ToAWQ  = "awq"
	ToFP8  = "fp8"
)

// Targets lists the values of Encoding.To.
var Targets = []string{ToBF16, ToF16, ToF32, ToNF4, ToAWQ, ToFP8}

// targetAliases maps the names that PyTorch, vLLM and other tools use to ours.
var targetAliases = map[string]string{
	"bfloat16": ToBF16,
	"fp16":     ToF16, "float16": ToF16, "half": ToF16,
	"fp32": ToF32, "float32": ToF32, "float": ToF32,
	"f8": ToFP8, "float8": ToFP8, "fp8_e4m3": ToFP8, "float8_e4m3fn": ToFP8,
}

// canonicalTarget returns the name in Targets that a spelling means. It leaves an unknown one as it is.
func canonicalTarget(spelling string) string {
	name := strings.TrimPrefix(strings.ToLower(strings.TrimSpace(spelling)), "torch.")
	if slices.Contains(Targets, name) {
		return name
	}
	return cmp.Or(targetAliases[name], spelling)
}

// The layouts of AWQ weights.
const (
	LayoutCompressedTensors = "compressed-tensors"
	LayoutGEMM              = "gemm"
)

// The kinds of FP8 scales.
const (
	ScalesBlock   = "block"
	ScalesChannel = "channel"
)

// The depths of validation.
const (
	ValidateFull    = "full"
	ValidateWeights = "weights"
)

// Defaults and limits of a request.
const (
	DefaultDevice       = "auto"
	DefaultSamples      = 8
	DefaultSeqLen       = 512
	DefaultMaxShardSize = ByteSize(1_000_000_000)
	MaxSeqLen           = 1 << 17
	MaxTokens           = 1 << 24
)

// Convert is the input of the Convert workflow. Its JSON keys mirror the command's flags.
type Convert struct {
	Source string `json:"source"`
	Output string `json:"output"`
	Encoding
	Checks
	FileChoice
	Overwrite bool `json:"overwrite,omitempty"`
}

// Validate is the input of the Validate workflow.
type Validate struct {
	Source    string `json:"source"`
	Candidate string `json:"candidate"`
	Checks
}

// Encoding holds every option that changes the bytes of an output's weights.
type Encoding struct {
	To          string `json:"to"`
	DoubleQuant *bool  `json:"double_quant,omitempty"`
	// Layout, GroupSize and Scales may be left for the planner to choose.
	Layout    string `json:"layout,omitempty"`
	GroupSize int    `json:"group_size,omitempty"`
	Scales    string `json:"scales,omitempty"`
	// Calibrated makes NF4 follow the activations, as AWQ always does.
	Calibrated bool `json:"calibrated,omitempty"`
	// Tune is how many steps of gradient descent each block gets after calibration.
	Tune int `json:"tune,omitempty"`
	// Calibration names the data, of which CalibrationSamples windows of the request's SeqLen are used.
	Calibration        string `json:"calibration,omitempty"`
	CalibrationSamples int    `json:"calibration_samples,omitempty"`
	// AWQStages is some of Stages, joined by commas, or NoStages.
	AWQStages string `json:"awq_stages,omitempty"`
	// TargetKL keeps dense the fewest bytes that bring the mean KL under it.
	TargetKL *float64 `json:"target_kl,omitempty"`
	// PackExperts quantizes routed experts even where only vLLM can then load the output.
	PackExperts  bool     `json:"pack_experts,omitempty"`
	Skip         []string `json:"skip,omitempty"`
	MaxShardSize ByteSize `json:"max_shard_size,omitempty"`
}

// Checks holds the options of validation.
type Checks struct {
	Device   string `json:"device,omitempty"`
	Validate string `json:"validate,omitempty"`
	Text     string `json:"text,omitempty"`
	Samples  int    `json:"samples,omitempty"`
	SeqLen   int    `json:"seq_len,omitempty"`
	// MaxKL replaces the format's default limit on the mean KL.
	MaxKL *float64 `json:"max_kl,omitempty"`
}

// Normalize fills in defaults and returns a *UsageError for the first field that is wrong.
func (r *Convert) Normalize() error {
	err := cmp.Or(required("source", r.Source), checkOutput(r.Output), r.Encoding.Normalize(), r.Checks.Normalize(), r.checkTarget(), r.checkPatterns())
	if err == nil && r.CalibrationSamples > MaxCalibrationTokens/r.SeqLen {
		return misuse("calibration-samples", "must be at most %d at this seq-len", MaxCalibrationTokens/r.SeqLen)
	}
	return err
}

// Normalize fills in defaults and returns a *UsageError for the first field that is wrong.
func (r *Validate) Normalize() error {
	return cmp.Or(required("source", r.Source), required("candidate", r.Candidate), r.Checks.Normalize())
}

// Normalize fills in defaults and returns a *UsageError for the first field that is wrong.
func (e *Encoding) Normalize() error {
	e.To = canonicalTarget(e.To)
	e.MaxShardSize = cmp.Or(e.MaxShardSize, DefaultMaxShardSize)
	if e.To == ToNF4 && e.DoubleQuant == nil {
		e.DoubleQuant = new(true)
	}
	switch {
	case !slices.Contains(Targets, e.To):
		return misuse("to", "must be one of %s, not %q", strings.Join(Targets, ", "), e.To)
	case e.To != ToNF4 && e.DoubleQuant != nil:
		return misuse("double-quant", "applies to nf4 only")
	case e.Layout != "" && (e.To != ToAWQ || e.Layout != LayoutCompressedTensors && e.Layout != LayoutGEMM):
		return misuse("layout", "applies to awq, and must be %s or %s", LayoutCompressedTensors, LayoutGEMM)
	case e.GroupSize != 0 && (e.To != ToAWQ || !slices.Contains([]int{32, 64, 128}, e.GroupSize)):
		return misuse("group-size", "applies to awq, and must be 32, 64 or 128")
	case e.Scales != "" && (e.To != ToFP8 || e.Scales != ScalesBlock && e.Scales != ScalesChannel):
		return misuse("scales", "applies to fp8, and must be %s or %s", ScalesBlock, ScalesChannel)
	case e.PackExperts && e.To != ToNF4 && e.To != ToAWQ:
		return misuse("pack-experts", "applies to nf4 and awq only")
	case e.MaxShardSize < 0:
		return misuse("max-shard-size", "must be positive")
	}
	if err := requireUTF8("calibration", e.Calibration); err != nil {
		return err
	}
	for _, pattern := range e.Skip {
		if err := requireUTF8("skip", pattern); err != nil {
			return err
		}
		if _, err := CompileSkip(pattern); err != nil {
			return err
		}
	}
	return e.normalizeCalibration()
}

var deviceName = regexp.MustCompile(`^(auto|cpu|cuda(:\d{1,3})?)$`)

// Normalize fills in defaults and returns a *UsageError for the first field that is wrong.
func (c *Checks) Normalize() error {
	c.Device = cmp.Or(c.Device, DefaultDevice)
	c.Validate = cmp.Or(c.Validate, ValidateFull)
	c.Samples = cmp.Or(c.Samples, DefaultSamples)
	c.SeqLen = cmp.Or(c.SeqLen, DefaultSeqLen)
	switch {
	case !deviceName.MatchString(c.Device):
		return misuse("device", "must be auto, cpu, cuda or cuda:N, not %q", c.Device)
	case c.Validate != ValidateFull && c.Validate != ValidateWeights:
		return misuse("validate", "must be full or weights, not %q", c.Validate)
	case c.SeqLen < 2 || c.SeqLen > MaxSeqLen:
		return misuse("seq-len", "must be between 2 and %d", MaxSeqLen)
	case c.Samples < 1 || c.Samples > MaxTokens/c.SeqLen:
		return misuse("samples", "must be between 1 and %d at this seq-len", MaxTokens/c.SeqLen)
	case c.MaxKL != nil && !(*c.MaxKL >= 0 && *c.MaxKL <= math.MaxFloat64):
		return misuse("max-kl", "must be a finite number, zero or more")
	case c.MaxKL != nil && c.Validate == ValidateWeights:
		return misuse("max-kl", "needs the forward pass, which validate=weights leaves out")
	}
	return requireUTF8("text", c.Text)
}

func required(flag, value string) error {
	if value == "" {
		return misuse(flag, "is required")
	}
	return requireUTF8(flag, value)
}

// Decode reads a request from JSON. A key may be spelled as its flag is ("seq-len") or
// with underscores. An unknown key is an error, so a typo never falls back on a default.
func Decode(data []byte, request any) error {
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(data, &fields); err != nil {
		return misuse("request", "must be one JSON object")
	}
	spelled := make(map[string]json.RawMessage, len(fields))
	//workflowcheck:ignore the result is a map, and the error names no key
	for key, value := range fields {
		spelled[strings.ReplaceAll(key, "-", "_")] = value
	}
	if len(spelled) < len(fields) {
		return misuse("request", "spells one key in two ways")
	}
	data, err := json.Marshal(spelled)
	if err != nil {
		return fmt.Errorf("reading the request: %w", err)
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(request); err != nil {
		return misuse("request", "is not understood: %s", strings.TrimPrefix(err.Error(), "json: "))
	}
	return nil
}
