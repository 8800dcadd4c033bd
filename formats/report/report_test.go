package report

import (
	"encoding/json"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func TestCheckThatDidNotRunIsNull(t *testing.T) {
	data, err := (&Report{Version: Version, ForwardSkipped: "no tokenizer", GradientCheckSkipped: "no tokenizer"}).Marshal()
	var keys map[string]json.RawMessage
	if err != nil || json.Unmarshal(data, &keys) != nil {
		t.Fatalf("%v: %s", err, data)
	}
	for _, key := range []string{"tokens", "kl_mean", "kl_p99", "top1_agreement", "perplexity_source",
		"perplexity_candidate", "gradient_check"} {
		if string(keys[key]) != "null" {
			t.Errorf("%s is %q", key, keys[key])
		}
	}
	if parsed, err := Parse(data); err != nil || parsed.Forward != nil || parsed.GradientCheck != nil {
		t.Errorf("read back as %+v, %v", parsed, err)
	}
}

func TestNewerReportIsRefused(t *testing.T) {
	if _, err := Parse([]byte(`{"version": 99}`)); err == nil || !strings.Contains(err.Error(), "version 99") {
		t.Errorf("got %v", err)
	}
}

func TestTableRoundTrip(t *testing.T) {
	for _, rows := range [][]Tensor{nil,
		{{"a.weight", "bf16", "nf4", 1 << 40, 5, 0.09, 1e-3, true}, {"é<b>", "i64", "i64", 0, 0, 0, 0, false}}} {
		data, err := MarshalTable(rows)
		if err != nil {
			t.Fatal(err)
		}
		if got, err := ParseTable(data); err != nil || !cmp.Equal(got, rows) {
			t.Errorf("got %v, %v, want %v", got, err, rows)
		}
		if _, err := ParseTable(data[:len(data)/2]); err == nil {
			t.Error("half a table was read")
		}
	}
}
