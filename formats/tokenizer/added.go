package tokenizer

import (
	"cmp"
	"encoding/json"
	"strings"
	"unicode"
	"unicode/utf8"

	"github.com/requant-project/requant/formats/internal/jsontext"
)

type addedToken struct {
	Content    string `json:"content"`
	SingleWord bool   `json:"single_word"`
	LeftStrip  bool   `json:"lstrip"`
	RightStrip bool   `json:"rstrip"`
	Normalized bool   `json:"normalized"`
	Special    bool   `json:"special"`
	StatedID   int    `json:"id"`
	id         int32  // noToken for one that is encoded as ordinary text
	keepsID    bool   // id is fixed by the file's format, even if the vocabulary has the same text
}

// UnmarshalJSON takes a special token's text, or an object. Unless it says otherwise, only a token that is
// not special is normalized.
func (a *addedToken) UnmarshalJSON(value []byte) error {
	if !jsontext.IsObject(value) {
		a.Special = true
		return json.Unmarshal(value, &a.Content)
	}
	type plain addedToken
	fields := struct {
		*plain
		Normalized *bool `json:"normalized"`
	}{plain: (*plain)(a)}
	err := json.Unmarshal(value, &fields)
	a.Normalized = *cmp.Or(fields.Normalized, new(!a.Special))
	return err
}

// addedTokens is a trie over bytes. Node 0 is the root.
type addedTokens struct {
	starts   [256]bool
	children map[edge]int32
	ends     map[int32]addedToken
}

type edge struct {
	node int32
	next int32
}

// registerAdded numbers tokens as Hugging Face tokenizers does, whatever ids the file states: a token keeps its id in
// the model's vocabulary, or takes the next free one. Of a repeated token, the last options count.
func (t *Tokenizer) registerAdded(tokens []addedToken, splitsSpecial bool) (ids map[string]int32) {
	next := int32(t.model.tokenCount)
	ids = map[string]int32{}
	last := map[string]addedToken{}
	for _, token := range tokens {
		last[token.Content] = token
	}
	for _, first := range tokens {
		if _, isRepeat := ids[first.Content]; isRepeat || first.Content == "" {
			continue
		}
		token := last[first.Content]
		token.id = t.model.id([]byte(token.Content))
		if first.keepsID {
			token.id = first.id
			next = max(next, token.id+1)
		} else if token.id == noToken {
			token.id = next
			next++
		}
		ids[token.Content] = token.id
		if token.Special && splitsSpecial {
			token.id = noToken
		}
		if token.Normalized && t.sentencePiece == nil {
			t.normalizedTokens.insert(t.normalize(token.Content, true), token)
		} else {
			t.rawTokens.insert(token.Content, token)
		}
	}
	return ids
}

func (a *addedTokens) insert(spelling string, token addedToken) {
	if spelling == "" { // the normalizer has dropped it all
		return
	}
	if a.children == nil {
		a.children, a.ends = map[edge]int32{}, map[int32]addedToken{}
	}
	a.starts[spelling[0]] = true
	var node int32
	for _, next := range []byte(spelling) {
		step := edge{node, int32(next)}
		node = a.children[step]
		if node == 0 {
			node = int32(len(a.children) + 1)
			a.children[step] = node
		}
	}
	a.ends[node] = token
}

// longest returns the longest token that text starts with, or a length of 0.
func (a *addedTokens) longest(text string) (token addedToken, length int) {
	var node int32
	for i := range len(text) {
		if node = a.children[edge{node, int32(text[i])}]; node == 0 {
			break
		}
		if found, ok := a.ends[node]; ok {
			token, length = found, i+1
		}
	}
	return token, length
}

// cut splits text at its added tokens. In order, it emits their ids and the text between them.
func (a *addedTokens) cut(text string, first bool, emitID func(int32), emitText sink) {
	done := 0
	for position := 0; position < len(text) && a.children != nil; position++ {
		if !a.starts[text[position]] {
			continue
		}
		token, length := a.longest(text[position:])
		if length == 0 {
			continue
		}
		start, end := position, position+length
		position = end - 1
		if token.id == noToken || token.SingleWord && touchesWord(text[:start], text[end:]) {
			continue
		}
		if done < start {
			before := text[done:start]
			if token.LeftStrip {
				before = strings.TrimRightFunc(before, unicode.IsSpace)
			}
			emitText.send(before, first && done == 0)
		}
		emitID(token.id)
		if token.RightStrip {
			end = len(text) - len(strings.TrimLeftFunc(text[max(end, done):], unicode.IsSpace))
		}
		done = end
	}
	emitText.send(text[done:], first && done == 0)
}

// wordCharacters is \w as Unicode defines it.
var wordCharacters = []*unicode.RangeTable{
	unicode.L, unicode.Nl, unicode.Other_Alphabetic, unicode.M, unicode.Nd, unicode.Pc, unicode.Join_Control,
}

func touchesWord(before, after string) bool {
	last, _ := utf8.DecodeLastRuneInString(before)
	next, _ := utf8.DecodeRuneInString(after)
	return unicode.In(last, wordCharacters...) || unicode.In(next, wordCharacters...)
}
