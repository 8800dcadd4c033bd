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
	"strings"
)

const (
	// maxReservedTokens bounds the placeholders that fill the gaps between special tokens.
	maxReservedTokens = 1 << 16
	// kimiReservedTokens is how many special tokens follow Kimi's vocabulary, named in its config or not.
	kimiReservedTokens = 256
)

// isKimi reports whether the tokenizer is that of Kimi's tokenization_kimi.py, whose rules are built in here.
func (c *config) isKimi() bool {
	if c.hasOwnCode() {
		return bytes.Contains(c.AutoMap, []byte(`tokenization_kimi.TikTokenTokenizer"`))
	}
	return strings.HasPrefix(c.modelType, "kimi_")
}

// readTiktoken reads a vocabulary in tiktoken's format. The file has no split pattern, so transformers takes Llama 3's.
func (d *definition) readTiktoken(content []byte, c *config) error {
	tokens, err := parseTiktoken(content)
	if err != nil {
		return err
	}
	addedIDs := slices.Sorted(maps.Keys(c.AddedByID))
	pattern, lastID := llama3Pattern, slices.Max(append(addedIDs, 0))
	if c.isKimi() {
		if len(addedIDs) == 0 {
			return fmt.Errorf("the special tokens of Kimi are missing: %s has no added_tokens_decoder", configJSON)
		}
		if addedIDs[0] != len(tokens) {
			return fmt.Errorf("the file is cut short or is another model's: it has %d tokens, and %s expects %d",
				len(tokens), configJSON, addedIDs[0])
		}
		pattern, lastID = kimiPattern, max(lastID, len(tokens)+kimiReservedTokens-1)
		c.setDefaults(map[string]string{"bos_token": "[BOS]", "eos_token": "[EOS]"})
	}
	if lastID-len(tokens) >= maxReservedTokens {
		return fmt.Errorf("an added token has the id %d, far beyond the %d tokens of this file", lastID, len(tokens))
	}
	for id := len(tokens); id <= lastID; id++ {
		content := cmp.Or(c.AddedByID[id].Content, fmt.Sprintf("<|reserved_token_%d|>", id))
		d.added = append(d.added, addedToken{Content: content, Special: true, id: int32(id), keepsID: c.isKimi()})
	}
	d.added = append(d.added, c.extra...)
	d.model.setTokens(tokens)
	return d.setTiktokenSteps(tokens, pattern)
}

// parseTiktoken reads lines that each hold a token in base64 and its rank. It spells tokens in the byte-level alphabet.
func parseTiktoken(content []byte) (tokens []string, err error) {
	number := 0
	for line := range bytes.Lines(content) {
		number++
		fields := bytes.Fields(line)
		if len(fields) == 0 {
			continue
		}
		token, tokenErr := base64.StdEncoding.AppendDecode(nil, fields[0])
		rank, rankErr := strconv.Atoi(string(fields[len(fields)-1]))
		isValid := len(fields) == 2 && tokenErr == nil && rankErr == nil
		switch {
		case isValid && rank == len(tokens):
			tokens = append(tokens, string(appendByteLevel(nil, string(token))))
		case !isValid && tokens == nil:
			return nil, errors.New("neither a SentencePiece model nor a tiktoken file")
		case !bytes.HasSuffix(line, []byte("\n")):
			return nil, fmt.Errorf("the file is cut short in line %d", number)
		case !isValid:
			return nil, fmt.Errorf("line %d is not a token in base64 and its rank", number)
		default:
			return nil, unsupported("a tiktoken file whose ranks do not count up from 0, as in line %d,", number)
		}
	}
	return tokens, nil
}

func (d *definition) setTiktokenSteps(tokens []string, pattern string) error {
	byteLevel := component{Type: "ByteLevel", UseRegex: new(false), AddPrefixSpace: new(false)}
	d.preTokenizers = []component{splitByPattern(pattern), byteLevel}
	d.model.ignoreMerges = true
	ranked := make([]rankedToken, len(tokens))
	for rank, token := range tokens {
		ranked[rank] = rankedToken{token, int32(rank)}
	}
	return d.model.deriveMerges(ranked)
}
