package checkpoint

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"math/big"
	"reflect"
	"slices"
	"strconv"
	"strings"

	"github.com/requant-project/requant/formats/internal/jsontext"
	"github.com/requant-project/requant/job"
)

// Config is a config.json. It keeps the order of keys and the exact text of every value that is not replaced,
// including Python's Infinity and NaN. The zero value is an empty config, and a nil one reads as empty.
type Config struct {
	keys   []string
	values map[string][]byte
}

// ParseConfig reads a JSON object as Python does: a repeated key keeps its first place and its last value.
func ParseConfig(data []byte) (*Config, error) {
	if err := jsontext.CheckObject(jsontext.Standard(data)); err != nil {
		return nil, job.Refuse("%w", err)
	}
	config := &Config{}
	for key, value := range jsontext.Members(bytes.Clone(data)) {
		config.put(key, value)
	}
	return config, nil
}

// Get decodes a key's value as json.Unmarshal does. A null value counts as not found.
func (c *Config) Get(key string, into any) (found bool, err error) {
	value, _ := c.Raw(key)
	if jsontext.IsNull(value) {
		return false, nil
	}
	if number, ok := into.(*float64); ok && jsontext.IsNonFinite(value) {
		*number, err = strconv.ParseFloat(string(value), 64)
		return true, err
	}
	if err := json.Unmarshal(jsontext.Standard(value), into); err != nil {
		return true, job.Refuse("%s: key %q: %s", ConfigName, key, explainMismatch(err))
	}
	return true, nil
}

// explainMismatch words an error of encoding/json for someone who edits the file.
func explainMismatch(err error) string {
	mismatch, ok := errors.AsType[*json.UnmarshalTypeError](err)
	if !ok {
		return err.Error()
	}
	wanted := "a number"
	switch kind := mismatch.Type.Kind(); {
	case kind == reflect.Bool:
		wanted = "true or false"
	case kind == reflect.String:
		wanted = "a string"
	case kind == reflect.Slice || kind == reflect.Array:
		wanted = "a list"
	case kind == reflect.Struct || kind == reflect.Map:
		wanted = "an object"
	case reflect.Int <= kind && kind <= reflect.Uint64:
		wanted = "a whole number"
	}
	found := strings.NewReplacer(
		"number "+jsontext.Overflowing, "NaN or Infinity", "number ", "", "number", "a number", "string", "a string",
		"bool", "true or false", "array", "a list", "object", "an object",
	).Replace(mismatch.Value)
	return fmt.Sprintf("%s must be %s, not %s", cmp.Or(mismatch.Field, "it"), wanted, found)
}

// Raw returns the text of a key's value, even if that is null. The caller must not change it.
func (c *Config) Raw(key string) (json.RawMessage, bool) {
	if c == nil {
		return nil, false
	}
	value, found := c.values[key]
	return value, found
}

// Keys returns the keys in the file's order.
func (c *Config) Keys() []string {
	if c == nil {
		return nil
	}
	return slices.Clone(c.keys)
}

// Set replaces a key's value in place, or adds the key at the end. A json.RawMessage or a nested *Config
// keeps its exact text; anything else is encoded as by json.Marshal.
func (c *Config) Set(key string, value any) (err error) {
	var text []byte
	switch value := value.(type) {
	case *Config:
		text = value.Bytes()
	case json.RawMessage:
		text = bytes.Clone(value)
		_, err = jsontext.Encode(json.RawMessage(jsontext.Standard(value)))
	default:
		text, err = jsontext.Encode(value)
	}
	if err != nil {
		return fmt.Errorf("%s: key %q: %w", ConfigName, key, err)
	}
	if len(text) == 0 {
		text = []byte("null")
	}
	c.put(key, bytes.Trim(text, jsontext.Space))
	return nil
}

func (c *Config) put(key string, value []byte) {
	if c.values == nil {
		c.values = map[string][]byte{}
	}
	if _, found := c.values[key]; !found {
		c.keys = append(c.keys, key)
	}
	c.values[key] = value
}

// Delete removes a key, if it is there.
func (c *Config) Delete(key string) {
	delete(c.values, key)
	c.keys = slices.DeleteFunc(c.keys, func(other string) bool { return other == key })
}

// Clone returns a copy that can be changed independently.
func (c *Config) Clone() *Config {
	if c == nil {
		return nil
	}
	return &Config{keys: slices.Clone(c.keys), values: maps.Clone(c.values)}
}

// Bytes returns the config indented as transformers writes it.
func (c *Config) Bytes() []byte {
	flat := []byte("{")
	for i, key := range c.Keys() {
		if i > 0 {
			flat = append(flat, ',')
		}
		flat = fmt.Appendf(jsontext.AppendQuoted(flat, key), ":%s", c.values[key])
	}
	return jsontext.Indent(append(flat, '}'))
}

// Diff returns the keys whose values differ in meaning. Spacing, key order and the spelling of numbers and
// strings do not count, and a null value equals an absent key, as it does for Get.
func (c *Config) Diff(other *Config) []string {
	var differing []string
	seen := map[string]bool{}
	for _, key := range slices.Concat(c.Keys(), other.Keys()) {
		ours, _ := c.Raw(key)
		theirs, _ := other.Raw(key)
		if !seen[key] && !reflect.DeepEqual(meaning(ours), meaning(theirs)) {
			differing = append(differing, key)
		}
		seen[key] = true
	}
	return differing
}

// meaning turns a value into a form in which equal meanings are deeply equal.
func meaning(value []byte) any {
	if jsontext.IsNull(value) {
		return nil
	}
	switch value[0] {
	case '{':
		members := map[string]any{}
		for key, member := range jsontext.Members(value) {
			members[key] = meaning(member)
		}
		maps.DeleteFunc(members, func(_ string, member any) bool { return member == nil })
		return members
	case '[':
		elements := []any{}
		for element := range jsontext.Elements(value) {
			elements = append(elements, meaning(element))
		}
		return elements
	case '"':
		text, _ := jsontext.String(value)
		return text
	}
	// Python reads integers exactly and every other number as a float64.
	if bytes.ContainsAny(value, ".eE") {
		if number, err := strconv.ParseFloat(string(value), 64); err == nil {
			exact := new(big.Rat).SetFloat64(number)
			return json.Number(exact.RatString())
		}
	}
	return json.Number(value)
}
