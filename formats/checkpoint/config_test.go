package checkpoint

import (
	"bytes"
	"math"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/job"
)

// pythonConfig is laid out as json.dumps(indent=2) does it.
const pythonConfig = `{
  "zeta": 1e-05,
  "big": 1000000000000000019884624838656,
  "limits": [
    0.0,
    Infinity
  ],
  "floor": -Infinity,
  "text": "NaN <\u00e9>: {\"a\", [",
  "nested": {
    "empty": {},
    "none": [],
    "missing": NaN,
    "size": 3
  },
  "nothing": null
}
`

func mustParse(t *testing.T, text string) *Config {
	t.Helper()
	config, err := ParseConfig([]byte(text))
	must(t, err)
	return config
}

func TestConfigKeepsItsText(t *testing.T) {
	config := mustParse(t, pythonConfig)
	changed := config.Clone()
	must(t, changed.Set("zeta", "<s>"))
	must(t, changed.Set("added", mustParse(t, `{"b":NaN,"a":[]}`)))
	for _, key := range config.Keys()[1:] {
		changed.Delete(key)
	}
	if got := string(config.Bytes()); got != pythonConfig {
		t.Errorf("got\n%s", got)
	}
	if got := string(changed.Bytes()); got != "{\n  \"zeta\": \"<s>\",\n  \"added\": {\n    \"b\": NaN,\n    \"a\": []\n  }\n}\n" {
		t.Errorf("got\n%s", got)
	}
}

func TestConfigGet(t *testing.T) {
	config := mustParse(t, pythonConfig)
	var (
		number float64
		nested struct{ Size int }
	)
	if found, err := config.Get("floor", &number); !found || err != nil || !math.IsInf(number, -1) {
		t.Errorf("floor: %v, %v, %v", number, found, err)
	}
	if found, err := config.Get("nested", &nested); !found || err != nil || nested.Size != 3 {
		t.Errorf("nested: %v, %v, %v", nested, found, err)
	}
	for _, key := range []string{"nothing", "absent"} {
		if found, err := config.Get(key, &number); found || err != nil {
			t.Errorf("%s: %v, %v", key, found, err)
		}
	}
	for value, cause := range map[string]string{
		`{"size":256.0}`: "size must be a whole number, not 256.0", `{"size":"3"}`: "size must be a whole number, not a string",
		`{"size":NaN}`: "not NaN or Infinity", `7`: "it must be an object, not a number",
	} {
		var sized struct {
			Size int `json:"size"`
		}
		if _, err := mustParse(t, `{"a":`+value+`}`).Get("a", &sized); !job.IsRefusal(err) ||
			!strings.HasSuffix(err.Error(), cause) {
			t.Errorf("%s: want a refusal with %q, got %v", value, cause, err)
		}
	}
}

func TestConfigDiff(t *testing.T) {
	ours := mustParse(t, `{"eps":1e-05,"theta":10000,"o":{"a":"\u0041","b":NaN},"null":null,"big":9007199254740993,"kind":1,"list":[1,2],"gone":0}`)
	theirs := mustParse(t, `{"new":false,"o":{"b":NaN,"a":"A"},"theta":1,"theta":1e4,"eps":0.00001,"big":9007199254740992,"kind":"1","list":[2,1]}`)
	if got, want := ours.Diff(theirs), []string{"big", "kind", "list", "gone", "new"}; !slices.Equal(got, want) {
		t.Errorf("got %v, want %v", got, want)
	}
}

func FuzzParseConfig(f *testing.F) {
	f.Add([]byte(pythonConfig))
	f.Add([]byte(`{"a":1e999,"a":-NaN}`))
	f.Fuzz(func(t *testing.T, text []byte) {
		config, err := ParseConfig(text)
		if err != nil {
			return
		}
		again, err := ParseConfig(config.Bytes())
		if err != nil || len(config.Diff(again)) > 0 || !bytes.Equal(again.Bytes(), config.Bytes()) {
			t.Errorf("rewriting changed it: %v\n%s", err, config.Bytes())
		}
	})
}
