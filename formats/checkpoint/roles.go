package checkpoint

import (
	"path"
	"regexp"
	"slices"
	"strings"
)

// Why a file stays out of a converted folder.
const (
	reasonSecondCopy = "another copy of the weights, which would not match the converted ones"
	reasonTraining   = "training state"
	reasonToolState  = "another tool's state"
	reasonReport     = "the report of an earlier conversion"
	reasonLeaves     = "a link that leaves the model's folder"
	reasonBrokenLink = "a broken or circular link"
	reasonLinkedDir  = "a link to a folder"
	reasonSpecial    = "not a regular file"
)

// smallFileBytes is the size below which a file with a general-purpose extension is not taken for a model.
const smallFileBytes = 1 << 20

var (
	toolState = []string{
		".git", ".hg", ".svn", ".cache", ".huggingface", ".locks", ".ipynb_checkpoints", "__pycache__", "__MACOSX",
		".DS_Store", "Thumbs.db", ".env", ".venv", ".idea", ".vscode", ".msc", ".mv", ".mdl", "._____temp", "wandb", "lost+found",
	}
	toolStatePrefixes = []string{"._", ".nfs", ".requant"}

	modelExtensions = []string{
		shardSuffix, ".gguf", ".ggml", ".onnx", ".onnx_data", ".h5", ".msgpack", ".ot", ".tflite", ".mlmodel", ".nemo", ".llamafile", ".engine", ".distcp",
	}
	generalExtensions = []string{".bin", ".pt", ".pth", ".ckpt"}
	exportFolders     = []string{"onnx", "openvino", "coreml"}

	modelStem    = regexp.MustCompile(`^(pytorch_model|consolidated|adapter_model|openvino_model|model)([-._]|$)`)
	trainingFile = regexp.MustCompile(`^(optimizer|scheduler|scaler|rng_state(_\d+)?)\.(pt|pth|bin)$`)
	trainingDir  = regexp.MustCompile(`^(checkpoint-|global_step)\d+$`)
	// sentence-transformers keeps each module after the first in a folder such as 2_Dense.
	moduleFolder = regexp.MustCompile(`^\d+_[A-Za-z]\w*$`)

	tokenizerFile = regexp.MustCompile(`^(tokenizer(_config)?\.json|tokenizer\.model(\.v\d+)?|tekken\.json|vocab\.(json|txt)|merges\.txt|` +
		`(spiece|sentencepiece\.bpe|tiktoken)\.model|(special_tokens_map|added_tokens|(generation|preprocessor|processor)_config)\.json|chat_template\.(jinja|json))$`)
)

func isReport(name string) bool {
	return strings.HasPrefix(name, "requant-report.") || name == "requant-tensors.parquet"
}

// reasonForEntry returns why a file or a whole folder is left out whatever it holds, or "".
func reasonForEntry(relative string) string {
	name := path.Base(relative)
	switch {
	case slices.Contains(toolState, name), slices.ContainsFunc(toolStatePrefixes, func(prefix string) bool { return strings.HasPrefix(name, prefix) }):
		return reasonToolState
	case isReport(relative):
		return reasonReport
	case trainingDir.MatchString(relative), trainingFile.MatchString(name):
		return reasonTraining
	case slices.Contains(exportFolders, relative):
		return reasonSecondCopy
	}
	return ""
}

// isWeightFile reports whether a file holds, or indexes, weights of the main model in any format.
func isWeightFile(relative string, size int64) bool {
	if moduleFolder.MatchString(path.Dir(relative)) {
		return false
	}
	name, isIndex := strings.CutSuffix(strings.ToLower(path.Base(relative)), indexSuffix)
	extension := path.Ext(name)
	if slices.Contains(generalExtensions, extension) {
		return isIndex || size >= smallFileBytes || modelStem.MatchString(name)
	}
	return slices.Contains(modelExtensions, extension) || strings.HasSuffix(name, ".onnx.data")
}

// Needed picks from a repository's files, given as slash-separated paths, those that Open and Extras use.
// It drops other copies of the weights, so that they need not be downloaded.
func Needed(paths []string) []string {
	isOwn := func(relative string) bool {
		return path.Dir(relative) == "." && strings.HasSuffix(strings.TrimSuffix(relative, indexSuffix), shardSuffix)
	}
	hasConventional := slices.ContainsFunc(paths, func(relative string) bool { return isOwn(relative) && !isConsolidated(relative) })
	needsPickles := usesPickles(paths)
	return slices.DeleteFunc(slices.Clone(paths), func(relative string) bool {
		if modelPickle.MatchString(relative) {
			return !needsPickles
		}
		for entry := relative; entry != path.Dir(entry); entry = path.Dir(entry) {
			if reasonForEntry(entry) != "" {
				return true
			}
		}
		if isOwn(relative) {
			return hasConventional && isConsolidated(relative)
		}
		// Sizes are unknown here, so assume the worst.
		return isWeightFile(relative, smallFileBytes)
	})
}
