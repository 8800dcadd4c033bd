package chat

import (
	"context"
	"encoding/json"
	"errors"
	"io/fs"
	"strings"

	"github.com/requant-project/requant/formats/internal/inputfile"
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
	Tokens           map[string]string // bos_token and its kin
}

// readSetup follows transformers: template files win over the templates in the tokenizer's config.
func readSetup(ctx context.Context, dir string) (*setup, error) {
	config := map[string]json.RawMessage{}
	for _, name := range []string{configName, "special_tokens_map.json"} {
		text, err := readIfPresent(ctx, storage.Join(dir, name), maxConfigBytes)
		if err != nil {
			return nil, err
		}
		if text == "" {
			continue
		}
		object := jsontext.Standard([]byte(text))
		if err := jsontext.CheckObject(object); err != nil {
			return nil, job.Refuse("%s: %w", storage.Join(dir, name), err)
		}
		for key, value := range jsontext.Members(object) {
			config[key] = value
		}
		if config["added_tokens_decoder"] != nil {
			break // a config this recent makes the map obsolete
		}
	}
	found := &setup{Tokens: specialTokens(config)}
	var defaultErr, toolErr error
	found.Default, defaultErr = readIfPresent(ctx, storage.Join(dir, "chat_template.jinja"), maxTemplateBytes)
	found.ToolUse, toolErr = readIfPresent(ctx, storage.Join(dir, "additional_chat_templates", "tool_use.jinja"), maxTemplateBytes)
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

func readIfPresent(ctx context.Context, path string, limit int64) (string, error) {
	text, err := inputfile.ReadText(ctx, path, limit)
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
