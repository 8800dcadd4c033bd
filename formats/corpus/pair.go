package corpus

import (
	"context"
	"encoding/json"
	"errors"
	"slices"
	"strings"

	"github.com/requant-project/requant/formats/chat"
	"github.com/requant-project/requant/formats/internal/jsontext"
	"github.com/requant-project/requant/job"
)

// A pair is a row that holds a request and its reply in separate columns: TRL's prompt-completion and preference
// rows, and Alpaca's instructions.
const (
	promptColumn  = "prompt"
	chosenColumn  = "chosen"
	systemColumn  = "system"
	historyColumn = "history"
)

var (
	requestColumns = []string{promptColumn, "instruction", "question"}
	inputColumns   = []string{"input", "context"}
	// continuationColumns hold text that follows a prompt directly. The other replies are a turn of their own.
	continuationColumns = []string{"completion", chosenColumn}
	replyColumns        = slices.Concat(continuationColumns, []string{"output", "response", "answer"})
	pairColumns         = slices.Concat(
		requestColumns, inputColumns, replyColumns, []string{systemColumn, historyColumn})
)

func hasPair(names []string) bool {
	hasRequest := hasAny(names, requestColumns) || hasAny(names, inputColumns)
	return hasRequest && hasAny(names, replyColumns) || slices.Contains(names, chosenColumn)
}

// first returns the first of the columns that has a value, or nil.
func (row record) first(columns ...string) json.RawMessage {
	for _, name := range columns {
		if !jsontext.IsNull(row[name]) {
			return row[name]
		}
	}
	return nil
}

func (r *reader) addPair(ctx context.Context, row record, depth int) error {
	request, input, reply := row.first(requestColumns...), row.first(inputColumns...), row.first(replyColumns...)
	isPlainPrompt := !hasValue(input) && (row[promptColumn] != nil || request == nil)
	switch {
	case request == nil && reply == nil:
		return nil
	case isMessages(request) || isMessages(reply):
		return r.addConversation(ctx, row, joinTurns(request, reply), reply == nil)
	case reply == nil && !isCollection(request):
		return r.addDocument(plainText(request))
	case isCollection(reply) && (isCollection(request) || request == nil) && depth < maxNesting:
		return r.addColumns(ctx, row, depth)
	case isCollection(request) || isCollection(reply):
		return job.Refuse("the prompt and its reply must each be a text or a list of messages")
	case isPlainPrompt && row.first(continuationColumns...) != nil:
		return r.addDocument(plainText(request) + plainText(reply))
	}
	turns := instructionTurns(row, joinTexts(plainText(request), plainText(input)), plainText(reply))
	messages, err := json.Marshal(turns)
	if err != nil {
		return err
	}
	if err := r.addConversation(ctx, row, messages, false); !errors.Is(err, chat.ErrNoTemplate) {
		return err
	}
	var texts []string
	for _, turn := range turns {
		texts = append(texts, turn.Content)
	}
	return r.addDocument(joinTexts(texts...))
}

// addColumns adds the pairs of an object whose values are whole columns.
func (r *reader) addColumns(ctx context.Context, columns record, depth int) error {
	for _, row := range rowsOf(columns, slices.Concat(pairColumns, companionColumns)) {
		if err := r.addPair(ctx, row, depth+1); err != nil {
			return err
		}
	}
	return nil
}

func isCollection(value json.RawMessage) bool {
	return jsontext.IsArray(value) || jsontext.IsObject(value)
}

func hasValue(value json.RawMessage) bool { return strings.TrimSpace(plainText(value)) != "" }

// plainText returns a string's text, and the JSON of anything else, such as an answer that is a number.
func plainText(value json.RawMessage) string {
	if text, isString := jsontext.String(value); isString {
		return text
	}
	return string(value)
}

// joinTexts puts a blank line between the texts that are not empty.
func joinTexts(texts ...string) string {
	return strings.Join(slices.DeleteFunc(texts, func(text string) bool { return text == "" }), "\n\n")
}

type turn struct {
	Role    string `json:"role"`
	Content string `json:"content"`
}

// instructionTurns makes a conversation of an Alpaca row. Its history is a list of earlier requests and replies.
func instructionTurns(row record, request, reply string) (turns []turn) {
	if system := row.first(systemColumn); hasValue(system) {
		turns = append(turns, turn{"system", plainText(system)})
	}
	for exchange := range jsontext.Elements(unquote(row[historyColumn])) {
		if texts := members(exchange); len(texts) == 2 {
			turns = append(turns, turn{"user", plainText(texts[0].value)}, turn{"assistant", plainText(texts[1].value)})
		}
	}
	return append(turns, turn{"user", request}, turn{"assistant", reply})
}

// joinTurns returns one list of messages. Either side may be messages, a text or nil.
func joinTurns(request, reply json.RawMessage) json.RawMessage {
	// Beside a prompt in plain text, a reply of several messages is the whole conversation.
	if !isMessages(request) && len(members(unquote(reply))) > 1 {
		return reply
	}
	var messages []any
	add := func(side json.RawMessage, role string) {
		if isMessages(side) {
			for _, message := range members(unquote(side)) {
				messages = append(messages, message.value)
			}
		} else if side != nil {
			messages = append(messages, turn{role, plainText(side)})
		}
	}
	add(request, "user")
	add(reply, "assistant")
	joined, _ := json.Marshal(messages) // of valid JSON
	return joined
}
