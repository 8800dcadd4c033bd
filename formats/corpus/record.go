package corpus

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/requant-project/requant/formats/chat"
	"github.com/requant-project/requant/job"
)

const (
	idsColumn     = "input_ids"
	maskColumn    = "attention_mask"
	toolsColumn   = "tools"
	optionsColumn = "chat_template_kwargs"

	maxColumnsShown = 30
	// A file's first rows may lack its text column, so this many are read before another is taken for it.
	maxUndecidedRows  = 1000
	maxUndecidedBytes = 16 << 20
)

// The columns that are looked for, the best first.
var (
	chatColumns = []string{"messages", "conversations", "conversation"}
	textColumns = []string{"text", "content", "document", "article", "body", "code", "sentence"}
	dataColumns = slices.Concat([]string{idsColumn}, chatColumns, textColumns)
	// companionColumns say more about one of the others.
	companionColumns = []string{maskColumn, toolsColumn, optionsColumn}
)

// record holds a row's values by the canonical names of their columns.
type record map[string]json.RawMessage

func canonical(column string) string { return strings.ToLower(strings.TrimSpace(column)) }

// hasKnownLayout reports whether columns with these canonical names say what a row holds.
func hasKnownLayout(names []string) bool {
	return hasAny(names, dataColumns) || hasPair(names)
}

func hasAny(names, wanted []string) bool {
	return slices.ContainsFunc(names, func(name string) bool { return slices.Contains(wanted, name) })
}

func noColumn(names []string) error {
	seen := fmt.Sprintf("%.40q", names[:min(len(names), maxColumnsShown)])
	return job.Refuse("cannot tell which of the columns %s holds the text; name it text, messages or input_ids", seen)
}

// layout is what the rows of one file have shown of its columns.
type layout struct {
	// knownAtDepth marks the levels of nesting at which a record had a known column.
	knownAtDepth [maxNesting + 1]bool
	// guessed is the only column of strings, once the file is taken to have no known column.
	guessed *string

	// The remaining fields describe the rows that are held back until the column is guessed.
	rows, bytes    int
	names, strings []string // the names of all their columns, and of the columns that hold strings
	hasLists       bool
	texts          []json.RawMessage
}

func (r *reader) addRecord(ctx context.Context, columns []member, depth int) error {
	row, names := record{}, make([]string, len(columns))
	var lists []json.RawMessage
	for i, column := range columns {
		names[i] = canonical(column.name)
		row[names[i]] = column.value
		if column.value[0] == '[' {
			lists = append(lists, column.value)
		}
	}
	switch {
	case hasKnownLayout(names) || isMessages(row[promptColumn]):
		r.skippedRows += r.layout.rows
		r.layout = layout{knownAtDepth: r.layout.knownAtDepth}
		r.layout.knownAtDepth[depth] = true
		return r.addKnownRecord(ctx, row, depth)
	case r.layout.knownAtDepth[depth]:
		r.skippedRows++
		return nil
	case len(lists) == 1 && isWrapped(lists[0]):
		return r.addValue(ctx, lists[0], row, depth+1)
	}
	return r.addUnknownRecord(columns)
}

// isWrapped recognizes the rows in a file of the form {"data": [{...}, ...]}.
func isWrapped(list json.RawMessage) bool {
	return strings.HasPrefix(strings.TrimSpace(string(list[1:min(len(list), 256)])), "{") || isMessages(list)
}

func (r *reader) addKnownRecord(ctx context.Context, row record, depth int) error {
	var err error
	for _, name := range dataColumns {
		value := row[name]
		if value == nil || value[0] == 'n' {
			continue
		}
		if value[0] == '"' && !slices.Contains(textColumns, name) {
			value = unquote(value)
			if value[0] != '[' {
				return job.Refuse("the column %s holds a string that is not a JSON list", name)
			}
		}
		if name == idsColumn && value[0] == '[' && slices.Contains(value, '"') {
			return job.Refuse("the column %s holds strings, not token ids", name)
		}
		if slices.Contains(chatColumns, name) && holdsBareStrings(value) {
			return job.Refuse("the column %s holds strings, not messages with a role and a content", name)
		}
		// A model without a chat template can still use a text column beside the messages.
		if err = r.addValue(ctx, value, row, depth+1); !errors.Is(err, chat.ErrNoTemplate) {
			return err
		}
	}
	if err != nil {
		return err
	}
	return r.addPair(ctx, row, depth)
}

// addUnknownRecord takes the text from the only column of strings, once enough rows have shown that there is one.
func (r *reader) addUnknownRecord(columns []member) error {
	l := &r.layout
	if l.guessed != nil {
		at := slices.IndexFunc(columns, func(column member) bool { return column.name == *l.guessed })
		if at < 0 {
			r.skippedRows++
			return nil
		}
		return r.addString(columns[at].value)
	}
	for _, column := range columns {
		l.names = appendNew(l.names, column.name)
		l.hasLists = l.hasLists || column.value[0] == '['
		if column.value[0] == '"' {
			l.strings = appendNew(l.strings, column.name)
			l.texts = append(l.texts, column.value)
		}
		l.bytes += len(column.value)
	}
	l.rows++
	if l.rows < maxUndecidedRows && l.bytes < maxUndecidedBytes {
		return nil
	}
	return r.guessColumn()
}

func appendNew(names []string, name string) []string {
	if len(names) >= maxColumnsShown || slices.Contains(names, name) {
		return names
	}
	return append(names, name)
}

// guessColumn picks the text column of the rows that were held back, if there are any, and adds them.
func (r *reader) guessColumn() error {
	waiting := r.layout
	if waiting.rows == 0 {
		return nil
	}
	if len(waiting.strings) != 1 || waiting.hasLists {
		return noColumn(waiting.names)
	}
	r.guessed = waiting.strings[0]
	r.layout = layout{knownAtDepth: waiting.knownAtDepth, guessed: &waiting.strings[0]}
	for _, text := range waiting.texts {
		if err := r.addString(text); err != nil {
			return err
		}
	}
	return nil
}
