package generation

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/storage"
)

const sample = "../../../testdata/tiny-llama-fp8"

// files maps names to contents. A content of "" deletes the file.
type files map[string]string

func sampleWith(t *testing.T, layers ...files) *checkpoint.Checkpoint {
	dir := t.TempDir()
	for _, entry := range modeltest.Must(os.ReadDir(sample))(t) {
		if err := os.Symlink(modeltest.Must(filepath.Abs(filepath.Join(sample, entry.Name())))(t),
			filepath.Join(dir, entry.Name())); err != nil {
			t.Fatal(err)
		}
	}
	for _, layer := range layers {
		for name, content := range layer {
			os.Remove(filepath.Join(dir, name))
			if content == "" {
				continue
			}
			if err := os.WriteFile(filepath.Join(dir, name), []byte(content), 0o644); err != nil {
				t.Fatal(err)
			}
		}
	}
	opened := modeltest.Must(checkpoint.Open(t.Context(), storage.Any{}, dir))(t)
	t.Cleanup(func() { opened.Close() })
	return opened
}

func TestFaults(t *testing.T) {
	definition := string(modeltest.Must(os.ReadFile(sample + "/tokenizer.json"))(t))
	edited := func(pairs ...string) string {
		changed := strings.NewReplacer(pairs...).Replace(definition)
		if changed == definition {
			t.Fatalf("the sample's tokenizer has none of %q", pairs)
		}
		return changed
	}
	source := files{
		"config.json":              `{"eos_token_id": 1, "bos_token_id": 0, "auto_map": {"AutoModel": "modeling_x.X"}}`,
		"generation_config.json":   `{"eos_token_id": [1, 7], "temperature": 0.6, "do_sample": true}`,
		"tokenizer_config.json":    `{"eos_token": "<|eos|>", "chat_template": "{{ messages }}\n!", "tokenizer_class": "PreTrainedTokenizerFast"}`,
		"preprocessor_config.json": "{}",
		"modeling_x.py":            "pass",
	}
	for name, c := range map[string]struct {
		candidate files
		naming    string
	}{
		"a copy": {},
		"saved again": {candidate: files{
			"config.json":              `{"eos_token_id": [1], "pad_token_id": 5}`,
			"generation_config.json":   `{"eos_token_id": [7, 1], "bos_token_id": 0, "temperature": 6e-1, "top_k": 50, "use_cache": true}`,
			"tokenizer_config.json":    `{"eos_token": {"content": "<|eos|>"}, "pad_token": "<|eos|>"}`,
			"chat_template.jinja":      "{{ messages }}\r\n!\r\n",
			"tokenizer.json":           definition + "\n",
			"preprocessor_config.json": "", "processor_config.json": "{}", "modeling_x.py": "",
		}},
		"stop token in the config": {files{"config.json": `{"eos_token_id": 2}`},
			"eos_token_id is 2 in the candidate's config.json, and 1"},
		"stop token of a wrapper": {files{"config.json": `{"text_config": {"eos_token_id": 2}}`}, "eos_token_id is 2"},
		"one stop token fewer": {files{"generation_config.json": `{"eos_token_id": 1, "temperature": 0.6}`},
			"and [1,7] in the source"},
		"no generation config":  {files{"generation_config.json": ""}, "it has no generation_config.json"},
		"temperature":           {files{"generation_config.json": `{"eos_token_id": [1, 7]}`}, "temperature is 1"},
		"cut generation config": {files{"generation_config.json": `{"eos_`}, "the candidate's generation_config.json"},
		"no tokenizer":          {files{"tokenizer.json": ""}, "no tokenizer files"},
		"cut tokenizer":         {files{"tokenizer.json": definition[:999]}, "the candidate's tokenizer.json"},
		"two rare ids swapped": {files{"tokenizer.json": edited(`"ÿ":`, `"þ":`, `"þ":`, `"ÿ":`)},
			"2 of the source's tokens"},
		"other splitting": {files{"tokenizer.json": edited(`"add_prefix_space": false`,
			`"add_prefix_space": true`)}, "splits text differently"},
		"tokenizer's stop token": {files{"tokenizer_config.json": `{"eos_token": "<|bos|>", "chat_template": "{{ messages }}\n!"}`}, "eos_token"},
		"another class": {files{"tokenizer_config.json": `{"tokenizer_class": "BertTokenizer"}`},
			"tokenizer_class is BertTokenizer"},
		"no template":               {files{"tokenizer_config.json": `{"eos_token": "<|eos|>"}`}, "no chat template"},
		"a template that overrides": {files{"chat_template.jinja": "{{ messages }}"}, "chat template differs"},
		"no processor":              {files{"preprocessor_config.json": ""}, "preprocessor_config.json"},
		"no remote code":            {files{"modeling_x.py": ""}, "modeling_x.py"},
		"a stray adapter":           {files{"adapter_config.json": "{}"}, "adapter"},
	} {
		faults := modeltest.Must(Faults(t.Context(), sampleWith(t, source), sampleWith(t, source, c.candidate)))(t)
		if found := strings.Join(faults, "\n"); (found == "") != (c.naming == "") || !strings.Contains(found, c.naming) {
			t.Errorf("%s: got %q, want %q", name, faults, c.naming)
		}
	}
}
