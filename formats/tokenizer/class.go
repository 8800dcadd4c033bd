package tokenizer

import (
	"bytes"
	"cmp"
	"strings"
)

// tokenizerClass is one of transformers' tokenizer classes. Of tokenizer.json it keeps only the vocabulary,
// the merges and the post-processor, and it brings its own normalizer and pre-tokenizer.
type tokenizerClass struct {
	isByteLevel   bool
	defaultTokens map[string]string
	// resetsSpecialTokens says that special tokens lose options such as lstrip.
	resetsSpecialTokens bool
	// setSteps sets the normalizers, the pre-tokenizers and the model's options.
	setSteps func(d *definition, c *config)
}

const (
	endOfText     = "<|endoftext|>"
	qwen35Pattern = `(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}` +
		`| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+`
)

var classes = map[string]*tokenizerClass{
	"LlamaTokenizer": {
		defaultTokens: map[string]string{"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"},
		setSteps:      setLlamaSteps,
	},
	"GemmaTokenizer": {
		defaultTokens: map[string]string{
			"unk_token": "<unk>", "bos_token": "<bos>", "eos_token": "<eos>", "pad_token": "<pad>",
			"mask_token": "<mask>",
		},
		setSteps: func(d *definition, c *config) {
			d.normalizers = []component{markSpaces()}
			d.model.byteFallback, d.model.fuseUnknown, d.model.unknown = true, true, new(c.named["unk_token"].Content)
		},
	},
	"GPT2Tokenizer": {
		isByteLevel:   true,
		defaultTokens: map[string]string{"unk_token": endOfText, "bos_token": endOfText, "eos_token": endOfText},
		setSteps:      func(d *definition, c *config) { d.preTokenizers = []component{c.byteLevel(true)} },
	},
	"GPTNeoXTokenizer": {
		isByteLevel: true,
		defaultTokens: map[string]string{
			"unk_token": endOfText, "bos_token": endOfText, "eos_token": endOfText, "pad_token": "<|padding|>",
		},
		setSteps: func(d *definition, c *config) {
			d.normalizers, d.preTokenizers = []component{{Type: "NFC"}}, []component{c.byteLevel(true)}
			d.postProcessors = nil
		},
	},
	"Qwen2Tokenizer":   qwenClass(qwenPattern, true),
	"Qwen3_5Tokenizer": qwenClass(qwen35Pattern, false),
}

func setLlamaSteps(d *definition, c *config) {
	metaspace := component{
		Type: "Metaspace", Replacement: wordMark, PrependScheme: "first", AddPrefixSpace: c.AddPrefixSpace,
		Split: new(false),
	}
	if c.Legacy {
		metaspace.PrependScheme = "always"
	}
	d.preTokenizers = []component{metaspace}
	d.model.byteFallback, d.model.fuseUnknown = true, true
}

func qwenClass(pattern string, resetsSpecialTokens bool) *tokenizerClass {
	return &tokenizerClass{
		resetsSpecialTokens: resetsSpecialTokens,
		isByteLevel:         true,
		defaultTokens:       map[string]string{"unk_token": endOfText, "eos_token": endOfText, "pad_token": endOfText},
		setSteps: func(d *definition, c *config) {
			d.normalizers = []component{{Type: "NFC"}}
			d.preTokenizers = []component{splitByPattern(pattern), c.byteLevel(false)}
		},
	}
}

func (class *tokenizerClass) rebuild(d *definition, c *config) {
	d.added, d.normalizers, d.preTokenizers, d.model.bpeOptions = nil, nil, nil, bpeOptions{}
	class.setSteps(d, c)
}

func (c *config) byteLevel(useRegex bool) component {
	return component{Type: "ByteLevel", UseRegex: &useRegex, AddPrefixSpace: cmp.Or(c.AddPrefixSpace, new(false))}
}

const (
	// genericClass takes the vocabulary file as it is.
	genericClass = "TokenizersBackend"
	// t5Class adds sentinel tokens to a SentencePiece model.
	t5Class = "T5Tokenizer"
)

// forcedClasses are the classes that AutoTokenizer uses for a model type, whatever tokenizer_class says.
var forcedClasses = byModelType(map[string]string{
	"Qwen2Tokenizer":   "qwen2",
	"Qwen3_5Tokenizer": "qwen3_5 qwen3_5_moe qwen3_5_moe_text",
	genericClass: `mistral mistral3 mixtral ministral ministral3 pixtral voxtral phi3 phimoe olmo2 olmo3 olmo_hybrid
		flex_olmo granite granitemoe granitemoehybrid granitemoeshared glm glm4 glm4_moe glm4_moe_lite glm4v glm4v_moe
		deepseek_v2 deepseek_v3 deepseek_v32 deepseek_v4 internlm2 nemotron minimax_m2 kimi_k25 kimi_linear smolvlm
		llava llava_next ernie4_5 ernie4_5_moe stablelm gpt_bigcode jamba`,
})

// defaultClasses are the classes that AutoTokenizer uses for a model type where no file names one.
var defaultClasses = byModelType(map[string]string{
	"Qwen2Tokenizer":   "qwen2_moe qwen2_vl qwen2_5_vl qwen3 qwen3_moe qwen3_next qwen3_vl qwen3_vl_moe",
	"Qwen3_5Tokenizer": "qwen3_5_text",
	"GemmaTokenizer":   "gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text",
	"GPT2Tokenizer":    "gpt2 gpt_neo gptj phi",
	"GPTNeoXTokenizer": "gpt_neox olmo olmoe",
})

func byModelType(typesByClass map[string]string) map[string]string {
	classByType := map[string]string{}
	for class, types := range typesByClass {
		for modelType := range strings.FieldsSeq(types) {
			classByType[modelType] = class
		}
	}
	return classByType
}

// className is the class that the files name, without the suffix that transformers 4 gave it.
func (c *config) className() string { return strings.TrimSuffix(c.Class, "Fast") }

// hasOwnCode reports whether the model brings a tokenizer class in Python.
func (c *config) hasOwnCode() bool {
	return bytes.HasPrefix(c.AutoMap, []byte("[")) || bytes.Contains(c.AutoMap, []byte(`"AutoTokenizer"`))
}

// chooseClass returns nil where the vocabulary file called source is to be taken as it is.
func (c *config) chooseClass(source string) *tokenizerClass {
	forced := forcedClasses[c.modelType]
	// vocab.json does not say how to split text, so only the class that is named can read it.
	if c.hasOwnCode() || forced == genericClass && source == vocabJSON {
		forced = ""
	}
	return classes[cmp.Or(forced, c.className(), defaultClasses[c.modelType])]
}

// hasUnknownClass reports whether AutoTokenizer would use a class whose rules this package does not have.
func (c *config) hasUnknownClass(source string) bool {
	isGeneric := c.className() == "" || c.className() == genericClass || c.className() == "PreTrainedTokenizer"
	return c.chooseClass(source) == nil && !isGeneric && (c.hasOwnCode() || forcedClasses[c.modelType] == "")
}

// checkClassFor refuses a vocabulary file, other than tokenizer.json, whose rules for splitting text are unknown.
func (c *config) checkClassFor(source string) error {
	class := c.chooseClass(source)
	switch {
	case source == tiktokenModel && c.isKimi(), source == spieceModel && c.className() == t5Class:
		return nil
	case c.hasUnknownClass(source):
		return unsupported("without a %s, the tokenizer class %.60q", tokenizerJSON, c.Class)
	case source == vocabJSON && class == nil:
		return unsupported("a vocabulary whose %s names no tokenizer_class, such as GPT2Tokenizer,", configJSON)
	}
	return nil
}
