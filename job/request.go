// Package job holds the types that clients, workflows and workers exchange: requests with
// their defaults and checks, results, progress and names. It imports nothing of requant.
package job

import (
	"bytes"
	"cmp"
	"encoding/json"
	"fmt"
	"regexp"
	"slices"
	"strings"
)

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
	Type      string `json:"type,omitempty"` // of a GGUF file's matrices
	// Calibrated makes NF4 choose its codes by the activations, as AWQ always does.
	Calibrated bool `json:"calibrated,omitempty"`
	// Fast calibrates without a backward pass.
	Fast bool `json:"fast,omitempty"`
	// Tune is how many steps of gradient descent each block gets after calibration.
	Tune int `json:"tune,omitempty"`
	// Calibration names the data, of which CalibrationSamples windows of the request's SeqLen are used.
	Calibration        string `json:"calibration,omitempty"`
	CalibrationSamples int    `json:"calibration_samples,omitempty"`
	// AWQStages is some of Stages, joined by commas, or NoStages.
	AWQStages string `json:"awq_stages,omitempty"`
	// TargetKL gives some layers more bits, as few as bring the mean KL under it.
	TargetKL *float64 `json:"target_kl,omitempty"`
	// TargetSize gives more bits to the layers that gain most, until the weights files are that large.
	TargetSize ByteSize `json:"target_size,omitempty"`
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
	if err := cmp.Or(required("source", r.Source), checkOutput(r.Output)); err != nil {
		return err
	}
	if err := r.Encoding.Normalize(); err != nil {
		return err
	}
	if err := r.Checks.Normalize(); err != nil {
		return err
	}
	if most := MaxCalibrationTokens / r.SeqLen; r.CalibrationSamples > most {
		return usageErrorf("calibration-samples", "must be at most %d at this seq-len", most)
	}
	if err := r.checkTargetKL(); err != nil {
		return err
	}
	return normalizeOptions(slices.Concat(r.FileChoice.Options(), r.OutputOptions()), r.To)
}

// WorkerDevice is the device for a worker that runs only this request, once normalized.
func (r *Convert) WorkerDevice() string {
	if len(r.StagesOn()) > 0 {
		return r.Device
	}
	return r.Checks.WorkerDevice()
}

// WorkerDevice is the device for a worker that runs only these checks. It opens no GPU for work that needs none.
func (c *Checks) WorkerDevice() string {
	if c.Device == DefaultDevice && c.Validate == ValidateWeights {
		return "cpu"
	}
	return c.Device
}

// Normalize fills in defaults and returns a *UsageError for the first field that is wrong.
func (r *Validate) Normalize() error {
	if err := cmp.Or(required("source", r.Source), required("candidate", r.Candidate)); err != nil {
		return err
	}
	return r.Checks.Normalize()
}

// Normalize fills in defaults and returns a *UsageError for the first field that is wrong.
func (e *Encoding) Normalize() error {
	e.To = canonicalTarget(e.To)
	if err := normalizeOptions(e.Options(), e.To); err != nil {
		return err
	}
	return e.normalizeCalibration()
}

const needsForwardPass = "needs the forward pass, which validate=weights leaves out"

// Normalize fills in defaults and returns a *UsageError for the first field that is wrong.
func (c *Checks) Normalize() error {
	if err := normalizeOptions(c.Options(), ""); err != nil {
		return err
	}
	switch {
	case c.Samples > MaxTokens/c.SeqLen:
		return usageErrorf("samples", "must be between 1 and %d at this seq-len", MaxTokens/c.SeqLen)
	case c.MaxKL != nil && c.Validate == ValidateWeights:
		return usageErrorf("max-kl", needsForwardPass)
	}
	return nil
}

// checkTargetKL checks TargetKL against the options of validation.
func (r *Convert) checkTargetKL() error {
	switch {
	case r.TargetSize > 0 && r.Validate == ValidateWeights:
		return usageErrorf("target-size", needsForwardPass)
	case r.TargetKL == nil:
		return nil
	case r.TargetSize > 0:
		return usageErrorf("target-size", "cannot go with target-kl: to limit the KL at that size, use max-kl")
	case r.Validate == ValidateWeights:
		return usageErrorf("target-kl", needsForwardPass)
	case r.MaxKL != nil && *r.MaxKL < *r.TargetKL:
		return usageErrorf("max-kl",
			"would stop an output that meets target-kl: leave it out, as the target is the gate's limit")
	}
	return nil
}

var deviceName = regexp.MustCompile(`^(auto|cpu|cuda(:\d{1,3})?)$`)

func checkDevice(flag, device string) error {
	if !deviceName.MatchString(device) {
		return usageErrorf(flag, "must be auto, cpu, cuda or cuda:N, not %q", device)
	}
	return nil
}

func required(flag, value string) error {
	if value == "" {
		return usageErrorf(flag, "is required")
	}
	return requireUTF8(flag, value)
}

// Decode reads a request from JSON. A key may be spelled as its flag is ("seq-len") or
// with underscores. An unknown key is an error, so a typo never falls back on a default.
func Decode(data []byte, request any) error {
	var fields map[string]json.RawMessage
	if err := json.Unmarshal(data, &fields); err != nil {
		return usageErrorf("request", "must be one JSON object")
	}
	spelled := make(map[string]json.RawMessage, len(fields))
	//workflowcheck:ignore the result is a map, and the error names no key
	for key, value := range fields {
		spelled[strings.ReplaceAll(key, "-", "_")] = value
	}
	if len(spelled) < len(fields) {
		return usageErrorf("request", "spells one key in two ways")
	}
	data, err := json.Marshal(spelled)
	if err != nil {
		return fmt.Errorf("reading the request: %w", err)
	}
	decoder := json.NewDecoder(bytes.NewReader(data))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(request); err != nil {
		return usageErrorf("request", "is not understood: %s", strings.TrimPrefix(err.Error(), "json: "))
	}
	return nil
}
