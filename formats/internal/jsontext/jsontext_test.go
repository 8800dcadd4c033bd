package jsontext

import (
	"bytes"
	"encoding/json"
	"maps"
	"testing"
)

// FuzzMembers holds the scanner against encoding/json.
func FuzzMembers(f *testing.F) {
	for _, seed := range []string{`{}`, ` {"a" : [1, {"b":"]\\"}, []] ,"\u00e9\"":null,"":-1e5,"a":{}} `, `{"a":"\`, `[1]`, "{\n\"a\":,}"} {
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
