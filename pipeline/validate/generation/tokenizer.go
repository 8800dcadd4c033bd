package generation

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/requant-project/requant/formats/chat"
	"github.com/requant-project/requant/formats/corpus"
	"github.com/requant-project/requant/formats/sidefiles"
	"github.com/requant-project/requant/formats/tokenizer"
	"github.com/requant-project/requant/storage"
)

const tokenizerJSON = "tokenizer.json"

func tokenizerFaults(ctx context.Context, source, candidate side) ([]string, error) {
	if !source.hasAny(sidefiles.IsVocabulary) || !candidate.hasAny(sidefiles.IsVocabulary) {
		return nil, nil
	}
	if isCopy, err := sameTokenizerFiles(ctx, source, candidate); isCopy || err != nil {
		return nil, err
	}
	if fault, err := vocabularyFault(source, candidate); fault != "" || err != nil {
		return []string{fault}, err
	}
	ours, err := tokenizer.Open(ctx, source.dir)
	if err != nil {
		return nil, ignoreDamage(err) // which covers a kind of tokenizer that requant cannot run
	}
	theirs, err := tokenizer.Open(ctx, candidate.dir)
	if err != nil {
		return nil, err
	}
	if fault := encodingFault(ours, theirs); fault != "" {
		return []string{fault}, nil
	}
	return nil, nil
}

// sameTokenizerFiles spares the common case, a plain copy, the parsing of two vocabularies.
func sameTokenizerFiles(ctx context.Context, source, candidate side) (bool, error) {
	names := slices.Concat(source.List("."), candidate.List("."))
	for _, name := range slices.Compact(slices.Sorted(slices.Values(names))) {
		if !sidefiles.IsVocabulary(name) && !sidefiles.IsTokenizerSettings(name) {
			continue
		}
		if !source.HasFile(name) || !candidate.HasFile(name) {
			return false, nil
		}
		ours, ourErr := storage.SHA256(ctx, storage.Any{}, source.Path(name))
		theirs, theirErr := storage.SHA256(ctx, storage.Any{}, candidate.Path(name))
		if ourErr != nil || theirErr != nil || ours != theirs {
			return false, nil // reading them as tokenizers names any fault
		}
	}
	return true, nil
}

// vocabularyFault finds a token whose id differs, which no sample of text need contain. A candidate may add tokens.
func vocabularyFault(source, candidate side) (string, error) {
	if !source.HasFile(tokenizerJSON) || !candidate.HasFile(tokenizerJSON) {
		return "", nil
	}
	ours, err := tokenIDs(source)
	if err != nil {
		return "", ignoreDamage(err)
	}
	theirs, err := tokenIDs(candidate)
	if err != nil {
		return "", err
	}
	maps.DeleteFunc(ours, func(token string, id int) bool {
		theirID, found := theirs[token]
		return found && theirID == id
	})
	if len(ours) == 0 {
		return "", nil
	}
	first := slices.Min(slices.Collect(maps.Keys(ours)))
	return fmt.Sprintf("the candidate's %s lacks %d of the source's tokens or gives them other ids, such as %q",
		tokenizerJSON, len(ours), first), nil
}

func tokenIDs(s side) (map[string]int, error) {
	definition, err := s.Config(tokenizerJSON)
	if err != nil {
		return nil, err
	}
	var model struct{ Vocab any }
	var added []struct {
		ID      int
		Content string
	}
	_, modelErr := definition.Get("model", &model)
	_, addedErr := definition.Get("added_tokens", &added)
	ids := map[string]int{}
	switch vocabulary := model.Vocab.(type) {
	case map[string]any:
		for token, id := range vocabulary {
			number, _ := id.(float64)
			ids[token] = int(number)
		}
	case []any: // Unigram lists pairs of a token and its score
		for id, entry := range vocabulary {
			if pair, _ := entry.([]any); len(pair) > 0 {
				ids[fmt.Sprint(pair[0])] = id
			}
		}
	}
	for _, token := range added {
		ids[token.Content] = token.ID
	}
	return ids, errors.Join(modelErr, addedErr)
}

func encodingFault(ours, theirs *tokenizer.Tokenizer) string {
	ourClass, _ := ours.Class()
	if theirClass, isUnknown := theirs.Class(); isUnknown && ourClass != "" && theirClass != ourClass {
		return fmt.Sprintf("the candidate's tokenizer_class is %s, and %s in the source", theirClass, ourClass)
	}
	for _, name := range []string{"eos_token", "bos_token"} {
		if want, got := ours.SpecialTokens()[name], theirs.SpecialTokens()[name]; want != "" && got != want {
			return fmt.Sprintf("the %s of the candidate's tokenizer is %q, and %q in the source", name, got, want)
		}
	}
	if !slices.Equal(ours.Prefix(), theirs.Prefix()) {
		return "the candidate's tokenizer starts a text with another token than the source's does"
	}
	if !splitAlike(ours, theirs) {
		return "the candidate's tokenizer splits text differently from the source's"
	}
	return ""
}

func splitAlike(ours, theirs *tokenizer.Tokenizer) bool {
	text := corpus.Passage()
	if ours.IsSentencePiece() == theirs.IsSentencePiece() {
		return slices.Equal(ours.Encode(text), theirs.Encode(text))
	}
	// The tokenizer.json that transformers makes of a SentencePiece model differs in the first word and in runs of
	// spaces, so those are left out.
	text = "a " + strings.Join(strings.Fields(text), " ")
	afterFirstWord := func(t *tokenizer.Tokenizer) []int32 {
		ids := t.Encode(text)
		return ids[min(len(t.Encode("a")), len(ids)):]
	}
	return slices.Equal(afterFirstWord(ours), afterFirstWord(theirs))
}

func templateFaults(ctx context.Context, source, candidate side) ([]string, error) {
	ours, err := chat.Source(ctx, source.dir)
	if err != nil {
		return nil, ignoreDamage(err) // which covers a source with no template
	}
	theirs, err := chat.Source(ctx, candidate.dir)
	switch {
	case errors.Is(err, chat.ErrNoTemplate):
		return []string{"the candidate has no chat template, which the source has"}, nil
	case err != nil:
		return nil, err
	case normalized(ours) != normalized(theirs):
		return []string{"the candidate's chat template differs from the source's"}, nil
	}
	return nil, nil
}

// normalized undoes what Jinja ignores: the kind of line ends, and one at the very end.
func normalized(template string) string {
	return strings.TrimSuffix(strings.ReplaceAll(template, "\r\n", "\n"), "\n")
}
