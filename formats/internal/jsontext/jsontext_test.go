package jsontext

import (
	"bytes"
	"encoding/json"
	"maps"
	"strings"
	"testing"
	"testing/iotest"
)

var seeds = []string{
	`{}`, ` {"a" : [1, {"b":"]\\"}, []] ,"\u00e9\"":null,"":-1e5,"a":{}} `, `{"a":"\`, `[1]`, "{\n\"a\":,}",
	``, `{}{}`, `{} x`, `{"a":1,}`, `{"a":1]`, `{"\ud800":1}`, "{\"\xff\":1}",
}

// FuzzMembers compares Members with encoding/json.
func FuzzMembers(f *testing.F) {
	for _, seed := range seeds {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		if CheckObject(text) != nil {
			return
		}
		var want map[string]json.RawMessage
		if err := json.Unmarshal(text, &want); err != nil {
			t.Fatal(err)
		}
		same := func(a []byte, b json.RawMessage) bool { return bytes.Equal(a, b) }
		if got := maps.Collect(Members(text)); !maps.EqualFunc(got, want, same) {
			t.Errorf("got %q, want %q", got, want)
		}
	})
}

// FuzzReader compares the verdict of a single pass with encoding/json's, and its members with those of Members.
func FuzzReader(f *testing.F) {
	for _, seed := range seeds {
		f.Add([]byte(seed))
	}
	f.Fuzz(func(t *testing.T, text []byte) {
		reader, got := NewReader(text), map[string][]byte{}
		for key := range reader.Members() {
			got[string(key)] = reader.Value()
		}
		err := reader.Finish()
		if err != nil && CheckObject(text) == nil && !strings.Contains(err.Error(), "surrogate") {
			t.Errorf("refused valid JSON: %v", err)
		}
		if err == nil && (CheckObject(text) != nil || !maps.EqualFunc(got, maps.Collect(Members(text)), bytes.Equal)) {
			t.Errorf("read %q", got)
		}
		if unread := NewReader(text).Finish(); (unread == nil) != (CheckObject(text) == nil) {
			t.Errorf("without reading, got %v", unread)
		}
	})
}

func TestReplaceNonFinite(t *testing.T) {
	const text = `["NaN\" NaN\\",NaN,-Infinity,-1,"é"] Infinity`
	const want = `["NaN\" NaN\\", null , null ,-1,"é"]  null `
	replaced := ReplaceNonFinite(iotest.OneByteReader(strings.NewReader(text)), "null")
	if err := iotest.TestReader(replaced, []byte(want)); err != nil {
		t.Error(err)
	}
	for _, malformed := range []string{`[-NaN]`, `[1NaN]`, `[Infinity1]`} {
		if json.Valid(Standard([]byte(malformed))) {
			t.Errorf("%s became valid", malformed)
		}
	}
}

func TestIndentMatchesPython(t *testing.T) {
	const text = `{"b":[NaN,-Infinity,1.0,[],{}],"a":{"c":Infinity,"é":"\u00e9"}}`
	const want = `{
  "b": [
    NaN,
    -Infinity,
    1.0,
    [],
    {}
  ],
  "a": {
    "c": Infinity,
    "é": "\u00e9"
  }
}
`
	if got := Indent([]byte(text)); string(got) != want {
		t.Errorf("got %s", got)
	}
}
