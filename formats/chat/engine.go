package chat

import (
	"cmp"
	"errors"
	"fmt"
	"strings"
	"sync"
	"time"

	"github.com/ncruces/go-strftime"

	"github.com/requant-project/requant/formats/internal/jinja"
)

// today is fixed, so that a template that prints the date gives the same tokens on every run.
var today = time.Date(2025, time.January, 15, 12, 0, 0, 0, time.UTC)

var functions = map[string]jinja.Function{
	"strftime_now": func(a jinja.Arguments) any { return strftime.Format(a.Text(), today) },
	"raise_exception": func(a jinja.Arguments) any {
		jinja.Fail(fmt.Errorf("it rejects the conversation: %q", a.Text()))
		return nil
	},
}

// engine holds a model's templates. It exists only in the child.
type engine struct {
	tokens            map[string]string
	standard, toolUse func() (*jinja.Template, error)
	shown             map[string]bool // caches the results of shows
}

func newEngine(setup setup) *engine {
	lazily := func(source string) func() (*jinja.Template, error) {
		return sync.OnceValues(func() (*jinja.Template, error) { return jinja.Parse(source) })
	}
	return &engine{
		tokens: setup.Tokens, standard: lazily(setup.Default), toolUse: lazily(cmp.Or(setup.ToolUse, setup.Default)),
		shown: map[string]bool{},
	}
}

// render gives transformers' text. Where transformers would fail, it tries again after tidyMessages.
func (e *engine) render(conversation Conversation) (string, error) {
	variables, err := e.variables(conversation)
	if err != nil {
		return "", err
	}
	text, err := e.run(variables)
	if err == nil || errors.Is(err, jinja.ErrUnsupported) {
		return text, err
	}
	variables["messages"], variables["tools"] = tidyMessages(variables["messages"]), withoutNulls(variables["tools"])
	if text, tidyErr := e.run(variables); tidyErr == nil {
		return text, nil
	}
	return "", err
}

func (e *engine) variables(conversation Conversation) (map[string]any, error) {
	messages, err := e.parseMessages(conversation.Messages)
	if err != nil {
		return nil, err
	}
	tools, err := parseTools(conversation.Tools)
	if err != nil {
		return nil, err
	}
	variables := map[string]any{
		"messages": messages, "tools": tools, "documents": nil,
		"add_generation_prompt": conversation.AddGenerationPrompt,
	}
	for name, function := range functions {
		variables[name] = function
	}
	for name, token := range e.tokens {
		variables[name] = token
	}
	options, _ := decode(conversation.Options).(*jinja.Dict)
	for name, value := range options.All() {
		if value != nil { // in a table, an option that only other rows set is null
			variables[fmt.Sprint(name)] = value
		}
	}
	return variables, nil
}

func (e *engine) run(variables map[string]any) (string, error) {
	load := e.standard
	if variables["tools"] != nil {
		load = e.toolUse
	}
	template, err := load()
	if err != nil {
		return "", fmt.Errorf("cannot parse it: %w", err)
	}
	text, err := template.Render(variables)
	if err == nil && strings.TrimSpace(text) == "" {
		return "", errors.New("it gives no text for the conversation")
	}
	return text, err
}

// probeText has a tab, which would come out escaped if a template printed the list that holds it.
const probeText = "probe\ttext"

// shows reports whether the template prints probeText for the messages, which are a JSON list.
func (e *engine) shows(messages string) bool {
	if answer, isKnown := e.shown[messages]; isKnown {
		return answer
	}
	e.shown[messages] = true // so that the messages reach the template as they are
	text, _ := e.render(Conversation{Messages: []byte(messages)})
	e.shown[messages] = strings.Contains(text, probeText)
	return e.shown[messages]
}

// knowsParts reports whether the template reads a content that is a list of typed parts.
func (e *engine) knowsParts() bool {
	return e.shows(fmt.Sprintf(`[{"role": "user", "content": [{"type": "text", "text": %q}]}]`, probeText))
}

// knowsRole reports whether the template prints the messages of a role.
func (e *engine) knowsRole(role string) bool {
	return e.shows(fmt.Sprintf(`[{"role": %q, "content": %q}]`, role, probeText))
}
