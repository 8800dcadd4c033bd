package main

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

var forwardKeys = []string{"tokens", "kl_mean", "kl_p99", "top1_agreement", "perplexity_source", "perplexity_candidate",
	"gradient_check"}

func TestConvertPrintsThePlanAndASummary(t *testing.T) {
	s := newSandbox(t)
	source := s.copyOf(sample, "source")
	writeFile(t, s.path("source", "chat_template.jinja"), "{{ messages }}\r\n")
	writeFile(t, s.path("source", "extra", "unknown.dat"), "\x00\xff")
	writeFile(t, s.path("source", "pytorch_model.bin"), "a second copy")
	before := digests(t, source)
	done := s.run(0, briefly("convert", "source", "out", "--to", "nf4")...)
	done.says("Passed, and published "+s.path("out"), "KL", "Top-1", "Perplexity", "Gradients", "pytorch_model.bin",
		"extra/", s.path("out", report.PageName))
	if plan := done.stderr.String(); strings.Count(plan, "3.67M parameters") != 1 || !strings.Contains(plan, "on cpu") {
		t.Errorf("want one plan line that names the device: %v", done)
	}
	published := digests(t, s.path("out"))
	for _, name := range []string{"tokenizer.json", "tokenizer_config.json", "generation_config.json",
		"chat_template.jinja"} {
		if published[name] != before[name] {
			t.Errorf("%s is not a byte-equal copy", name)
		}
	}
	if difference := cmp.Diff(before, digests(t, source)); difference != "" {
		t.Errorf("the source changed:\n%s", difference)
	}
	absent(t, s.path("out", "pytorch_model.bin"), s.path("out", "extra"), workFolder(s.path("out")), s.path("state"))
}

func TestNF4FromFP8EqualsNF4ByWayOfBF16(t *testing.T) {
	s := newSandbox(t)
	direct := s.run(0, briefly("convert", sample, "direct", "--to", "nf4", "--json")...)
	dense := s.run(0, conversion(sample, "dense", "bf16", "--json")...).says("3.67M parameters")
	s.run(0, conversion("dense", "indirect", "nf4")...).says("Weights verified, but the model was not run; published")
	if !cmp.Equal(readTensors(t, s.path("direct")), readTensors(t, s.path("indirect"))) {
		t.Error("the two ways give different tensors")
	}
	if strings.Contains(readFile(t, s.path("dense", "config.json")), "quantization_config") {
		t.Error("the BF16 config still describes FP8")
	}

	full, weightsOnly := decode[map[string]any](direct), decode[map[string]any](dense)
	for _, key := range forwardKeys {
		if value, present := weightsOnly[key]; full[key] == nil || !present || value != nil {
			t.Errorf("%s is %v after a full validation, and %v (present: %t) without", key, full[key], value, present)
		}
	}
	if full["verified"] != "forward" || weightsOnly["verified"] != "weights" {
		t.Errorf("verified is %v after a full validation, and %v without", full["verified"], weightsOnly["verified"])
	}
	if full["passed"] != true || full["version"] == nil || weightsOnly["forward_skipped"] == nil {
		t.Errorf("the reports lack a verdict, a version or a reason: %v\n%v", direct, dense)
	}
	if difference := cmp.Diff(readReport(t, s.path("direct")),
		must(report.Parse([]byte(direct.stdout.String())))(t)); difference != "" {
		t.Errorf("the printed report is not the saved one:\n%s", difference)
	}
}

