// Package chat renders conversations with a model's own chat template, as transformers' apply_chat_template does.
// A template is a program from a stranger, so it runs in a child process with limits, and can name no file.
package chat

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"strings"
	"time"

	"github.com/requant-project/requant/formats/internal/child"
	"github.com/requant-project/requant/formats/internal/inputfile"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
)

const (
	maxTemplateBytes = 1 << 20
	maxConfigBytes   = 64 << 20
	configName       = "tokenizer_config.json"
)

// ErrNoTemplate marks a model without a chat template.
var ErrNoTemplate = errors.New("the model has no chat template")

var rendering = child.Task{Name: "chat", Run: serve, Memory: 512 << 20, Time: 3 * time.Second}

func init() { rendering.Serve() }

// request goes to the child, which answers with a JSON string. Only the first holds the setup.
type request struct {
	Setup *setup
	Conversation
}

type setup struct {
	Default, ToolUse string
	Tokens           map[string]string // bos_token and its kin
}

// Conversation is one row of a chat data set.
type Conversation struct {
	// Messages is a JSON list of objects with role and content, or with ShareGPT's from and value.
	Messages json.RawMessage
	// Tools, which may be nil, is a JSON list of the tools on offer.
	Tools json.RawMessage
}

// Template renders conversations, one at a time.
type Template struct {
	process  *child.Process
	requests *os.File
	replies  *json.Decoder
	setup    *setup // until it is sent
}

// Open loads the template of the model in dir. The caller closes it.
func Open(ctx context.Context, dir string) (*Template, error) {
	setup, err := readSetup(dir)
	if err != nil {
		return nil, err
	}
	input, requests, err := os.Pipe()
	if err != nil {
		return nil, err
	}
	defer input.Close()
	process, err := rendering.Start(ctx, input)
	if err != nil {
		return nil, errors.Join(err, requests.Close())
	}
	return &Template{process: process, requests: requests, replies: json.NewDecoder(process), setup: setup}, nil
}

// Render returns the text of a whole conversation, without a prompt for a further turn.
func (t *Template) Render(conversation Conversation) (string, error) {
	request, err := json.Marshal(request{Setup: t.setup, Conversation: conversation})
	if err != nil {
		return "", job.Refuse("the conversation is not JSON: %w", err)
	}
	t.setup = nil
	_, _ = t.requests.Write(request) // fails only if the child has ended, and its reply says why
	var text string
	if err := t.replies.Decode(&text); err != nil {
		return "", fmt.Errorf("the model's chat template: %w", err)
	}
	return text, nil
}

// Close ends the template's process.
func (t *Template) Close() {
	t.process.Close()
	t.requests.Close()
}

// serve is the child's side of Render.
func serve(input *os.File, output io.Writer) error {
	requests, replies := json.NewDecoder(input), json.NewEncoder(output)
	var engine *engine
	for requests.More() {
		var next request
		if err := requests.Decode(&next); err != nil {
			return err
		}
		if next.Setup != nil {
			engine = newEngine(*next.Setup)
		}
		text, err := engine.render(next.Conversation)
		if err != nil {
			return err
		}
		if err := replies.Encode(text); err != nil {
			return err
		}
	}
	return nil
}

// readSetup follows transformers: template files win over the templates in the tokenizer's config.
func readSetup(dir string) (*setup, error) {
	config := map[string]json.RawMessage{}
	for _, name := range []string{configName, "special_tokens_map.json"} {
		text, err := readIfPresent(storage.Join(dir, name), maxConfigBytes)
		if err != nil {
			return nil, err
		}
		if text != "" && json.Unmarshal([]byte(text), &config) != nil {
			return nil, job.Refuse("%s: not a JSON object", storage.Join(dir, name))
		}
		if config["added_tokens_decoder"] != nil {
			break // a config this recent makes the map obsolete
		}
	}
	found := &setup{Tokens: specialTokens(config)}
	var defaultErr, toolErr error
	found.Default, defaultErr = readIfPresent(storage.Join(dir, "chat_template.jinja"), maxTemplateBytes)
	found.ToolUse, toolErr = readIfPresent(storage.Join(dir, "additional_chat_templates", "tool_use.jinja"), maxTemplateBytes)
	if err := errors.Join(defaultErr, toolErr); err != nil {
		return nil, err
	}
	if found.Default != "" {
		return found, nil
	}
	var named []struct{ Name, Template string }
	if raw := config["chat_template"]; raw != nil && json.Unmarshal(raw, &found.Default) != nil && json.Unmarshal(raw, &named) != nil {
		return nil, job.Refuse("%s: chat_template is neither a string nor a list of named templates", storage.Join(dir, configName))
	}
	for _, entry := range named {
		switch entry.Name {
		case "default":
			found.Default = entry.Template
		case "tool_use":
			found.ToolUse = entry.Template
		}
	}
	if found.Default == "" {
		return nil, job.Refuse("%w in chat_template.jinja, nor a default one in %s", ErrNoTemplate, configName)
	}
	return found, nil
}

func readIfPresent(path string, limit int64) (string, error) {
	text, err := inputfile.ReadText(path, limit)
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	return string(text), err
}

// specialTokens collects the *_token entries, each of which is a string or an object with the string as its content.
func specialTokens(config map[string]json.RawMessage) map[string]string {
	tokens := map[string]string{}
	for name, raw := range config {
		var token struct{ Content string }
		if strings.HasSuffix(name, "_token") && (json.Unmarshal(raw, &token.Content) == nil || json.Unmarshal(raw, &token) == nil) {
			tokens[name] = token.Content
		}
	}
	return tokens
}
