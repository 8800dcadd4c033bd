// Package sidefiles decides which files of a model folder, other than its weights and config, go into an output.
// Outputs get uploaded, so it works from an allow-list: what loaders read, licences and the model card.
package sidefiles

import (
	"path"
	"regexp"
	"strings"

	"github.com/requant-project/requant/formats/report"
)

func anyOf(patterns ...string) *regexp.Regexp {
	return regexp.MustCompile(`^(` + strings.Join(patterns, "|") + `)$`)
}

// The files that transformers, vLLM and sentence-transformers look for by name.
var (
	vocabularyFile = anyOf(
		`tokenizer(\.[\d.]+)?\.json`, `tokenizer\.model(\.v\w+)?`, `tekken\.json`, `[\w.-]+\.(tiktoken|spm)`,
		`(spiece|spm|spm_char|sentencepiece(\.bpe)?|tiktoken)\.model`, `vocab\.(json|txt)`,
		`merges\.txt`, `bpe\.codes`, `dict\.txt`, `prophetnet\.tokenizer`,
		`(entity_vocab|target_vocab|vocab-src|vocab-tgt|byte_maps)\.json`,
	)
	tokenizerSettings = anyOf(`(tokenizer_config|special_tokens_map|added_tokens)\.json`)
	processorFile     = anyOf(`((video_)?preprocessor|processor|audio_tokenizer)_config\.json`)
	settingsFile      = anyOf(
		`(generation_config|normalizer|emoji|word_shape)\.json`,
		`word_pronunciation\.json`, `chat_template\.(jinja|json)`, `open_clip_config\.json`,
		`(modules|config_sentence_transformers|sentence_\w+_config)\.json`,
		`speaker_embeddings_path\.json`, `spk_dict\.pt`,
	)
	quantizationFile = anyOf(`(hf_quant|quantize|quant|quantization)_config\.json`)
	// A processor keeps its further tokenizers and the like in folders such as qformer_tokenizer.
	processorFolder = anyOf(`\w+_(tokenizer|processor|feature_extractor)`)
	// moduleFile is what a module of sentence-transformers keeps in its folder, such as 2_Dense.
	moduleFile = anyOf(`(\w+_)?config\.json`, `model\.safetensors`, `pytorch_model\.bin`)
)

// IsVocabulary reports whether a file at the top of a model folder holds a tokenizer's vocabulary.
func IsVocabulary(name string) bool { return vocabularyFile.MatchString(name) }

// IsTokenizerSettings reports whether a file holds a tokenizer's special tokens and options.
func IsTokenizerSettings(name string) bool { return tokenizerSettings.MatchString(name) }

// IsProcessorConfig reports whether a file says how images, video or audio are prepared for the model.
func IsProcessorConfig(name string) bool { return processorFile.MatchString(name) }

// overridingFile matches what loaders look for beside any model, whatever its config and its tokenizer's class.
var overridingFile = anyOf(`tokenizer\.(json|model)`, `tekken\.json`, `vocab\.(json|txt)`, `merges\.txt`,
	`generation_config\.json`, `chat_template\.(jinja|json)`)

// AffectsAnyModel reports whether a file, left in a folder, would change how any model that is put there loads.
func AffectsAnyModel(relative string) bool {
	return overridingFile.MatchString(relative) || IsTokenizerSettings(relative) || IsProcessorConfig(relative) ||
		quantizationFile.MatchString(relative)
}

func isLoaderName(name string) bool {
	return IsVocabulary(name) || IsTokenizerSettings(name) || IsProcessorConfig(name) ||
		settingsFile.MatchString(name) || quantizationFile.MatchString(name)
}

// licenceWord lists what may stand beside "license" in a file's name, so that license_key.txt is not a licence.
const licenceWord = `model|code|weights|agreement|community|apache\d?|mit|bsd|gpl|cc|by|nc|sa|` +
	`llama\d*|gemma|qwen|deepseek|nvidia|[\d.]+`

// The documents that go with a model.
var (
	cardFile    = anyOf(`(?i)(readme|model[-_]?card)([-_.][a-z]{2}([-_][a-z]{2})?)?(\.(md|txt|rst))?`)
	licenceFile = anyOf(
		`(?i)((`+licenceWord+`|third[-_ ]?party|open[-_ ]source)[-_ ]?)*(licen[cs]es?|copying|notices?)`+
			`([-_. ](`+licenceWord+`))*(\.(md|txt|rst|pdf|html))?`,
		`(?i)([\w. -]*(community[-_ ]licen[cs]e[\w. -]*model|licen[cs]e[-_ ]agreement|use[-_]policy|`+
			`terms[-_]of[-_]use))(\.(md|txt|pdf))?`, `CITATION\.(cff|bib)`)
	pictureFile = anyOf(`(?i).*\.(png|jpe?g|gif|svg|webp|avif)`)
)

