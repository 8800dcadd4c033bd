package tokenizer

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync/atomic"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
)

var (
	// ErrNone marks a model that has no tokenizer files.
	ErrNone = errors.New("there is no tokenizer")
	// ErrUnsupported marks a well-formed tokenizer that uses something this package does not implement.
	ErrUnsupported = errors.New("not supported")
)

const (
	tokenizerJSON = "tokenizer.json"
	vocabJSON     = "vocab.json"
	mergesText    = "merges.txt"
	tekkenJSON    = "tekken.json"
	tiktokenModel = "tiktoken.model"
	spieceModel   = "spiece.model"
	// mistralModel starts the names of the SentencePiece models that Mistral publishes, such as tokenizer.model.v3.
	mistralModel = "tokenizer.model.v"

	maxFileBytes = 256 << 20
)

// vocabularyFiles are the files that can hold a vocabulary. The first that a folder has is read.
var vocabularyFiles = []string{tokenizerJSON, tekkenJSON, "tokenizer.model", tiktokenModel, spieceModel, vocabJSON}

// folder is a model's folder, listed once, so that looking for a remote file costs no request.
type folder struct {
	dir    string
	stamps map[string]string // by file name
}

// latest is the tokenizer that was opened last. Several steps of a job each open the same one.
var latest atomic.Pointer[opened]

type opened struct {
	folder
	tokenizer *Tokenizer
}

// Open loads the tokenizer of the model in dir, as transformers' AutoTokenizer does. A dir of "" has none.
// Its error wraps ErrNone or ErrUnsupported, or else reports a file that is damaged or cannot be read.
func Open(ctx context.Context, dir string) (*Tokenizer, error) {
	files, err := listFolder(ctx, dir)
	if err != nil {
		return nil, err
	}
	if last := latest.Load(); last != nil && last.dir == dir && maps.Equal(last.stamps, files.stamps) {
		return last.tokenizer, nil
	}
	name, err := files.findVocabulary()
	if err != nil {
		return nil, err
	}
	config, err := readConfig(ctx, files)
	if err != nil {
		return nil, err
	}
	if strings.HasPrefix(name, mistralModel) {
		config.AddBOS = cmp.Or(config.AddBOS, new(true)) // as mistral-common does
	}
	definition, err := readDefinition(ctx, files, name, config)
	if err != nil {
		return nil, err
	}
	config.apply(definition, name)
	tokenizer, err := definition.build()
	if err != nil {
		return nil, files.refuse(name, err)
	}
	tokenizer.class, tokenizer.isClassUnknown = config.className(), config.hasUnknownClass(name)
	latest.Store(&opened{folder: files, tokenizer: tokenizer})
	return tokenizer, nil
}

// readDefinition reads the vocabulary file that is called name.
func readDefinition(ctx context.Context, files folder, name string, config *config) (*definition, error) {
	if name != tokenizerJSON {
		if err := config.checkClassFor(name); err != nil {
			return nil, files.refuse(name, err)
		}
	}
	if name == vocabJSON && !files.has(mergesText) {
		return nil, files.refuse(name, unsupported("a vocabulary without %s", mergesText))
	}
	d := &definition{}
	err := files.parse(ctx, name, func(content []byte) error {
		switch {
		case name == tokenizerJSON:
			return d.readTokenizerJSON(content)
		case name == tekkenJSON:
			return d.readTekken(content, config)
		case name == vocabJSON:
			return d.model.readVocabJSON(content)
		case isSentencePiece(content):
			return d.readSentencePiece(content, config)
		}
		return d.readTiktoken(content, config)
	})
	if err == nil && name == vocabJSON {
		err = files.parse(ctx, mergesText, d.model.readMergesText)
	}
	return d, err
}

func listFolder(ctx context.Context, dir string) (folder, error) {
	files := folder{dir: dir, stamps: map[string]string{}}
	if dir == "" {
		return files, nil
	}
	entries, err := storage.Any{}.List(ctx, dir)
	if err != nil {
		return files, storage.Classify(dir, err)
	}
	for _, entry := range entries {
		files.stamps[entry.Name] = entry.Stamp
		if storage.IsURL(dir) {
			continue
		}
		// A listing describes a link, not its target. A broken link is reported if it is read.
		if target, err := (storage.Any{}).Stat(ctx, storage.Join(dir, entry.Name)); err == nil {
			files.stamps[entry.Name] = target.Stamp
		}
	}
	return files, nil
}

func (f folder) has(name string) bool {
	_, found := f.stamps[name]
	return found
}

// parse hands a file's content to read, and names the file in read's error. It skips a file that is absent.
func (f folder) parse(ctx context.Context, name string, read func(content []byte) error) error {
	if !f.has(name) {
		return ctx.Err()
	}
	content, err := storage.ReadText(ctx, storage.Any{}, storage.Join(f.dir, name), maxFileBytes)
	if err != nil {
		return err
	}
	if err := read(content); err != nil {
		return f.refuse(name, err)
	}
	return nil
}

func (f folder) refuse(name string, cause error) error {
	return job.Refuse("%s: %w", storage.Join(f.dir, name), cause)
}

// findVocabulary returns the name of the file to read. Its error tells a format that is not read from no tokenizer.
func (f folder) findVocabulary() (string, error) {
	if first := slices.IndexFunc(vocabularyFiles, f.has); first >= 0 {
		return vocabularyFiles[first], nil
	}
	names := slices.Sorted(maps.Keys(f.stamps))
	for _, name := range slices.Backward(names) {
		if strings.HasPrefix(name, mistralModel) {
			return name, nil
		}
	}
	for _, name := range names {
		if name == "vocab.txt" || strings.HasSuffix(name, ".model") || strings.HasSuffix(name, ".tiktoken") {
			return "", f.refuse(name, fmt.Errorf("this kind of tokenizer file is %w", ErrUnsupported))
		}
	}
	return "", job.Refuse("%w: none of %s", ErrNone, strings.Join(vocabularyFiles, ", "))
}
