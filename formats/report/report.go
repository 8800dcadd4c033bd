// Package report defines what validation finds, as it is saved in an output folder.
// Users upload those folders, so nothing here holds a local path or the validation text.
package report

import (
	"encoding/json"
	"fmt"
)

// Version is the version of the JSON report and of the tensor table.
const Version = 1

// The files that a conversion adds to its output.
const (
	FileName  = "requant-report.json"
	TableName = "requant-tensors.parquet"
	// PageName is the web page, which package htmlreport renders.
	PageName = "requant-report.html"
)

// The values of Report.Verified.
const (
	VerifiedForward = "forward"
	VerifiedWeights = "weights"
)

// The values in Report.NotLoadedBy.
const (
	Transformers = "transformers"
	VLLM         = "vLLM"
)

// Report is the verdict on a candidate checkpoint and the figures behind it.
type Report struct {
	Version int  `json:"version"`
	Passed  bool `json:"passed"`
	// Verified is VerifiedForward if the model was run, and VerifiedWeights if it was only read back.
	Verified string `json:"verified"`
	// Failures says why the candidate did not pass.
	Failures []string `json:"failures"`
	// Notes are findings that a user should read but that stop nothing.
	Notes []string `json:"notes"`
	// NotLoadedBy names the loaders that are known not to run the candidate.
	NotLoadedBy []string `json:"not_loaded_by,omitempty"`

	Requant   string     `json:"requant"`
	Run       string     `json:"run"`
	Device    string     `json:"device,omitempty"`
	Source    Checkpoint `json:"source"`
	Candidate Checkpoint `json:"candidate"`
	Limits    Limits     `json:"limits"`
	Weights   Weights    `json:"weights"`

	// Forward is nil, and its headline keys null, when ForwardSkipped gives a reason.
	*Forward
	ForwardSkipped       string         `json:"forward_skipped,omitempty"`
	HiddenStates         *HiddenStates  `json:"hidden_states,omitempty"`
	GradientCheck        *GradientCheck `json:"gradient_check"`
	GradientCheckSkipped string         `json:"gradient_check_skipped,omitempty"`

	// Calibration is nil unless the candidate was made by a calibrated conversion.
	Calibration *Calibration `json:"calibration,omitempty"`
	// Search is nil unless the conversion had a target for its KL.
	Search *Search `json:"search,omitempty"`

	// WeightFiles names the weights files that a conversion wrote. Overwriting the output replaces them.
	WeightFiles []string `json:"weight_files,omitempty"`
	// Files lists the side files that a conversion copied. Overwriting the output replaces those that are unchanged.
	Files []File `json:"files,omitempty"`
	// LeftOut lists files and tensors that the source holds and the output does not, and
	// LeftOutCount counts them. A long list is cut; `requant plan --json` has all of it.
	LeftOut      []LeftOut `json:"left_out,omitempty"`
	LeftOutCount int       `json:"left_out_count,omitempty"`
}

// File is a side file of an output.
type File struct {
	Path   string `json:"path"`
	SHA256 string `json:"sha256"`
}

// SetVerified derives Verified from the checks that ran.
func (r *Report) SetVerified() {
	r.Verified = VerifiedWeights
	if r.Forward != nil || r.HiddenStates != nil || r.Device != "" { // a pass that found a NaN has no figures
		r.Verified = VerifiedForward
	}
}

// Checkpoint sums up one side of a comparison.
type Checkpoint struct {
	// Name is a Hub name, or the last element of a path.
	Name string `json:"name"`
	// Format is the one that holds the most parameters or, if any are quantized, the most of those.
	Format     string `json:"format"`
	Parameters int64  `json:"parameters"`
	Bytes      int64  `json:"bytes"`
}

// BitsPerWeight counts every stored byte: scales, and the weights that stay dense.
func (c Checkpoint) BitsPerWeight() float64 {
	return 8 * float64(c.Bytes) / float64(max(c.Parameters, 1))
}

// Limits are the thresholds that the forward pass had to meet.
type Limits struct {
	KL         float64 `json:"kl_mean"`
	LayerError float64 `json:"layer_error"`
	// OutputError takes the place of KL for a model without a head.
	OutputError float64 `json:"output_error,omitempty"`
}

// LeftOut is a file or tensor that was not carried over.
type LeftOut struct {
	Name   string `json:"name"`
	Reason string `json:"reason"`
	IsFile bool   `json:"is_file,omitempty"`
}

// Weights sums up the comparison of every stored weight with its source.
type Weights struct {
	Checked int `json:"checked"`
	Failed  int `json:"failed"`
	// Worst names the weight with the largest relative error, if any has one.
	Worst              string  `json:"worst,omitempty"`
	WorstRelativeError float64 `json:"worst_relative_error"`
	// Faults describes the first few failures.
	Faults []string `json:"faults,omitempty"`
}

const maxFaults = 5

// Fail counts a weight that does not match its source.
func (w *Weights) Fail(fault string) {
	w.Add(Weights{Checked: 1, Failed: 1, Faults: []string{fault}})
}

// Add merges the findings on further weights.
func (w *Weights) Add(other Weights) {
	w.Checked += other.Checked
	w.Failed += other.Failed
	w.Faults = append(w.Faults, other.Faults[:min(len(other.Faults), maxFaults-len(w.Faults))]...)
	if other.WorstRelativeError > w.WorstRelativeError {
		w.Worst, w.WorstRelativeError = other.Worst, other.WorstRelativeError
	}
}

// Marshal renders the report as it is saved.
func (r *Report) Marshal() ([]byte, error) {
	var document any = r
	if r.Forward == nil {
		document = struct {
			*Report
			Tokens              any `json:"tokens"`
			KLMean              any `json:"kl_mean"`
			KLP99               any `json:"kl_p99"`
			Top1Agreement       any `json:"top1_agreement"`
			PerplexitySource    any `json:"perplexity_source"`
			PerplexityCandidate any `json:"perplexity_candidate"`
		}{Report: r}
	}
	data, err := json.MarshalIndent(document, "", "  ")
	return append(foldCounts(data), '\n'), err
}

// Parse reads a saved report.
func Parse(data []byte) (*Report, error) {
	var r Report
	if err := json.Unmarshal(data, &r); err != nil {
		return nil, fmt.Errorf("reading a report: %w", err)
	}
	if r.Version < 1 || r.Version > Version {
		return nil, fmt.Errorf("the report has version %d, and this requant reads up to %d", r.Version, Version)
	}
	if r.ForwardSkipped != "" {
		r.Forward = nil
	}
	r.SetVerified() // reports from earlier versions lack the key
	return &r, nil
}
