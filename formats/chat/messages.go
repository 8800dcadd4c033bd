package chat

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"strings"

	"github.com/nikolalohinski/gonja/v2/exec"
)

var shareGPTRoles = map[string]string{
	"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bing": "assistant", "bard": "assistant", "observation": "tool",
}

// parseMessages gives every message a role, and a content that is one string where it can be.
func parseMessages(raw json.RawMessage) ([]any, error) {
	value, err := parseValue(raw)
	messages, isList := value.([]any)
	if err != nil || !isList {
		return nil, errors.New("the conversation is not a list of messages")
	}
	for i, item := range messages {
		message, isObject := item.(*exec.Dict)
		if !isObject {
			return nil, fmt.Errorf("message %d is not an object", i+1)
		}
		isShareGPT := field(message, "role").IsNil()
		for _, pair := range message.Pairs {
			switch key := pair.Key.String(); {
			case isShareGPT && key == "from", key == "role":
				role := strings.ToLower(strings.TrimSpace(pair.Value.String()))
				pair.Key, pair.Value = exec.AsValue("role"), exec.AsValue(cmp.Or(shareGPTRoles[role], role))
			case isShareGPT && key == "value", key == "content":
				pair.Key, pair.Value = exec.AsValue("content"), joinParts(pair.Value)
			}
		}
		if field(message, "content").IsNil() && !field(message, "tool_calls").IsNil() {
			message.Pairs = append(message.Pairs, &exec.Pair{Key: exec.AsValue("content"), Value: exec.AsValue("")})
		}
		if !field(message, "role").IsString() || field(message, "content").IsNil() {
			return nil, fmt.Errorf("message %d needs a role and a content (or from and value), but has values only for %s", i+1, message.Keys())
		}
	}
	return messages, nil
}

func field(object *exec.Dict, name string) *exec.Value { return object.Get(exec.AsValue(name)) }

// joinParts turns a content of typed parts into its text, since the templates of text models expect a string.
func joinParts(content *exec.Value) *exec.Value {
	parts, isList := content.Interface().([]any)
	if !isList {
		return content
	}
	var texts []string
	for _, part := range parts {
		if object, isObject := part.(*exec.Dict); isObject && field(object, "text").IsString() {
			texts = append(texts, field(object, "text").String())
		}
	}
	return exec.AsValue(strings.Join(texts, "\n"))
}

// parseTools returns nil or a list that is not empty. Tables often hold the list as a string of JSON.
func parseTools(raw json.RawMessage) (any, error) {
	value, err := parseValue(raw)
	if text, isText := value.(string); isText {
		value, err = parseValue([]byte(cmp.Or(text, "null")))
	}
	tools, isList := value.([]any)
	if err != nil || value != nil && !isList {
		return nil, errors.New("tools is not a list")
	}
	if len(tools) == 0 {
		return nil, nil
	}
	return tools, nil
}

// parseValue decodes JSON for a template. Objects keep the order of their keys, as Python's do. They lose their
// null fields, which a table adds to every row for the keys that any other row has.
func parseValue(raw []byte) (any, error) {
	decoder := json.NewDecoder(bytes.NewReader(raw))
	decoder.UseNumber()
	return decodeValue(decoder)
}

func decodeValue(decoder *json.Decoder) (any, error) {
	token, err := decoder.Token()
	if number, isNumber := token.(json.Number); isNumber {
		if integer, err := number.Int64(); err == nil {
			return int(integer), nil
		}
		return number.Float64()
	}
	if _, opens := token.(json.Delim); !opens {
		return token, err
	}
	items := []any{}
	for decoder.More() {
		item, err := decodeValue(decoder)
		if err != nil {
			return nil, err
		}
		items = append(items, item)
	}
	if _, err := decoder.Token(); err != nil || token == json.Delim('[') {
		return items, err
	}
	object := exec.NewDict()
	for i := 0; i < len(items); i += 2 {
		if items[i+1] != nil {
			object.Pairs = append(object.Pairs, &exec.Pair{Key: exec.AsValue(items[i]), Value: exec.AsValue(items[i+1])})
		}
	}
	return object, nil
}
