package architecture

import (
	_ "embed"
	"encoding/json"
	"strings"
)

// table has one JSON object on each line: a model type, a model class, or a named list of renaming rules.
// `make architecture-table` writes it. Only the lines that a lookup needs are parsed.
//
//go:embed table.jsonl
var table string

// typeEntry lists the classes that can load a model type.
type typeEntry struct {
	Classes []string `json:"classes"`
	// Auto gives the class that each auto class, such as AutoModel, builds.
	Auto map[string]string `json:"auto"`
}

// classEntry describes a model class, less the models that are nested in it.
type classEntry struct {
	// Prefix is base_model_prefix, which the loader adds to a stored name or takes from it as needed.
	Prefix string `json:"prefix"`
	// Renames is the key of the class's renaming rules, if it has any.
	Renames string `json:"renames"`
	// Modules holds paths in which # stands for any index. Those inside nested models override what their classes say.
	Modules map[Kind][]string      `json:"modules"`
	Nested  map[string]nestedEntry `json:"nested"`
	// Output is the path of the head that may be tied to the embedding.
	Output string `json:"output"`
	// Float32 is _keep_in_fp32_modules_strict.
	Float32          []string `json:"float32"`
	InitNeedsWeights bool     `json:"init_needs_weights"`
}

// nestedEntry describes a model inside another, such as the base model under a head, or a vision tower.
type nestedEntry struct {
	Class string `json:"class"`
	// Config is the dotted key of its config in that of the outer model. It is empty if the two share one.
	Config string `json:"config"`
	// Auto is the auto class that builds it, if any. Class then only holds for a config that names no model type.
	Auto    string `json:"auto"`
	IsTower bool   `json:"tower"`
}

type renamesEntry struct {
	Rules []ruleEntry `json:"rules"`
}

// ruleEntry is a WeightRenaming or a WeightConverter of transformers.
type ruleEntry struct {
	// From holds Python's regular expressions, and To their replacements.
	From   []string `json:"from"`
	To     []string `json:"to"`
	Action action   `json:"action"`
}

// lookUp parses the line whose first member is the given key and name.
func lookUp[Entry any](key, name string) (entry Entry, found bool) {
	quoted, _ := json.Marshal(name) // strings always marshal
	start := strings.Index(table, "\n{\""+key+"\":"+string(quoted))
	if start < 0 {
		return entry, false
	}
	line, _, _ := strings.Cut(table[start+1:], "\n")
	if err := json.Unmarshal([]byte(line), &entry); err != nil {
		panic("architecture: the embedded table is damaged: " + err.Error())
	}
	return entry, true
}
