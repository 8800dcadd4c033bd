// Package chat renders conversations with a model's own chat template, as transformers' apply_chat_template does.
// A template is untrusted code, so it runs in a child process with limits, and cannot open files.
package chat

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/requant-project/requant/formats/internal/child"
	"github.com/requant-project/requant/job"
)

var rendering = child.Task{Name: "chat", Run: serve, Memory: 512 << 20, Time: 3 * time.Second}

func init() { rendering.Serve() }

// request goes to the child, which answers with a JSON string. Only the first holds the setup.
type request struct {
	Setup *setup
	Conversation
}

// Conversation is one row of a chat data set.
type Conversation struct {
	// Messages is a JSON list of objects with role and content, or with ShareGPT's from and value.
	Messages json.RawMessage
	// Tools, which may be nil, is a JSON list of the available tools.
	Tools json.RawMessage
	// Options, which may be nil, is a JSON object of further variables for the template, such as enable_thinking.
	Options json.RawMessage
	// AddGenerationPrompt ends the text with the start of the assistant's turn.
	AddGenerationPrompt bool
}

// Template renders conversations, one at a time.
type Template struct {
	process  *child.Process
	requests *os.File
	replies  *json.Decoder
	setup    *setup // until it is sent
}

// Open loads the template of the model in dir, whose tokenizer has the special tokens. The caller closes it.
func Open(ctx context.Context, dir string, specialTokens map[string]string) (*Template, error) {
	setup := &setup{Tokens: specialTokens}
	if err := setup.readTemplates(ctx, dir); err != nil {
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

// Render returns the text of a conversation.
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
