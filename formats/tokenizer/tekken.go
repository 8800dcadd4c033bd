package tokenizer

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/requant-project/requant/formats/internal/jsontext"
)

// firstTekkenTokens are the special tokens of the early files, which do not list them.
var firstTekkenTokens = strings.Fields(`<unk> <s> </s> [INST] [/INST] [AVAILABLE_TOOLS] [/AVAILABLE_TOOLS]
	[TOOL_RESULTS] [/TOOL_RESULTS] [TOOL_CALLS] [IMG] <pad> [IMG_BREAK] [IMG_END] [PREFIX] [MIDDLE] [SUFFIX]
	[SYSTEM_PROMPT] [/SYSTEM_PROMPT] [TOOL_CONTENT]`)

// readTekken reads Mistral's tekken.json: a tiktoken vocabulary, whose ids follow those of the special tokens.
func (d *definition) readTekken(content []byte, c *config) error {
	var file struct {
		Config struct {
			Pattern      string `json:"pattern"`
			Size         int    `json:"default_vocab_size"`
			SpecialCount int    `json:"default_num_special_tokens"`
		} `json:"config"`
		Vocab []struct {
			Bytes []byte `json:"token_bytes"`
		} `json:"vocab"`
		Special []struct {
			Rank int    `json:"rank"`
			Text string `json:"token_str"`
		} `json:"special_tokens"`
	}
	if _, err := jsontext.DecodeObject(content, &file); err != nil {
		return err
	}
	names := map[int]string{}
	for _, token := range file.Special {
		names[token.Rank] = token.Text
	}
	if file.Special == nil {
		names = maps.Collect(slices.All(firstTekkenTokens))
	}
	specialCount := max(file.Config.SpecialCount, len(names))
	switch {
	case file.Config.Pattern == "" || len(file.Vocab) == 0:
		return errors.New("the pattern or the vocabulary is missing")
	case specialCount > maxReservedTokens:
		return fmt.Errorf("%d special tokens are over the limit of %d", specialCount, maxReservedTokens)
	case specialCount+len(file.Vocab) < file.Config.Size:
		return fmt.Errorf("it has %d tokens, and its config says %d", specialCount+len(file.Vocab), file.Config.Size)
	}
	var tokens []string
	for id := range specialCount {
		tokens = append(tokens, cmp.Or(names[id], fmt.Sprintf("<SPECIAL_%d>", id)))
		d.added = append(d.added, addedToken{Content: tokens[id], Special: true, id: int32(id), keepsID: true})
	}
	if slices.Contains(tokens, "<s>") {
		c.setDefaults(map[string]string{"bos_token": "<s>", "eos_token": "</s>"})
		c.AddBOS = cmp.Or(c.AddBOS, new(true)) // as mistral-common does
	}
	for _, token := range file.Vocab {
		if len(tokens) == file.Config.Size {
			break
		}
		tokens = append(tokens, string(appendByteLevel(nil, string(token.Bytes))))
	}
	d.model.setTokens(tokens)
	return d.setTiktokenSteps(tokens[specialCount:], file.Config.Pattern)
}
