package llamacpp

import (
	"bytes"
	"cmp"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/gguf"
	"github.com/requant-project/requant/job"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/model/modeltest/fixture"
	"github.com/requant-project/requant/storage"
)

// source is a small model with the sample's tokenizer, in whose tokenizer.json edit replaces one text by another.
type source struct {
	family string
	keys   fixture.Keys
	edit   [2]string
	files  map[string]string
}

func (s source) open(t *testing.T) *codec.Model {
	dir := t.TempDir()
	if err := (fixture.Spec{Family: cmp.Or(s.family, "llama"), Keys: s.keys}).Write(dir); err != nil {
		t.Fatal(err)
	}
	write := func(name, text string) {
		if err := os.WriteFile(filepath.Join(dir, name), []byte(text), 0o644); err != nil {
			t.Fatal(err)
		}
	}
	for _, name := range []string{"tokenizer.json", "tokenizer_config.json"} {
		text := Must(os.ReadFile("../../testdata/tiny-llama-fp8/" + name))(t)
		write(name, strings.Replace(string(text), s.edit[0], s.edit[1], 1))
	}
	for name, text := range s.files {
		write(name, text)
	}
	return OpenPath(t, dir)
}

func assemble(t *testing.T, m *codec.Model) (path string) {
	path = filepath.Join(t.TempDir(), "model.gguf")
	parts := Must(Container{}.Assemble(m, m.Checkpoint.Tensors()))(t)
	if err := os.WriteFile(path, slices.Concat(parts...), 0o644); err != nil {
		t.Fatal(err)
	}
	return path
}

var llama3Scaling = fixture.Keys{
	"rope_type": "llama3", "factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 64,
}

func TestWeightsReadBackAsTheyWere(t *testing.T) {
	for _, s := range []source{
		{keys: fixture.Keys{"attention_bias": true, "rope_scaling": llama3Scaling}}, {family: "qwen3"},
	} {
		original := s.open(t)
		readBack := Must(Container{}.Open(t.Context(), storage.Disk{}, "", []string{assemble(t, original)}))(t)
		for _, want := range original.Weights() {
			if got, found := readBack.Weight(want.Name); !found || !bytes.Equal(got.Codes(), want.Codes()) {
				t.Errorf("%s is missing or differs", want.Name)
			}
		}
		readBack.Close()
	}
}

func TestStopTokensAndTemplateAreKept(t *testing.T) {
	files := map[string]string{"generation_config.json": `{"eos_token_id": [7, 1, 9]}`, "chat_template.jinja": "{{ 1 }}"}
	file, metadata, err := gguf.Open(t.Context(), storage.Disk{}, assemble(t, source{files: files}.open(t)))
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	for key, want := range map[string]any{
		"ggml.eos_token_id": uint32(1), "ggml.eot_token_id": uint32(7), "ggml.eom_token_id": uint32(9),
		"ggml.bos_token_id": uint32(0), "ggml.add_bos_token": false, "chat_template": "{{ 1 }}",
	} {
		if got := metadata["tokenizer."+key]; got != want {
			t.Errorf("%s is %v, want %v", key, got, want)
		}
	}
}

func TestRefusesWhatLlamaCppWouldRunOtherwise(t *testing.T) {
	scaled := func(scaling fixture.Keys) source { return source{keys: fixture.Keys{"rope_scaling": scaling}} }
	for cause, s := range map[string]source{
		`not "mixtral"`:     {family: "mixtral"},
		"sliding_window":    {family: "mistral", keys: fixture.Keys{"sliding_window": 8}},
		"attention_bias":    {family: "qwen3", keys: fixture.Keys{"attention_bias": true}},
		"dynamic":           scaled(fixture.Keys{"rope_type": "dynamic", "factor": 2}),
		"beta_fast":         scaled(fixture.Keys{"rope_type": "yarn", "factor": 2, "beta_fast": 16}),
		"only 2000 rows":    {keys: fixture.Keys{"vocab_size": 2000}},
		"no pre-tokenizer":  {edit: [2]string{"{1,3}", "{1,2}"}},
		"lstrip":            {edit: [2]string{`"lstrip": false`, `"lstrip": true`}},
		"source has NFKC":   {edit: [2]string{`"normalizer": null`, `"normalizer": {"type": "NFKC"}`}},
		"byte-level":        {edit: [2]string{`"type": "ByteLevel"`, `"type": "Metaspace", "replacement": "_"`}},
		"the model has 4: ": {files: map[string]string{"generation_config.json": `{"eos_token_id": [2, 3, 4]}`}},
	} {
		if _, err := Check(s.open(t)); !job.IsRefusal(err) || !strings.Contains(err.Error(), cause) {
			t.Errorf("want a refusal with %q, got %v", cause, err)
		}
	}
}

func TestRefusesMetadataThatDoesNotFitTheTensors(t *testing.T) {
	content := Must(os.ReadFile(assemble(t, source{keys: fixture.Keys{"rope_scaling": llama3Scaling}}.open(t))))(t)
	for cause, edit := range map[string][2]string{
		"llama.block_width is 2":    {"block_count", "block_width"},
		"blk.1.ffn_up.weight":       {"blk.1.ffn_up.", "blk.1.ffn_UP."},
		"does not describe rope_fr": {"rope_freqs", "rope_other"},
	} {
		path := filepath.Join(t.TempDir(), "model.gguf")
		if err := os.WriteFile(path, bytes.Replace(content, []byte(edit[0]), []byte(edit[1]), 1), 0o644); err != nil {
			t.Fatal(err)
		}
		_, err := Container{}.Open(t.Context(), storage.Disk{}, "", []string{path})
		if !job.IsRefusal(err) || !strings.Contains(err.Error(), cause) {
			t.Errorf("want a refusal with %q, got %v", cause, err)
		}
	}
}
