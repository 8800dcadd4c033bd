package corpus

import (
	"context"
	"encoding/json"
	"errors"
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
	idsColumn   = "input_ids"
	maskColumn  = "attention_mask"
	toolsColumn = "tools"

	maxIdleRows     = 1 << 20
	maxNesting      = 4
	maxColumnsShown = 30
)

// The columns that are looked for, the best first.
var (
	chatColumns = []string{"messages", "conversations", "conversation"}
	textColumns = []string{"text", "content", "document", "article", "body", "code", "sentence"}
)

func dataColumns() []string { return slices.Concat([]string{idsColumn}, chatColumns, textColumns) }

func canonical(column string) string { return strings.ToLower(strings.TrimSpace(column)) }

func noColumn(names []string) error {
	seen := fmt.Sprintf("%.40q", names[:min(len(names), maxColumnsShown)])
	return job.Refuse("cannot tell which of the columns %s holds the text; name it text, messages or input_ids", seen)
}

// addRow adds one valid JSON value.
func (r *reader) addRow(ctx context.Context, row json.RawMessage) error {
	if !utf8.Valid(row) {
		return job.Refuse("not UTF-8 text; save it in UTF-8")
	}
	// Empty rows compress to nothing, so a small file could hold years of them.
	if r.idleRows++; r.idleRows > maxIdleRows {
		return job.Refuse("more than %d rows in a row are empty", maxIdleRows)
	}
	return r.addValue(ctx, row, nil, 0)
}

// addValue adds a text, a list of ids, a conversation, a record with one of those, or a collection of any of them.
// record holds the columns beside the value.
func (r *reader) addValue(ctx context.Context, value json.RawMessage, record map[string]json.RawMessage, depth int) error {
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
		return r.addIDs(items, record[maskColumn])
	case value[0] == '[' && isMessage(items[0].value):
		return r.addConversation(ctx, chat.Conversation{Messages: value, Tools: record[toolsColumn]})
	}
	// The value is a whole column, so the columns beside it run in step.
	beside := map[string][]member{maskColumn: members(record[maskColumn]), toolsColumn: members(record[toolsColumn])}
	for i, item := range items {
		row := map[string]json.RawMessage{}
		for name, column := range beside {
			if i < len(column) {
				row[name] = column[i].value
			}
		}
		if err := r.addValue(ctx, item.value, row, depth+1); err != nil {
			return err
		}
	}
	return nil
}

// isIndexed recognizes pandas' default JSON, which keys a column's values by row number.
func isIndexed(items []member) bool {
	return len(items) > 1 && !slices.ContainsFunc(items, func(item member) bool {
		_, err := strconv.Atoi(item.name)
		return err != nil
	})
}

func isMessage(value json.RawMessage) bool {
	var message struct{ Role, From *string }
	return json.Unmarshal(value, &message) == nil && (message.Role != nil || message.From != nil)
}

func (r *reader) addRecord(ctx context.Context, columns []member, depth int) error {
	record, names := map[string]json.RawMessage{}, make([]string, len(columns))
	var texts, collections []member
	for i, column := range columns {
		record[canonical(column.name)], names[i] = column.value, column.name
		switch column.value[0] {
		case '"':
			texts = append(texts, column)
		case '[':
			collections = append(collections, column)
		}
	}
	var untemplated error
	isKnown := false
	for _, name := range dataColumns() {
		value, found := record[name]
		if isKnown = isKnown || found; !found || value[0] == 'n' {
			continue
		}
		if value[0] == '"' && !slices.Contains(textColumns, name) {
			if value = unquote(value); value == nil {
				return job.Refuse("the column %s holds a string that is not a JSON list", name)
			}
		}
		if name == idsColumn && value[0] == '[' && slices.Contains(value, '"') {
			return job.Refuse("the column %s holds strings, not token ids", name)
		}
		// A model without a chat template can still use a text column beside the messages.
		if untemplated = r.addValue(ctx, value, record, depth+1); !errors.Is(untemplated, chat.ErrNoTemplate) {
			return untemplated
		}
	}
	switch {
	case isKnown:
		return untemplated
	case len(collections) == 1 && isWrapped(collections[0].value):
		return r.addValue(ctx, collections[0].value, record, depth+1)
	case len(texts) == 1 && len(collections) == 0 && (r.guessed == "" || r.guessed == texts[0].name):
		r.guessed = texts[0].name
		return r.addString(texts[0].value)
	}
	return noColumn(names)
}

// isWrapped recognizes the rows in a file of the form {"data": [{...}, ...]}.
func isWrapped(list json.RawMessage) bool {
	return strings.HasPrefix(strings.TrimSpace(string(list[1:min(len(list), 256)])), "{")
}

// unquote returns the list that a JSON string holds as text, or nil.
func unquote(quoted json.RawMessage) json.RawMessage {
	var text string
	var list json.RawMessage
	if json.Unmarshal(quoted, &text) != nil || json.Unmarshal([]byte(text), &list) != nil || list[0] != '[' {
		return nil
	}
	return list
}

func (r *reader) addString(quoted json.RawMessage) error {
	text, _ := jsontext.String(quoted)
	if strings.TrimSpace(text) == "" {
		return nil
	}
	r.idleRows = 0
	return r.tape.addDocument(lineEndings.Replace(text))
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
			return job.Refuse("the id %d is outside the model's vocabulary of %d: the data was tokenized for another model", id, r.Vocabulary)
		}
		ids, r.idleRows = append(ids, int32(id)), 0
	}
	return r.tape.addIDs(ids)
}

func (r *reader) addConversation(ctx context.Context, conversation chat.Conversation) error {
	if r.template == nil && r.templateErr == nil {
		r.template, r.templateErr = chat.Open(ctx, r.ModelDir)
	}
	if r.templateErr != nil {
		return fmt.Errorf("the data holds conversations, but %w", r.templateErr)
	}
	text, err := r.template.Render(conversation)
	if err != nil {
		return err
	}
	r.idleRows = 0
	return r.tape.addText(lineEndings.Replace(text))
}
