package main

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/job"
)

func aimingAt(target, source, output string, flags ...string) []string {
	return append([]string{"convert", source, output, "--to", "nf4", "--target-kl", target, "--samples", "2", "--seq-len",
		"64"}, flags...)
}

// missingOnce is a command whose search text is so easy for the sample that its first choice misses the target.
func (s *sandbox) missingOnce(source, output, to string) []string {
	writeFile(s.t, s.path("easy.txt"), strings.Repeat("The game was released in 2010 . ", 100))
	command := aimingAt("0.004", source, output, "--to", to, "--calibration", s.path("easy.txt"))
	if to == job.ToAWQ {
		command = append(command, "--awq-stages", job.NoStages)
	}
	return command
}

func TestMissedTargetMovesUpTheCurve(t *testing.T) {
	s := newSandbox(t)
	done := s.run(0, s.missingOnce(sample, "out", job.ToNF4)...).says("a KL of 0.004 keeps", "missed it", "(limit 0.004)")
	verdict := readReport(t, s.path("out"))
	found := verdict.Search
	if !(verdict.KLMean <= 0.004) || !(found.Curve[0].MissedKL > 0.004) ||
		found.Point().Bytes != verdict.Candidate.Bytes || !verdict.GradientCheck.Passed {
		t.Errorf("a KL of %v in %d bytes, after the search %+v", verdict.KLMean, verdict.Candidate.Bytes, found)
	}
	if strings.Contains(done.stdout.String(), "earlier run") ||
		!strings.Contains(readFile(t, s.path("out", report.PageName)), "Size against quality") {
		t.Errorf("want no word of an earlier run, and the curve on the page: %v", done)
	}
	var skips []string
	for _, pattern := range found.Dense {
		skips = append(skips, "--skip", pattern)
	}
	s.run(0, conversion(sample, "skipped", "nf4", skips...)...)
	sameOutput(t, s.path("skipped"), s.path("out"))
	absent(t, workFolder(s.path("out")))
}

func TestTargetOutOfReachNamesFP8AndKeepsItsWork(t *testing.T) {
	s := newSandbox(t)
	s.run(exitGate, aimingAt("1e-4", sample, "out")...).says("more than half of the weights dense", "--to fp8",
		"nothing was published")
	absent(t, s.path("out"))
	if kept := readReport(t, workFolder(s.path("out"))); kept.Search.Chosen != nil || kept.Forward != nil ||
		len(kept.Search.Curve) < 2 {
		t.Errorf("want a curve, no choice and no validation: %+v", kept)
	}
	s.run(0, aimingAt("0.5", sample, "out")...).says("is met with one format throughout", "--calibrated would lower", "from an earlier run")
	s.run(0, conversion(sample, "plain", "nf4")...)
	sameOutput(t, s.path("plain"), s.path("out"))
}

func TestKilledSearchResumes(t *testing.T) {
	s := newSandbox(t)
	command := func(output string) []string { return aimingAt("0.005", sample, output, "--calibration-samples", "24") }
	first := s.start(command("out")...)
	first.until("measure a block", func() bool {
		return len(must(filepath.Glob(filepath.Join(workFolder(s.path("out")), "search-*", "*.state")))(t)) > 0
	})
	first.kill()
	absent(t, s.path("out"))
	s.run(0, command("out")...).says("from an earlier run", "a KL of 0.005 keeps")
	s.run(0, command("whole")...)
	sameOutput(t, s.path("whole"), s.path("out"))
}

func TestTargetIsPlannedOrRefusedUpFront(t *testing.T) {
	s := newSandbox(t)
	plain := decode[job.Overview](s.run(0, "plan", sample, "--to", "awq", "--json"))
	aimed := decode[job.Overview](s.run(0, "plan", sample, "--to", "awq", "--target-kl", "0.01", "--json"))
	if aimed.OutputBytes != plain.OutputBytes || aimed.LargestOutputBytes <= plain.OutputBytes ||
		aimed.DiskBytes < plain.DiskBytes+aimed.LargestOutputBytes || !(aimed.Seconds > plain.Seconds) {
		t.Errorf("with a target the plan is %+v, and without %+v", aimed, plain)
	}
	s.run(exitUsage, aimingAt("0", sample, "out")...).says("--target-kl must be")

	strange := s.copyOf(sample, "strange")
	replaceIn(t, filepath.Join(strange, "config.json"), `"silu"`, `"gelu"`)
	s.run(exitFailed, "plan", strange, "--to", "nf4", "--target-kl", "0.1").says("--target-kl needs a forward pass", "gelu")
}
