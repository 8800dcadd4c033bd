package tokenizer

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"

	"github.com/requant-project/requant/formats/internal/jsontext"
)

// maxReservedTokens bounds the placeholders that fill the gaps between special tokens.
const maxReservedTokens = 1 << 16

// readTiktoken reads lines that each hold a token in base64 and its rank. The file has no split pattern, so
// transformers takes Llama 3's.
func (d *definition) readTiktoken(content []byte, c *config) error {
	var tokens []string
	for line := range bytes.Lines(content) {
		fields := bytes.Fields(line)
		if len(fields) == 0 {
			continue
		}
		token, tokenErr := base64.StdEncoding.AppendDecode(nil, fields[0])
		rank, rankErr := strconv.Atoi(string(fields[len(fields)-1]))
		if len(fields) != 2 || tokenErr != nil || rankErr != nil {
			return errors.New("neither a SentencePiece model nor a tiktoken file")
		}
		if rank != len(tokens) {
			return unsupported("a tiktoken file whose ranks do not count up from 0")
		}
		tokens = append(tokens, string(appendByteLevel(nil, string(token))))
	}
	end := slices.Max(append(slices.Collect(maps.Keys(c.AddedByID)), 0))
	if end-len(tokens) >= maxReservedTokens {
		return fmt.Errorf("an added token has the id %d, far beyond the %d tokens of this file", end, len(tokens))
	}
	for id := len(tokens); id <= end; id++ {
		content := cmp.Or(c.AddedByID[id].Content, fmt.Sprintf("<|reserved_token_%d|>", id))
		d.added = append(d.added, addedToken{Content: content, Special: true})
	}
	d.added = append(d.added, c.extra...)
	d.model.setTokens(tokens)
	return d.setTiktokenSteps(tokens, llama3Pattern)
}

// readTekken reads Mistral's tekken.json: a tiktoken vocabulary, whose ids follow those of the special tokens.
func (d *definition) readTekken(content []byte) error {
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
	if file.Special == nil {
		return unsupported("a file that does not list its special tokens")
	}
	if file.Config.SpecialCount > maxReservedTokens {
		return fmt.Errorf("%d special tokens are over the limit of %d", file.Config.SpecialCount, maxReservedTokens)
	}
	names := map[int]string{}
	for _, token := range file.Special {
		names[token.Rank] = token.Text
	}
	var tokens []string
	specialCount := max(file.Config.SpecialCount, len(file.Special))
	for id := range specialCount {
		tokens = append(tokens, cmp.Or(names[id], fmt.Sprintf("<SPECIAL_%d>", id)))
		d.added = append(d.added, addedToken{Content: tokens[id], Special: true})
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

func (d *definition) setTiktokenSteps(ranked []string, pattern string) error {
	d.preTokenizers = []component{
		splitByPattern(pattern), {Type: "ByteLevel", UseRegex: new(false), AddPrefixSpace: new(false)},
	}
	d.model.ignoreMerges = true
	return d.model.deriveMerges(ranked, true)
}
