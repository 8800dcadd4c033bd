package chat

import (
	"context"
	"encoding/json"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/requant-project/requant/job"
)

const greeting = `[{"role":"user","content":"hi"}]`

// A shorter limit keeps the tests quick. It is set here because the child serves from init, which comes later.
var _ = func() bool { rendering.Time = 500 * time.Millisecond; return true }()

func render(ctx context.Context, t testing.TB, files map[string]string, messages, tools string) (string, error) {
	dir := t.TempDir()
	for name, content := range files {
		path := filepath.Join(dir, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(content), 0o644)); err != nil {
			t.Fatal(err)
		}
	}
	template, err := Open(ctx, dir)
	if err != nil {
		return "", err
	}
	defer template.Close()
	return template.Render(Conversation{Messages: json.RawMessage(messages), Tools: json.RawMessage(tools)})
}

func only(source string) map[string]string { return map[string]string{"chat_template.jinja": source} }

// The expected texts are those of Python's Jinja.
func TestLanguage(t *testing.T) {
	for source, want := range map[string]string{
		`{{ 'a' + ('b' if 0 else 'c' if 1 else 'd') + 'e' }}{{ 'f' if 0 }}`:                "ace",
		`{{ '' if messages is defined else x.y.z }}.`:                                      ".",
		`{% for n in [1, 2, 3,] if n != 2 %}{{ n }}{% endfor %}`:                           "13",
		`{{ '\\' "\"}}" '\d\u00e9\n' }}`:                                                   "\\\"}}\\d\u00e9\n",
		`{{ messages[-1].content }}{{ 'a'.split('b')[-1] }}{{ 1 in [-1] }}`:                "hiaFalse",
		`{{ 'a,b,c'.split(',', 1)[1] }}{{ '\n é\n'.lstrip('\n').rstrip() }}`:               "b,c é",
		`{{ {'z': [1, 2.5, true, none], 'a': '<é>',} | tojson }}`:                          `{"z": [1, 2.5, true, null], "a": "<é>"}`,
		`{{ {'z': [], 'a': [1]} | tojson(indent=1) }}`:                                     "{\n \"z\": [],\n \"a\": [\n  1\n ]\n}",
		`{% for key, _ in messages[0].items() %}{{ key }}{% endfor %}`:                     "rolecontent",
		"  {% generation %}\r\na{# 'b #}{% raw %}{{ 'c' }}{% endraw %}{% endgeneration %}": "a{{ 'c' }}",
		`{{ strftime_now('%d %b %Y') }}{{ x is false }}`:                                   "15 Jan 2025False",
	} {
		if got, err := render(t.Context(), t, only(source), greeting, "null"); got != want {
			t.Errorf("%s: got %q, %v", source, got, err)
		}
	}
}

func TestMessages(t *testing.T) {
	for messages, want := range map[string]string{
		`[{"from":"GPT","value":"a","weight":null}]`:                                             `[{"role": "assistant", "content": "a"}]`,
		`[{"role":"user","content":[{"type":"text","text":"a"},{"type":"image"},{"text":"b"}]}]`: `[{"role": "user", "content": "a\nb"}]`,
		`[{"role":"assistant","content":null,"tool_calls":[1]}]`:                                 `[{"role": "assistant", "tool_calls": [1], "content": ""}]`,
	} {
		if got, err := render(t.Context(), t, only("{{ messages | tojson }}"), messages, "[]"); got != want {
			t.Errorf("%s: got %s, %v", messages, got, err)
		}
	}
	for messages, cause := range map[string]string{`{}`: "not a list", `[1]`: "message 1 is not an object", `[{"role":"a","text":"b"}]`: "values only for ['role', 'text']"} {
		if _, err := render(t.Context(), t, only("a"), messages, "[]"); !job.IsRefusal(err) || !strings.Contains(err.Error(), cause) {
			t.Errorf("want a refusal with %q, got %v", cause, err)
		}
	}
}

func TestFindsTheTemplate(t *testing.T) {
	const named = `{"chat_template":[{"name":"tool_use","template":"tools"},{"name":"default","template":"plain"}]}`
	for _, test := range []struct {
		files       map[string]string
		tools, want string
	}{
		{map[string]string{configName: `{"chat_template":"{{bos_token}}{{eos_token}}","bos_token":"<","eos_token":{"content":">"}}`}, "null", "<>"},
		{map[string]string{configName: `{"chat_template":"{{bos_token}}"}`, "special_tokens_map.json": `{"bos_token":"<"}`}, "null", "<"},
		{map[string]string{configName: `{"model_max_length":Infinity,"chat_template":"NaN"}`}, "null", "NaN"},
		{map[string]string{configName: named}, `""`, "plain"},
		{map[string]string{configName: named}, `"[{}]"`, "tools"},
		{map[string]string{configName: named, "chat_template.jinja": "\uFEFFfile\r\n"}, "[{}]", "file"},
		{map[string]string{"chat_template.jinja": "file", "additional_chat_templates/tool_use.jinja": "tools"}, "[{}]", "tools"},
	} {
		if got, err := render(t.Context(), t, test.files, greeting, test.tools); got != test.want {
			t.Errorf("%v: got %q, %v", test, got, err)
		}
	}
	if _, err := render(t.Context(), t, nil, greeting, "null"); !errors.Is(err, ErrNoTemplate) || !job.IsRefusal(err) {
		t.Errorf("got %v", err)
	}
}

func TestTemplatesAreConfined(t *testing.T) {
	private := filepath.Join(t.TempDir(), "private")
	if err := os.WriteFile(private, []byte("text"), 0o644); err != nil {
		t.Fatal(err)
	}
	const forever = `{% for a in range(9999) %}{% for b in range(9999) %}{% for c in range(9999) %}{% endfor %}{% endfor %}{% endfor %}`
	for source, cause := range map[string]string{
		`{% include '` + private + `' %}`:                 "it fails",
		`{% extends '` + private + `' %}`:                 "cannot parse",
		forever:                                           "longer than the limit",
		`{{ 'ab' * 1000000000 }}`:                         "of memory",
		`{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}`: "limit",
		`{{ 1 % 0 }}`:                                     "divide by zero",
		`{{ raise_exception('roles must alternate') }}`:   `rejects the conversation: "roles must alternate"`,
		`{% if %}`:                                        "cannot parse",
		`{{ environment }}`:                               "no text",
	} {
		if _, err := render(t.Context(), t, only(source), greeting, "null"); !job.IsRefusal(err) || !strings.Contains(err.Error(), cause) {
			t.Errorf("%s: want a refusal with %q, got %v", source, cause, err)
		}
	}
	ctx, cancel := context.WithTimeout(t.Context(), 50*time.Millisecond)
	defer cancel()
	if _, err := render(ctx, t, only(forever), greeting, "null"); !errors.Is(err, context.DeadlineExceeded) {
		t.Errorf("got %v", err)
	}
}

func FuzzRender(f *testing.F) {
	f.Add(`{% for m in messages %}{{ m.role + ('\n' if loop.last else "") }}{{ m | tojson }}{% endfor %}`, greeting)
	f.Fuzz(func(t *testing.T, source, messages string) {
		if text, err := render(t.Context(), t, only(source), messages, "null"); text == "" && !job.IsRefusal(err) {
			t.Fatalf("got %v", err)
		}
	})
}
