package corpus

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"unicode/utf8"

	"github.com/requant-project/requant/formats/chat"
	"github.com/requant-project/requant/formats/internal/jsontext"
	"github.com/requant-project/requant/job"
)

const (
	maxEmptyRows = 1 << 20
	maxNesting   = 4
)

var errNotUTF8 = job.Refuse("not UTF-8 text; save it in UTF-8")

// addRow adds one valid JSON value.
func (r *reader) addRow(ctx context.Context, row json.RawMessage) error {
	if !utf8.Valid(row) {
		return errNotUTF8
	}
	// Empty rows compress to almost nothing, so a small file could hold enough of them to take years.
	r.emptyRows++
	if r.emptyRows > maxEmptyRows {
		return job.Refuse("more than %d rows in a row are empty", maxEmptyRows)
	}
	return r.addValue(ctx, row, nil, 0)
}

// addValue adds a text, a list of ids, a conversation, a record with one of those, or a collection of any of them.
// siblings holds the other columns of the value's row.
func (r *reader) addValue(ctx context.Context, value json.RawMessage, siblings record, depth int) error {
	switch {
	case value[0] == 'n':
		return nil
	case value[0] == '"':
		return r.addString(value)
	case value[0] != '[' && value[0] != '{':
		return job.Refuse("a number or a truth value stands where text, messages or input_ids should")
	case depth > maxNesting:
		return job.Refuse("the data is nested more than %d levels deep", maxNesting)
	}
	items := members(value)
	switch {
	case len(items) == 0:
		return nil
	case value[0] == '{' && !isIndexed(items):
		return r.addRecord(ctx, items, depth)
	case value[0] == '[' && strings.ContainsRune("-0123456789", rune(items[0].value[0])):
		return r.addIDs(items, unquote(siblings[maskColumn]))
	case isMessages(value):
		return r.addConversation(ctx, siblings, value, false)
	}
	// The value is a whole column, so item i goes with item i of each other column.
	rows := rowsOf(siblings, companionColumns)
	for i, item := range items {
		var row record
		if i < len(rows) {
			row = rows[i]
		}
		if err := r.addValue(ctx, item.value, row, depth+1); err != nil {
			return err
		}
	}
	return nil
}

// rowsOf transposes the named columns of a column-oriented object into rows.
func rowsOf(columns record, names []string) (rows []record) {
	for _, name := range names {
		for i, cell := range members(columns[name]) {
			if i == len(rows) {
				rows = append(rows, record{})
			}
			rows[i][name] = cell.value
		}
	}
	return rows
}

// isIndexed recognizes pandas' default JSON, which keys a column's values by row number.
func isIndexed(items []member) bool {
	return len(items) > 1 && !slices.ContainsFunc(items, func(item member) bool {
		_, err := strconv.Atoi(item.name)
		return err != nil
	})
}

// isMessages recognizes a list of messages. The list, or each message, may be stored as a string of JSON.
func isMessages(value json.RawMessage) bool {
	for first := range jsontext.Elements(unquote(value)) {
		var message struct{ Role, From *string }
		return json.Unmarshal(unquote(first), &message) == nil && (message.Role != nil || message.From != nil)
	}
	return false
}

// holdsBareStrings recognizes a list of strings that are neither messages nor conversations in JSON.
func holdsBareStrings(list json.RawMessage) bool {
	for first := range jsontext.Elements(list) {
		return unquote(first)[0] == '"'
	}
	return false
}

// unquote returns the list or object that a string holds as JSON, and any other value as it is.
func unquote(value json.RawMessage) json.RawMessage {
	text, _ := jsontext.Unquote(value)
	if text = bytes.TrimSpace(text); isCollection(text) && json.Valid(text) {
		return text
	}
	return value
}

func (r *reader) addString(quoted json.RawMessage) error {
	text, _ := jsontext.String(quoted)
	return r.addDocument(text)
}

func (r *reader) addDocument(text string) error {
	if strings.TrimSpace(text) == "" {
		return nil
	}
	r.emptyRows = 0
	return r.buffer.addDocument(text)
}

// addIDs leaves out the padding that a mask marks.
func (r *reader) addIDs(items []member, rawMask json.RawMessage) error {
	mask := members(rawMask)
	if len(mask) > 0 && len(mask) != len(items) {
		return job.Refuse("%s has %d values for %d ids", maskColumn, len(mask), len(items))
	}
	ids := make([]int32, 0, len(items))
	for i, item := range items {
		if len(mask) > 0 && slices.Contains([]string{"0", "0.0", "false"}, string(mask[i].value)) {
			continue
		}
		id, err := strconv.ParseUint(strings.TrimSuffix(string(item.value), ".0"), 10, 31)
		if err != nil {
			return job.Refuse("value %d of %s is not a token id", i+1, idsColumn)
		}
		if r.Vocabulary > 0 && int(id) >= r.Vocabulary {
			return job.Refuse("the id %d is outside the model's vocabulary of %d: "+
				"the data was tokenized for another model", id, r.Vocabulary)
		}
		ids = append(ids, int32(id))
		r.emptyRows = 0
	}
	return r.buffer.addIDs(ids)
}

// addConversation renders messages with the tools and the template's options that the row has.
func (r *reader) addConversation(ctx context.Context, row record, messages json.RawMessage, awaitsReply bool) error {
	tok, err := r.openTokenizer(ctx)
	if err != nil {
		return err
	}
	if r.template == nil && r.templateErr == nil {
		r.template, r.templateErr = chat.Open(ctx, r.ModelDir, tok.SpecialTokens())
	}
	if r.templateErr != nil {
		return fmt.Errorf("the data holds conversations, but %w", r.templateErr)
	}
	text, err := r.template.Render(chat.Conversation{
		Messages: messages, Tools: row[toolsColumn], Options: row[optionsColumn], AddGenerationPrompt: awaitsReply,
	})
	if err != nil {
		return err
	}
	r.emptyRows = 0
	return r.buffer.addText(text)
}
