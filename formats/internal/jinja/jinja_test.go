package jinja

import (
	"encoding/json"
	"os"
	"strings"
	"testing"
)

func render(source string) (string, error) {
	template, err := Parse(source)
	if err != nil {
		return "", err
	}
	return template.Render(nil)
}

// readGoldens returns what peers/goldens/jinja.py wrote: the text of each template, or nil if it fails.
func readGoldens(t testing.TB) (goldens map[string]*string) {
	content, err := os.ReadFile("testdata/goldens.json")
	if err == nil {
		err = json.Unmarshal(content, &goldens)
	}
	if err != nil || len(goldens) == 0 {
		t.Fatalf("no goldens: %v", err)
	}
	return goldens
}

func TestMatchesTransformers(t *testing.T) {
	for source, want := range readGoldens(t) {
		got, err := render(source)
		if want == nil && err == nil {
			t.Errorf("%s: got %q, want an error", source, got)
		}
		if want != nil && (err != nil || got != *want) {
			t.Errorf("%s: got %q, %v, want %q", source, got, err, *want)
		}
	}
}

func TestErrorsNameTheLineAndTheCause(t *testing.T) {
	for source, want := range map[string]string{
		"a\n{% if 1 %}\n{{ tools.name }}{% endif %}": "line 3: cannot look up 'name' in tools, which is undefined",
		"\n{{ 'a' + none }}":                         "line 2: cannot apply + to 'a' and None",
		"\n\n{% include 'a' %}":                      `line 3: the tag "include" is misplaced or not supported`,
		"{% for a in b %}\n{{ a }}":                  "line 2: the template ends before its endfor",
	} {
		if _, err := render(source); err == nil || err.Error() != want {
			t.Errorf("%q: got %v", source, err)
		}
	}
}

// A template that is cut anywhere gives text or an error, and never a panic.
func TestEveryPrefix(t *testing.T) {
	for source := range readGoldens(t) {
		for end := range len(source) {
			if _, err := render(source[:end]); err != nil && !strings.HasPrefix(err.Error(), "line ") {
				t.Errorf("%q: got %v", source[:end], err)
			}
		}
	}
}
