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
	template, err := Open(ctx, dir, map[string]string{"bos_token": "<", "eos_token": ">"})
	if err != nil {
		return "", err
	}
	defer template.Close()
	return template.Render(Conversation{Messages: json.RawMessage(messages), Tools: json.RawMessage(tools)})
}

func only(source string) map[string]string { return map[string]string{"chat_template.jinja": source} }

func TestVariables(t *testing.T) {
	const source = `{{ strftime_now('%d %b %Y') }} {{ tools }} {{ documents }} {{ add_generation_prompt }}`
	if got, err := render(t.Context(), t, only(source), greeting, "[]"); got != "15 Jan 2025 None None False" {
		t.Errorf("got %q, %v", got, err)
	}
}

func TestMessages(t *testing.T) {
	const (
		dump      = "{{ messages | tojson }}"
		onlyUsers = `{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}`
		parts     = `[{"role":"user","content":[{"type":"text","text":"a"},{"type":"image"},{"text":"b"}]}]`
		call      = `[{"role":"assistant","content":null,"name":null,"tool_calls":[{"function":{"arguments":"{\"a\": 1}"}}]}]`
	)
	for _, test := range []struct{ source, messages, want string }{
		{dump, `[{"from":"GPT","value":"a","weight":null}]`, `[{"role": "assistant", "content": "a"}]`},
		{dump, `["{\"role\":\"user\",\"content\":\"[1]\"}"]`, `[{"role": "user", "content": "[1]"}]`},
		{dump, `[{"role":"a","reasoning":"b"}]`,
			`[{"thinking": "b", "role": "a", "reasoning": "b", "reasoning_content": "b"}]`},
		{onlyUsers, parts, "a\nb"},
		{`{{ messages[0].content | map(attribute='text') | join }}`, parts, "ab"},
		{onlyUsers, `[{"role":"Human","content":"a"}]`, "a"},
		{`{{ messages[0].role + messages[0].content }}`, `[{"role":"observation","content":"!"}]`, "observation!"},
		{`{{ messages[0].content is none }} {{ 'name' in messages[0] }}`, call, "True True"},
		{`{{ messages[0].content + '-' }}{{ messages[0].tool_calls[0].function.arguments | items | list }}`, call,
			"-[('a', 1)]"},
	} {
		if got, err := render(t.Context(), t, only(test.source), test.messages, "[]"); got != test.want {
			t.Errorf("%s of %s: got %s, %v", test.source, test.messages, got, err)
		}
	}
	for messages, cause := range map[string]string{`{}`: "not a list", `[1]`: "message 1 is not an object",
		`[{"role":"a","text":"b"}]`: `has only ["role" "text"]`} {
		if _, err := render(t.Context(), t, only("a"), messages, "[]"); !job.IsRefusal(err) ||
			!strings.Contains(err.Error(), cause) {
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
		{map[string]string{configName: `{"chat_template":"{{bos_token}}{{eos_token}}"}`}, "null", "<>"},
		{map[string]string{configName: `{"chat_template":null}`, "chat_template.json": `{"chat_template":"a"}`}, "null", "a"},
		{map[string]string{configName: `{"model_max_length":Infinity,"chat_template":"NaN"}`}, "null", "NaN"},
		{map[string]string{configName: named}, `""`, "plain"},
		{map[string]string{configName: named}, `"[{}]"`, "tools"},
		{map[string]string{configName: named, "chat_template.jinja": "\uFEFFfile\r\n"}, "[{}]", "file"},
		{map[string]string{"chat_template.jinja": "file", "additional_chat_templates/tool_use.jinja": "tools"}, "[{}]",
			"tools"},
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
		`{% include '` + private + `' %}`:                 "not supported",
		`{% extends '` + private + `' %}`:                 "cannot parse",
		forever:                                           "longer than the limit",
		`{{ 'ab' * 1000000000 }}`:                         "of memory",
		`{% macro m() %}{{ m() }}{% endmacro %}{{ m() }}`: "limit",
		`{{ 1 % 0 }}`:                                     "division by zero",
		`{{ raise_exception('roles must alternate') }}`:   `rejects the conversation: "roles must alternate"`,
		`{{ [] | groupby if tools is none }}`:             `the filter "groupby" is not supported`,
		`{% if %}`:                                        "cannot parse",
		`{{ environment }}`:                               "no text",
	} {
		if _, err := render(t.Context(), t, only(source), greeting, "null"); !job.IsRefusal(err) ||
			!strings.Contains(err.Error(), cause) {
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