func TestValidateStopsPlantedFaults(t *testing.T) {
	editWeight := func(edit func(data []byte)) func(*sandbox, string) {
		return func(s *sandbox, dir string) {
			editTensors(s.t, dir, func(all tensors) { edit(all[queryWeight].Data) })
		}
	}
	const side = 256
	faults := map[string]struct {
		to, named string
		plant     func(s *sandbox, candidate string)
	}{
		"none": {"nf4", "", editWeight(func([]byte) {})},
		"swapped nibbles": {"nf4", queryWeight, editWeight(func(data []byte) {
			for i, pair := range data {
				data[i] = pair<<4 | pair>>4
			}
		})},
		"transposed weight": {"bf16", queryWeight, editWeight(func(data []byte) {
			original := slices.Clone(data)
			for i := range side * side {
				copy(data[2*i:2*i+2], original[2*(i%side*side+i/side):])
			}
		})},
		"dropped scale": {"bf16", queryWeight, func(s *sandbox, candidate string) {
			editTensors(s.t, s.copyOf(sample, "unscaled"), func(all tensors) {
				quant.Fast.Narrow(all[queryScale].Data, slices.Repeat([]float32{1}, all[queryScale].Elements()), tensor.F32)
			})
			s.run(0, conversion("unscaled", candidate, "bf16", "--overwrite")...)
		}},
		"other stop token": {"nf4", "eos_token_id", func(s *sandbox, candidate string) {
			writeFile(s.t, filepath.Join(candidate, "generation_config.json"), `{"eos_token_id": 9}`)
		}},
		"no tokenizer": {"nf4", "tokenizer", func(s *sandbox, candidate string) {
			check(s.t, os.Remove(filepath.Join(candidate, "tokenizer.json")))
		}},
		"wrong rope base": {"nf4", "rope", func(s *sandbox, candidate string) {
			replaceIn(s.t, filepath.Join(candidate, "config.json"), "10000", "500000")
		}},
	}
	t.Parallel()
	for name, fault := range faults {
		t.Run(name, func(t *testing.T) {
			s := newSandbox(t)
			s.run(0, conversion(sample, "candidate", fault.to)...)
			fault.plant(s, s.path("candidate"))
			status := exitGate
			if fault.named == "" {
				status = 0
			}
			verdict := decode[report.Report](s.run(status, briefly("validate", sample, "candidate", "--json")...))
			if verdict.Passed != (status == 0) || !strings.Contains(strings.Join(verdict.Failures, "\n"), fault.named) {
				t.Errorf("passed: %t, with the failures %q; want them to name %q", verdict.Passed, verdict.Failures, fault.named)
			}
		})
	}
}

func TestStoppedJobKeepsItsReportAndItsUnits(t *testing.T) {
	s := newSandbox(t)
	command, output := briefly("convert", sample, "out", "--to", "nf4", "--max-shard-size", "1MB"), s.path("out")
	s.run(exitGate, append(command, "--max-kl", "1e-9")...).says("--max-kl", "nothing was published", workFolder(output))
	absent(t, output)
	if readReport(t, workFolder(output)).Passed {
		t.Error("the kept report says that the job passed")
	}
	units := len(finishedUnits(output))
	s.run(0, command...).says("with "+plural(units, "shard")+" from an earlier run", "in "+plural(units, "shard"))
	absent(t, workFolder(output))
}

func TestInterruptedCommandResumes(t *testing.T) {
	t.Parallel()
	for name, signal := range map[string]syscall.Signal{"Ctrl-C": syscall.SIGINT, "kill -9": syscall.SIGKILL} {
		t.Run(name, func(t *testing.T) {
			s := newSandbox(t)
			source, output := s.plainSource("source", 60, 4096), s.path("out")
			command := conversion(source, output, "f32", oneTensorEach)
			first := s.start(command...)
			first.until("finish some units", func() bool { return len(finishedUnits(output)) >= 3 })
			if first.signal(signal); signal == syscall.SIGINT {
				first.exits(exitFailed).says("the same command resumes")
			}
			<-first.exited
			absent(t, output)
			finished := len(finishedUnits(output))
			s.run(0, command...).says("with " + strconv.Itoa(finished) + " shards from an earlier run")
			s.run(0, conversion(source, "whole", "f32")...)
			if !cmp.Equal(readTensors(t, s.path("whole")), readTensors(t, output)) {
				t.Error("the resumed job wrote other tensors than an undisturbed one")
			}
			absent(t, workFolder(output))
		})
	}
}

