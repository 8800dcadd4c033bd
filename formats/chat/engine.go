package chat

import (
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/ncruces/go-strftime"
	"github.com/nikolalohinski/gonja/v2/builtins"
	"github.com/nikolalohinski/gonja/v2/config"
	"github.com/nikolalohinski/gonja/v2/exec"
	"github.com/nikolalohinski/gonja/v2/loaders"
)

// today is fixed, so that a template that prints the date gives the same tokens on every run.
var today = time.Date(2025, time.January, 15, 12, 0, 0, 0, time.UTC)

// engine holds a model's templates. It exists only in the child, where it may change gonja's global tables.
type engine struct {
	tokens            map[string]string
	standard, toolUse func() (*exec.Template, error)
}

func newEngine(setup setup) *engine {
	environment := &exec.Environment{
		Context:           builtins.GlobalFunctions,
		Filters:           builtins.Filters.Update(pythonFilters()),
		Tests:             builtins.Tests.Update(pythonTests()),
		ControlStructures: builtins.ControlStructures,
		Methods:           pythonMethods(),
	}
	lazily := func(source string) func() (*exec.Template, error) {
		return sync.OnceValues(func() (*exec.Template, error) { return compile(source, environment) })
	}
	e := &engine{tokens: setup.Tokens, standard: lazily(setup.Default)}
	if e.toolUse = e.standard; setup.ToolUse != "" {
		e.toolUse = lazily(setup.ToolUse)
	}
	return e
}

func compile(source string, environment *exec.Environment) (*exec.Template, error) {
	const name = "/template"
	source, literals := translate(source)
	own := *environment
	own.Context = environment.Context.Inherit().Update(exec.NewContext(literals))
	settings := config.New()
	settings.TrimBlocks, settings.LeftStripBlocks = true, true
	template, err := exec.NewTemplate(name, settings, loaders.MustNewMemoryLoader(map[string]string{name: source}), &own)
	if err != nil {
		return nil, fmt.Errorf("cannot parse it: %w", errors.Unwrap(err)) // the outer error quotes the whole source
	}
	return template, nil
}

func (e *engine) render(conversation Conversation) (string, error) {
	messages, err := parseMessages(conversation.Messages)
	if err != nil {
		return "", err
	}
	tools, err := parseTools(conversation.Tools)
	if err != nil {
		return "", err
	}
	load := e.standard
	if tools != nil {
		load = e.toolUse
	}
	template, err := load()
	if err != nil {
		return "", err
	}
	var raised error
	variables := map[string]any{
		"messages": messages, "tools": tools, "add_generation_prompt": false,
		"strftime_now": func(format string) string { return strftime.Format(format, today) },
		"raise_exception": func(message string) (string, error) {
			raised = fmt.Errorf("it rejects the conversation: %q", message)
			return "", raised
		},
	}
	for name, token := range e.tokens {
		variables[name] = token
	}
	text, err := template.ExecuteToString(exec.NewContext(variables))
	switch {
	case raised != nil:
		return "", raised
	case err != nil:
		return "", fmt.Errorf("it fails: %s", innermost(err))
	case strings.TrimSpace(text) == "":
		return "", errors.New("it gives no text for the conversation")
	}
	return text, nil
}

// innermost keeps the end of gonja's errors, which name every enclosing statement before the cause.
func innermost(err error) string {
	const maxRunes = 300
	text := strings.Join(strings.Fields(err.Error()), " ")
	runes := []rune(text[max(0, strings.LastIndex(text, "at line ")):])
	return string(runes[max(0, len(runes)-maxRunes):])
}
