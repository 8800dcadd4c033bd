package job

import (
	"encoding/json"
	"errors"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func accept(text string) (request Convert, err error) {
	if err = Decode([]byte(text), &request); err == nil {
		err = request.Normalize()
	}
	return request, err
}

func TestRequestsGetDefaultsInEitherSpelling(t *testing.T) {
	want := Convert{
		Source: "a", Output: "b", Encoding: Encoding{To: ToNF4, DoubleQuant: new(true), MaxShardSize: 512 << 20},
		Checks: Checks{Device: "auto", Validate: "full", Samples: 8, SeqLen: 64, MaxKL: new(0.0)},
	}
	for _, text := range []string{
		`{"source": "a", "output": "b", "to": "NF4", "max-shard-size": "512MiB", "seq-len": 64, "max-kl": 0}`,
		`{"source": "a", "output": "b", "to": "nf4", "max_shard_size": 536870912, "seq_len": 64, "max_kl": 0, "samples": null}`,
	} {
		if got, err := accept(text); err != nil || !cmp.Equal(got, want) {
			t.Errorf("%s gives %+v, %v", text, got, err)
		}
	}
}

func TestWrongRequestsNameTheirField(t *testing.T) {
	const start = `{"source": "a", "output": "b", "to": "bf16", `
	for text, flag := range map[string]string{
		``: "request", `[]`: "request", `null`: "source", `{"source": "a"}`: "output",
		start + `"sample": 1}`: "request", start + `"samples": "many"}`: "request",
		start + `"seq-len": 8, "seq_len": 9}`: "request",
		start + `"max_shard_size": "large"}`:  "request", start + `"samples": -1}`: "samples",
		start + `"device": "tpu"}`:  "device",
		start + `"skip": ["re:("]}`: "skip", start + `"double_quant": false}`: "double-quant",
		start + `"validate": "weights", "max_kl": 1}`: "max-kl",
	} {
		_, err := accept(text)
		if usage, found := errors.AsType[*UsageError](err); !found || usage.Flag != flag {
			t.Errorf("%s gives %v, want a fault in %s", text, err, flag)
		}
	}
}

func TestTargetsMayBeSpelledAsOtherToolsDo(t *testing.T) {
	for want, spellings := range map[string][]string{
		ToF16:  {"fp16", "FP16", "float16", "half", "torch.float16", "F16"},
		ToBF16: {"bfloat16", "BF16", "torch.bfloat16"},
		ToF32:  {"fp32", "Float32", "float"},
		ToFP8:  {"FP8", "float8_e4m3fn"},
	} {
		for _, spelling := range spellings {
			if got, err := accept(`{"source": "a", "output": "b", "to": "` + spelling + `"}`); err != nil || got.To != want {
				t.Errorf("%s gives %q, %v; want %s", spelling, got.To, err, want)
			}
		}
	}
	for _, other := range []string{"fp4", "float8_e5m2", "float64", "int4"} {
		if got, err := accept(`{"source": "a", "output": "b", "to": "` + other + `"}`); err == nil {
			t.Errorf("%s is taken for %s", other, got.To)
		}
	}
}

func TestCalibrationOptionsImplyCalibratedNF4(t *testing.T) {
	for options, want := range map[string]bool{
		`"calibration": "text"`:                   true,
		`"calibration-samples": 4`:                true,
		`"tune": 10`:                              true,
		`"samples": 4`:                            false,
		`"calibration": "text", "target-kl": 0.1`: false,
	} {
		if got, err := accept(`{"source": "a", "output": "b", "to": "nf4", ` + options + `}`); err != nil ||
			got.Calibrated != want {
			t.Errorf("%s gives calibrated=%t, %v", options, got.Calibrated, err)
		}
	}
}

func TestStringsThatJSONWouldAlterAreRefused(t *testing.T) {
	const latin1 = "caf\xe9"
	nf4 := Encoding{To: ToNF4}
	for flag, request := range map[string]interface{ Normalize() error }{
		"source":      &Convert{Source: latin1, Output: "b", Encoding: nf4},
		"output":      &Convert{Source: "a", Output: latin1, Encoding: nf4},
		"calibration": &Convert{Source: "a", Output: "b", Encoding: Encoding{To: ToAWQ, Calibration: latin1}},
		"skip":        &Convert{Source: "a", Output: "b", Encoding: Encoding{To: ToNF4, Skip: []string{latin1}}},
		"candidate":   &Validate{Source: "a", Candidate: latin1},
		"text":        &Validate{Source: "a", Candidate: "b", Checks: Checks{Text: latin1}},
	} {
		err := request.Normalize()
		if usage, found := errors.AsType[*UsageError](err); !found || usage.Flag != flag ||
			!strings.Contains(usage.Problem, `"caf\xe9"`) {
			t.Errorf("a bad %s gives %v", flag, err)
		}
	}
	// The name as raw bytes, as Python's json writes it, and as Go's does.
	for _, output := range []string{latin1, `caf\udce9`, `caf\ufffd`} {
		if got, err := accept(`{"source": "a", "to": "nf4", "output": "` + output + `"}`); err == nil {
			t.Errorf("%q is accepted as %q", output, got.Output)
		}
	}
	if _, err := accept(`{"source": "模型", "to": "nf4", "output": "café"}`); err != nil {
		t.Error(err)
	}
}

// A client normalizes a request and the workflow does so again, and the two must be equal for the client to attach.
func FuzzAcceptedRequestsAreStable(f *testing.F) {
	for _, to := range Targets {
		f.Add(`{"source": "a", "output": "b", "skip": ["mlp.*"], "max-shard-size": "1.5GB", "to": "` + to + `"}`)
	}
	f.Fuzz(func(t *testing.T, text string) {
		once, err := accept(text)
		if err != nil {
			return
		}
		first, _ := json.Marshal(once)
		twice, err := accept(string(first))
		if second, _ := json.Marshal(twice); err != nil || string(first) != string(second) {
			t.Errorf("%s becomes %s, %v", first, second, err)
		}
	})
}

func TestSkipPatternsMatchWholeComponents(t *testing.T) {
	for _, c := range []struct {
		pattern, name string
		want          bool
	}{
		{"layers.1", "model.layers.1.mlp.up_proj.weight", true},
		{"layers.1", "model.layers.10.mlp.up_proj.weight", false},
		{"mlp.gate", "model.layers.1.mlp.gate_proj.weight", false},
		{"layers.?.*_proj", "model.layers.1.mlp.gate_proj.weight", true},
		{"re:layers.1", "model.layers.10.mlp.up_proj.weight", true},
	} {
		if matcher, err := CompileSkip(c.pattern); err != nil || matcher.MatchString(c.name) != c.want {
			t.Errorf("%q against %s: want %t (%v)", c.pattern, c.name, c.want, err)
		}
	}
}

func TestDraftCannotLeaveItsWorkFolder(t *testing.T) {
	if err := (Draft{Plan: "ab12", Files: "cd34", Units: []Unit{{Attempt: "ef56"}, {}}}).Check(); err != nil {
		t.Error(err)
	}
	for _, draft := range []Draft{{Plan: "../x"}, {Plan: "a", Files: "b/c"}, {Plan: "a", Units: []Unit{{Attempt: ".."}}}} {
		if !IsRefusal(draft.Check()) {
			t.Errorf("%+v is accepted", draft)
		}
	}
}
