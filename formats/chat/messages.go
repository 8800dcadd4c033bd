package chat

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/requant-project/requant/formats/internal/jinja"
)

var shareGPTRoles = map[string]string{
	"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bing": "assistant", "bard": "assistant",
	"observation": "tool",
}

var (
	reasoningFields = []string{"reasoning_content", "thinking", "reasoning"}
	// payloadFields can stand in for a message's content.
	payloadFields = append([]string{"tool_calls", "function_call", "tool_responses"}, reasoningFields...)
)

// decode returns nil for JSON that is absent.
func decode(raw json.RawMessage) any {
	value, _ := jinja.FromJSON(raw)
	return unpackJSON(value)
}

// unpackJSON decodes a string that holds a JSON list or object, which is how tables often store one.
func unpackJSON(value any) any {
	if text, isText := value.(string); isText && strings.IndexAny(strings.TrimSpace(text), "[{") == 0 {
		if unpacked, err := jinja.FromJSON([]byte(text)); err == nil {
			return unpacked
		}
	}
	return value
}

// field returns nil for a field that is null or absent, and for anything but an object.
func field(object any, name string) any {
	dict, _ := object.(*jinja.Dict)
	value, _ := dict.Get(name)
	return value
}

func (e *engine) parseMessages(raw json.RawMessage) ([]any, error) {
	messages, isList := decode(raw).([]any)
	if !isList {
		return nil, errors.New("the conversation is not a list of messages")
	}
	for i, item := range messages {
		message, isObject := unpackJSON(item).(*jinja.Dict)
		if !isObject {
			return nil, fmt.Errorf("message %d is not an object", i+1)
		}
		if field(message, "role") == nil && field(message, "from") != nil {
			message = fromShareGPT(message)
		}
		role, hasRole := field(message, "role").(string)
		if !hasRole || !hasPayload(message) {
			return nil, fmt.Errorf("message %d needs a role and a content (or from and value), but has only %.30q",
				i+1, message.Keys())
		}
		// A template that does not know "Human", or a list of parts, would silently leave the text out.
		if standard := standardRole(role); standard != role && !e.knowsRole(role) {
			message.Set("role", standard)
		}
		if parts, isList := field(message, "content").([]any); isList && areTyped(parts) && !e.knowsParts() {
			message.Set("content", joinParts(parts))
		}
		messages[i] = withReasoningAliases(message)
	}
	return messages, nil
}

func hasPayload(message *jinja.Dict) bool {
	_, hasContent := message.Get("content")
	return hasContent || slices.ContainsFunc(payloadFields, func(name string) bool {
		return field(message, name) != nil
	})
}

func standardRole(role string) string {
	role = strings.ToLower(strings.TrimSpace(role))
	return cmp.Or(shareGPTRoles[role], role)
}

func fromShareGPT(message *jinja.Dict) *jinja.Dict {
	renamed := &jinja.Dict{}
	for name, value := range message.All() {
		switch {
		case value == nil:
		case name == "from":
			renamed.Set("role", standardRole(fmt.Sprint(value)))
		case name == "value":
			renamed.Set("content", value)
		default:
			renamed.Set(name, value)
		}
	}
	return renamed
}

// withReasoningAliases offers a message's reasoning under both of the names that templates use, as transformers does.
func withReasoningAliases(message *jinja.Dict) *jinja.Dict {
	first := slices.IndexFunc(reasoningFields, func(name string) bool { return field(message, name) != nil })
	if first < 0 {
		return message
	}
	reasoning := field(message, reasoningFields[first])
	aliased := &jinja.Dict{}
	aliased.Set("thinking", reasoning)
	for name, value := range message.All() {
		aliased.Set(name, value)
	}
	aliased.Set("reasoning_content", reasoning)
	return aliased
}

// areTyped reports whether a list holds content parts, as opposed to a tool's result that happens to be a list.
func areTyped(parts []any) bool {
	return slices.ContainsFunc(parts, func(part any) bool {
		return field(part, "text") != nil || field(part, "type") == "image"
	})
}

func joinParts(parts []any) string {
	var texts []string
	for _, part := range parts {
		if text, isText := field(part, "text").(string); isText {
			texts = append(texts, text)
		}
	}
	return strings.Join(texts, "\n")
}

// parseTools returns nil or a list that is not empty: some templates announce tools even for an empty one.
func parseTools(raw json.RawMessage) (any, error) {
	value := decode(raw)
	tools, isList := value.([]any)
	if !isList && value != nil && value != "" && value != "null" {
		return nil, errors.New("tools is not a list")
	}
	if len(tools) == 0 {
		return nil, nil
	}
	for i, tool := range tools {
		tools[i] = unpackJSON(tool)
	}
	return tools, nil
}

// tidyMessages removes what templates commonly fail on: the null fields that a table adds where only other rows have
// a key, and the OpenAI API's null content and tool arguments encoded as a string.
func tidyMessages(messages any) []any {
	tidy, _ := withoutNulls(messages).([]any)
	for _, item := range tidy {
		message, isObject := item.(*jinja.Dict)
		if !isObject {
			continue
		}
		switch content := field(message, "content").(type) {
		case nil:
			message.Set("content", "")
		case []any:
			if areTyped(content) {
				message.Set("content", joinParts(content))
			}
		}
		calls, _ := field(message, "tool_calls").([]any)
		for _, call := range calls {
			function, _ := field(call, "function").(*jinja.Dict)
			if arguments := field(function, "arguments"); arguments != nil {
				function.Set("arguments", unpackJSON(arguments))
			}
		}
	}
	return tidy
}

// withoutNulls returns a deep copy in which no object has a null field.
func withoutNulls(value any) any {
	switch value := value.(type) {
	case []any:
		items := make([]any, len(value))
		for i, item := range value {
			items[i] = withoutNulls(item)
		}
		return items
	case *jinja.Dict:
		object := &jinja.Dict{}
		for name, item := range value.All() {
			if item != nil {
				object.Set(name, withoutNulls(item))
			}
		}
		return object
	}
	return value
}