func TestPlanAndInspectAgreeWithTheOutput(t *testing.T) {
	s := newSandbox(t)
	s.run(0, "plan", sample, "--to", "nf4").says("3.67M parameters", "Device", "of disk")
	planned := decode[job.Overview](s.run(0, "plan", sample, "--to", "nf4", "--json"))
	if entries := must(os.ReadDir(s.dir))(t); len(entries) > 0 {
		t.Errorf("planning wrote %v", entries)
	}
	s.run(0, conversion(sample, "out", "nf4")...)
	var written int64
	for _, stored := range readTensors(t, s.path("out")) {
		written += int64(len(stored.Data))
	}
	found := decode[inspection](s.run(0, "inspect", "out", "--json"))
	if planned.OutputBytes != written || found.Bytes != written || found.Format != "nf4" ||
		found.Parameters != planned.Parameters {
		t.Errorf("%d bytes were written, after the plan %+v; inspect finds %+v", written, planned, found.Checkpoint)
	}
	s.run(0, "inspect", "out", "--tensors").says(queryWeight, "bits per weight")
}

func TestExitStatusesAndMessages(t *testing.T) {
	s := newSandbox(t)
	writeFile(t, s.path("empty.json"), "{}")
	for _, c := range []struct {
		status        int
		command, says string
	}{
		{0, "version", "requant "},
		{0, "--help", "convert"},
		{0, "doctor", "each command starts its own"},
		{exitFailed, "doctor empty.json", "empty.json cannot be written"},
		{exitUsage, "quantize", "unknown command"},
		{exitUsage, "convert a --to nf4", "takes SOURCE and OUTPUT"},
		{exitUsage, "convert a b", "--to is required: one of bf16"},
		{exitUsage, "convert a b -to nf4", "no flag -to; did you mean --to?"},
		{exitUsage, "convert a b --to nf4 --sammples 2", "did you mean --samples?"},
		{exitUsage, "convert a b --to nf4 --force", "did you mean --overwrite?"},
		{exitUsage, "convert a b --to nf4 --seq_len x", `--seq-len must be a whole number, not "x"`},
		{exitUsage, "convert a b --to nf4 --double-quant false", "got a b false; a switch"},
		{exitUsage, "convert a b --to int3", "--to must be one of"},
		{exitUsage, "convert a b --to bf16 --double-quant", "--double-quant applies"},
		{exitUsage, "convert a b --to nf4 --samples 0", "--samples"},
		{exitUsage, "validate a b --max-kl NaN", "--max-kl"},
		{exitUsage, "plan a --to int3", "--to must be one of"},
		{exitUsage, "worker", "--allow is required"},
		{exitUsage, "worker --allow . --device tpu", "--device"},
		{exitFailed, "worker --allow .", "needs a server"},
		{exitFailed, "convert a b --to nf4 --detach", "needs a server"},
		{exitFailed, "convert a b --to nf4 --device cuda", "no GPU can be used"},
		{exitFailed, "jobs", "needs a server"},
		{exitFailed, "replay empty.json", "temporal workflow show"},
		{exitFailed, "inspect nowhere", "nowhere"},
	} {
		s.run(c.status, strings.Fields(c.command)...).says(c.says)
	}
	failure := decode[map[string]any](s.run(exitFailed, "inspect", "nowhere", "--json"))
	if failure["passed"] != false || failure["error"] == nil {
		t.Errorf("a failure with --json prints %v", failure)
	}
	if version := decode[map[string]string](s.run(0, "version", "--json")); version["version"] == "" {
		t.Errorf("version --json prints %v", version)
	}
}

func TestCalibratedAndFP8OutputsPassAnIndependentValidation(t *testing.T) {
	s := newSandbox(t)
	s.run(0, conversion(sample, "dense", "bf16")...)
	for to, flags := range map[string][]string{job.ToAWQ: {"--calibration-samples", "4", "--seq-len", "64"}, job.ToFP8: nil} {
		s.run(0, conversion("dense", to, to, flags...)...)
		if verdict := decode[report.Report](s.run(0, briefly("validate", "dense", to, "--json")...)); !(verdict.KLMean < 0.05) {
			t.Errorf("%s has a KL of %v", to, verdict.KLMean)
		}
	}
}