// IsDocument reports whether a file at the top of a model folder is a model card or a licence.
func IsDocument(name string) bool { return cardFile.MatchString(name) || licenceFile.MatchString(name) }

// The files that hold weights, or may.
var (
	// mainWeights are the names under which tools save the model itself, with any variant and shard number.
	mainWeights = anyOf(`(model|pytorch_model|diffusion_pytorch_model|open_clip_(pytorch_)?model|consolidated)` +
		`(\.(fp\d+|bf16|ema|non_ema|\d\d))?(-\d+-of-\d+)?( \(\d+\)| copy)?` +
		`\.(safetensors|bin|pth?|ckpt)(\.index(\.\w+)?\.json)?`)
	anyWeights = anyOf(`(?i).*\.(safetensors|bin|pth?|ckpt)`)
	// companionWeights are parts of a model that its own tools keep beside the main weights.
	companionWeights = anyOf(`(\w+_)?(projector|connector|head|linear|trainables|mtp)\.(safetensors|bin|pth?)`)
	adapterFile      = anyOf(`adapter_config\.json`, `adapter_model\.\w+`)
	exportFile       = anyOf(`(openvino|ggml)[-_].*\.(bin|xml)`,
		`(?i).*\.(gguf|ggml|onnx|onnx[._]data|h5|msgpack|ot|tflite|mlmodel|nemo|llamafile|engine)`)
	exportFolder   = anyOf(`onnx`, `openvino`, `coreml`, `metal`, `original`, `.*\.mlpackage`)
	trainingFolder = anyOf(`(tmp-)?(checkpoint|global_step|step|epoch)[-_]?\d+`, `runs`, `wandb`, `mlruns`,
		`(last-)?checkpoints?([-_](best|last|latest|final))?`, `(lightning_)?logs`, `data(sets?)?`, `cache`)
	trainingFile = anyOf(`(?i)(.*[-_.])?(optimizer|optim|scheduler|scaler|states?|fsdp|args|sampler|` +
		`train|training|trainer|val|valid|validation|eval|test|data|dataset|cache|cached)` +
		`([-_.].*)?\.(safetensors|bin|pth?|ckpt|jsonl?)`)
	toolFile = anyOf(`\..*`, `__pycache__`, `__MACOSX`, `Thumbs\.db`, `lost\+found`, `venv`, `node_modules`)
)

// AdapterConfigName is the file that makes transformers load a PEFT adapter on top of a folder's weights.
const AdapterConfigName = "adapter_config.json"

// Why a file stays out of an output.
const (
	reasonUnlisted    = "not a file that loaders, licences or the model card need"
	reasonExcluded    = "matches --exclude"
	reasonMainWeights = "the model's weights in another format or version"
	reasonExport      = "an export for another runtime"
	reasonTraining    = "training data or state"
	reasonTool        = "a hidden file, or another tool's state"
	reasonNotUTF8     = "its name is not valid UTF-8"
	reasonReport      = "the report of an earlier conversion"
)

// IsReport reports whether a file is one of those in which requant describes an output.
func IsReport(name string) bool {
	return name == report.FileName || name == report.PageName || name == report.TableName
}

// IsMainWeights reports whether a file at the top of a folder has a name under which loaders look for the model.
func IsMainWeights(name string) bool { return mainWeights.MatchString(name) }

// reasonByName says why a file or folder is surely no part of the model, or returns "".
func reasonByName(relative string, isFolder bool) string {
	name := path.Base(relative)
	switch {
	case toolFile.MatchString(name):
		return reasonTool
	case !isFolder && isLoaderName(name):
		return ""
	case isFolder && trainingFolder.MatchString(name), !isFolder && trainingFile.MatchString(name):
		return reasonTraining
	case isFolder && exportFolder.MatchString(relative), exportFile.MatchString(name):
		return reasonExport
	case IsReport(relative):
		return reasonReport
	case IsMainWeights(relative):
		return reasonMainWeights
	}
	return ""
}
