package chat

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"

	"github.com/requant-project/requant/formats/internal/jsontext"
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

// setup is what a model's folder says about rendering.
type setup struct {
	Default, ToolUse string
	Tokens           map[string]string // the special tokens, by names such as bos_token
}

// readTemplates follows transformers: template files win over the templates in the tokenizer's config.
// chat_template.json, which only processors read there, comes last.
func (s *setup) readTemplates(ctx context.Context, dir string) error {
	for _, file := range []struct {
		name     string
		template *string
	}{
		{"chat_template.jinja", &s.Default},
		{"additional_chat_templates/default.jinja", &s.Default},
		{"additional_chat_templates/tool_use.jinja", &s.ToolUse},
	} {
		text, err := readIfPresent(ctx, storage.Join(dir, file.name), maxTemplateBytes)
		if err != nil {
			return err
		}
		if text != nil {
			*file.template = string(text)
		}
	}
	for _, name := range []string{configName, "chat_template.json"} {
		if s.Default != "" {
			return nil
		}
		if err := s.readConfig(ctx, storage.Join(dir, name)); err != nil {
			return err
		}
	}
	if s.Default == "" {
		return job.Refuse("%w in chat_template.jinja, nor a default one in %s", ErrNoTemplate, configName)
	}
	return nil
}

// readConfig takes the chat_template of a JSON file: one template, a list of named ones, or an object of them.
func (s *setup) readConfig(ctx context.Context, path string) error {
	text, err := readIfPresent(ctx, path, maxConfigBytes)
	if text == nil {
		return err
	}
	var config struct {
		Template json.RawMessage `json:"chat_template"`
	}
	if _, err := jsontext.DecodeObject(text, &config); err != nil {
		return job.Refuse("%s: %w", path, err)
	}
	if config.Template == nil || json.Unmarshal(config.Template, &s.Default) == nil {
		return nil
	}
	byName := map[string]string{}
	var list []struct{ Name, Template string }
	if json.Unmarshal(config.Template, &byName) != nil && json.Unmarshal(config.Template, &list) != nil {
		return job.Refuse("%s: chat_template is neither a string nor a list of named templates", path)
	}
	for _, entry := range list {
		byName[entry.Name] = entry.Template
	}
	s.Default, s.ToolUse = byName["default"], byName["tool_use"]
	return nil
}

func readIfPresent(ctx context.Context, path string, limit int64) ([]byte, error) {
	text, err := storage.ReadText(ctx, storage.Any{}, path, limit)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	return text, err
}

// Source returns the text of the default template of the model in dir.
func Source(ctx context.Context, dir string) (string, error) {
	var found setup
	err := found.readTemplates(ctx, dir)
	return found.Default, err
}
