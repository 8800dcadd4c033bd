package job

import (
	"encoding/json"
	"errors"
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
		start + `"sample": 1}`: "request", start + `"samples": "many"}`: "request", start + `"seq-len": 8, "seq_len": 9}`: "request",
		start + `"max_shard_size": "large"}`: "request", start + `"samples": -1}`: "samples", start + `"device": "tpu"}`: "device",
		start + `"skip": ["re:("]}`: "skip", start + `"double_quant": false}`: "double-quant", start + `"validate": "weights", "max_kl": 1}`: "max-kl",
	} {
		_, err := accept(text)
		if usage, found := errors.AsType[*UsageError](err); !found || usage.Flag != flag {
			t.Errorf("%s gives %v, want a fault in %s", text, err, flag)
		}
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
