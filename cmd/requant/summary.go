package main

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"text/tabwriter"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/dustin/go-humanize/english"

	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
)

// table aligns rows on stdout.
type table struct{ *tabwriter.Writer }

func newTable() table { return table{tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)} }

func (t table) row(format string, args ...any) {
	fmt.Fprintln(t, printable(fmt.Sprintf(format, args...)))
}

// printResult prints a job's report, or a short summary of it.
func (a *app) printResult(result *job.Result) error {
	verdict, err := report.Parse(result.Report)
	if err != nil {
		return err
	}
	return a.print(result.Report, func() { printSummary(result, verdict) })
}

func printSummary(result *job.Result, r *report.Report) {
	t := newTable()
	defer t.Flush()
	passed := "Passed"
	if r.Verified == report.VerifiedWeights {
		passed = "Weights verified, but the model was not run"
	}
	switch {
	case result.Output != "" && r.Verified == report.VerifiedWeights:
		t.row("%s; published %s", passed, result.Output)
	case result.Output != "":
		t.row("%s, and published %s", passed, result.Output)
	case r.Passed:
		t.row("%s", passed)
	default:
		t.row("Did not pass:")
		for _, failure := range r.Failures {
			t.row("  - %s", failure)
		}
	}
	if r.Candidate.Bytes > 0 {
		t.row("  Size\t%v %s -> %v %s, %.2f bits per weight", job.ByteSize(r.Source.Bytes), r.Source.Format,
			job.ByteSize(r.Candidate.Bytes), r.Candidate.Format, r.Candidate.BitsPerWeight())
	}
	if r.Search != nil {
		t.row("  Target\t%s", describeSearch(r.Search))
	}
	t.row("  Weights\t%s", describeWeights(r.Weights))
	switch {
	case r.Verified == report.VerifiedWeights:
		t.row("  Forward pass\tnot run, so only the weights were checked: %s", r.ForwardSkipped)
	case r.HiddenStates != nil:
		t.row("  Output\thidden states off by %.3g of their spread (limit %g), over %s tokens on %s",
			r.HiddenStates.OutputError, r.Limits.OutputError, humanize.Comma(int64(r.HiddenStates.Tokens)), r.Device)
		t.row("  Layers\terror at most %.3g of the hidden state (limit %g)",
			slices.Max(r.HiddenStates.LayerErrors), r.Limits.LayerError)
	case r.Forward == nil:
		t.row("  KL divergence\tnot measured: %s", r.ForwardSkipped)
	default:
		t.row("  KL divergence\t%.4g ± %.2g (limit %g), p99 %.3g, over %s tokens on %s",
			r.KLMean, 2*r.KLStandardError, r.Limits.KL, r.KLP99, humanize.Comma(int64(r.Tokens)), r.Device)
		t.row("  Top-1\t%.1f%% of the likeliest next tokens are the source's", 100*r.Top1Agreement)
		t.row("  Perplexity\t%.5g -> %.5g", r.PerplexitySource, r.PerplexityCandidate)
		t.row("  Layers\terror at most %.3g of the hidden state (limit %g)",
			slices.Max(r.LayerErrors), r.Limits.LayerError)
	}
	if check := r.GradientCheck; check != nil {
		t.row("  Gradients\twithin %.1e of central differences (limit %g)", check.MaxRelativeError, check.Tolerance)
	}
	if result.ReusedUnits > 0 {
		t.row("  Resumed\twith %s from an earlier run", plural(result.ReusedUnits, "shard"))
	}
	if r.LeftOutCount > 0 {
		t.row("  Left out\t%s", describeLeftOut(r.LeftOut, r.LeftOutCount))
	}
	if result.ReportPath != "" {
		page := storage.Join(storage.Dir(result.ReportPath), report.PageName)
		t.row("  Report\t%s, and %s beside it", page, report.FileName)
	}
	for _, note := range r.Notes {
		t.row("Note: %s", note)
	}
	if result.Output != "" && r.Candidate.Format == job.ToNF4 && r.Calibration == nil && r.Forward != nil {
		// These are the shares in docs/benchmarks.md.
		t.row("Note: --calibrated would lower the KL to about %.2g to %.2g, at the same size.", 0.3*r.KLMean, 0.45*r.KLMean)
	}
}

func describeWeights(w report.Weights) string {
	switch {
	case w.Failed > 0:
		return fmt.Sprintf("%d of the %d read back do not match the source", w.Failed, w.Checked)
	case w.Worst == "":
		return fmt.Sprintf("all %s read back, and equal to the source", humanize.Comma(int64(w.Checked)))
	}
	return fmt.Sprintf("all %s read back; the largest error is %.2g%%, in %s",
		humanize.Comma(int64(w.Checked)), 100*w.WorstRelativeError, w.Worst)
}

// describeLeftOut names the files, and a few of the tensors. count is the total, of which listed may be a part.
func describeLeftOut(listed []report.LeftOut, count int) string {
	const mostFiles, mostTensors = 40, 3
	var files, tensors []string
	for _, item := range listed {
		if item.IsFile {
			files = append(files, item.Name)
		} else {
			tensors = append(tensors, item.Name)
		}
	}
	names := slices.Concat(files[:min(len(files), mostFiles)], tensors[:min(len(tensors), mostTensors)])
	if count > len(names) {
		names = append(names, fmt.Sprintf("and %d more", count-len(names)))
	}
	description := strings.Join(names, ", ")
	if len(files) > 0 {
		description += " (--include copies more files)"
	}
	return description
}

func describePlan(plan job.Overview, device job.Device) string {
	return fmt.Sprintf("%s: %s parameters, %v %s -> %v %s in %s, on %s; about %s.",
		plan.Source, formatCount(plan.Parameters), job.ByteSize(plan.SourceBytes), plan.SourceFormat,
		describeSize(plan), plan.To, plural(plan.Shards, "shard"), device.Name, formatSeconds(plan.Seconds))
}

// formatCount writes a number of parameters as the field does: 135M, 8.03B.
func formatCount(parameters int64) string {
	// Rounding first makes 999.6 million 1B.
	rounded, _ := strconv.ParseFloat(fmt.Sprintf("%.3g", float64(parameters)), 64)
	value, prefix := humanize.ComputeSI(rounded)
	return fmt.Sprintf("%.3g%s", value, strings.Replace(prefix, "G", "B", 1))
}

func plural(n int, noun string) string { return english.Plural(n, noun, "") }

func formatSeconds(seconds float64) string {
	switch duration := time.Duration(seconds * float64(time.Second)); {
	case duration < 90*time.Second:
		return fmt.Sprintf("%.0f s", max(seconds, 1))
	case duration < 90*time.Minute:
		return fmt.Sprintf("%.0f min", duration.Minutes())
	default:
		return fmt.Sprintf("%.1f h", duration.Hours())
	}
}
