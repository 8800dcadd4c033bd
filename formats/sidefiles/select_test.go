package sidefiles

import (
	"bytes"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/kballard/go-shellquote"

	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/storage/storagetest"
)

const (
	linkTo   = "link to " // a file's content that makes it a symbolic link
	pipe     = "a named pipe"
	isCopied = "copied"
)

// files maps paths to contents.
type files map[string]string

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func weights() string {
	var content bytes.Buffer
	tensors := []safetensors.Info{{Name: "a", DType: safetensors.U8}}
	if err := safetensors.Write(&content, tensors, func(safetensors.Info) []byte { return []byte{1} }); err != nil {
		panic(err)
	}
	return content.String()
}

// model returns a checkpoint with some further files.
func model(further files) files {
	all := files{"config.json": "{}", "model.safetensors": weights()}
	maps.Copy(all, further)
	return all
}

func (f files) create(t *testing.T) string {
	t.Helper()
	dir := t.TempDir()
	for name, content := range f {
		path := filepath.Join(dir, name)
		must(t, os.MkdirAll(filepath.Dir(path), 0o755))
		if target, isLink := strings.CutPrefix(content, linkTo); isLink {
			must(t, os.Symlink(target, path))
		} else if content == pipe {
			must(t, syscall.Mkfifo(path, 0o644))
		} else {
			must(t, os.WriteFile(path, []byte(content), 0o644))
		}
	}
	return dir
}

func (f files) upload() string {
	bucket := storagetest.NewBucket()
	for name, content := range f {
		bucket.Put(bucket.URL+"/model/"+name, []byte(content))
	}
	return bucket.URL + "/model"
}

// decide maps each file of a folder to isCopied, or to the reason that it is left out.
func decide(t *testing.T, dir string, choice job.FileChoice) (map[string]string, error) {
	t.Helper()
	source, err := checkpoint.Open(t.Context(), storage.Any{}, dir)
	must(t, err)
	defer source.Close()
	selection, err := Select(t.Context(), source, choice)
	decided := map[string]string{}
	for _, file := range selection.Files {
		decided[file.Path] = isCopied
	}
	for _, file := range selection.LeftOut {
		decided[file.Name] = file.Reason
	}
	return decided, err
}

func wantDecisions(t *testing.T, dir string, choice job.FileChoice, want map[string]string) {
	t.Helper()
	got, err := decide(t, dir, choice)
	must(t, err)
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

func TestOnlyListedFilesAreCopied(t *testing.T) {
	want := map[string]string{}
	for reason, names := range map[string]string{
		isCopied: `tokenizer.json tokenizer_config.json special_tokens_map.json added_tokens.json tokenizer.model vocab.json
			merges.txt qwen.tiktoken generation_config.json preprocessor_config.json chat_template.jinja LICENSE LICENSE-MODEL
			LICENSE_APACHE2.txt LLAMA_LICENSE.txt ThirdPartyNotices.txt GEMMA_TERMS_OF_USE.md Qianwen_LICENSE_AGREEMENT
			Notice.txt USE_POLICY.md README.md README_zh.md additional_chat_templates/tool_use.jinja
			qformer_tokenizer/vocab.txt mm_projector.bin value_head.safetensors non_lora_trainables.bin`,
		reasonUnlisted: `credentials.json token.txt id_rsa notes.md finetune.py license_key.txt license.key params.json
			photo.png customer_vocab.txt evals/ qformer_tokenizer/notes.txt`,
		reasonTraining: `train.jsonl training_args.bin optimizer.pt rng_state_0.pth trainer_state.json val.bin runs/
			checkpoint-500/ checkpoint-best/ pytorch_model_fsdp.bin wandb/`,
		reasonTool: `.env .env.local .netrc .gitattributes .ssh/ .git/ __pycache__/`,
		reasonMainWeights: `consolidated.safetensors pytorch_model.bin pytorch_model.bin.index.json model.fp16.safetensors
			consolidated.00.pth`,
		reasonExport: `q4.GGUF tf_model.h5 onnx/ original/`,
		reasonReport: `requant-report.json requant-tensors.parquet`,
	} {
		for _, name := range strings.Fields(names) {
			want[name] = reason
		}
	}
	folder := files{}
	for name, reason := range want {
		switch {
		case !strings.HasSuffix(name, "/"):
			folder[name] = "{}"
		case reason == reasonUnlisted:
			folder[name+"tokenizer.json"] = "{}"
		default:
			folder[name+"model.safetensors"] = weights()
		}
	}
	wantDecisions(t, model(folder).create(t), job.FileChoice{}, want)
	wantDecisions(t, model(folder).upload(), job.FileChoice{}, want)
}

func TestWhatConfigsAndTheCardNameIsCopied(t *testing.T) {
	folder := model(files{
		"config.json": `{"x": NaN, "text_config": {"auto_map": {"AutoModel": "modeling_x.X", "A": "org/repo--train.Y"}},
			"custom_pipelines": {"p": {"impl": "pipe.P"}}, "note": "secrets.Key"}`,
		"tokenizer_config.json": `{"auto_map": {"AutoTokenizer": ["tokenization_x.T", null]}}`,
		"modules.json": `[{"path": "", "type": "custom_st.Transformer"}, {"path": "2_Dense", "type": "sentence_transformers.Dense"},
			{"path": "../up"}, {"path": ".ssh"}]`,
		"modeling_x.py":     "import secrets\nfrom .configuration_x import C\ntry:\n    from . import (\n  a,  # why\n b)\n",
		"a.py":              "from .kernels.flash import run\nfrom .modeling_x import X",
		"kernels/flash.py":  "from ..c import d",
		"tokenization_x.py": `VOCAB_FILES_NAMES = {"vocab_file": "words.txt"}` + "\nopen('train.csv')",
		"README.md": "---\nlicense_link: terms.pdf\n---\n![](./assets/a%20b.png \"t\") <img src='logo.svg'> [data](train.csv) " +
			"![](../up.png) ![](https://example.org/photo.png)",
		"params.json": `{"n_layers": 2}`,
	})
	want := map[string]string{".ssh/": reasonTool}
	for name := range folder {
		want[name] = isCopied
	}
	for _, name := range []string{
		"configuration_x.py", "b.py", "c.py", "kernels/__init__.py", "pipe.py", "custom_st.py", "words.txt",
		"2_Dense/config.json", "2_Dense/model.safetensors", "assets/a b.png", "logo.svg", "terms.pdf",
	} {
		folder[name], want[name] = "{}", isCopied
	}
	for _, name := range []string{"secrets.py", "train.py", "train.csv", "photo.png", "assets/private.png",
		"kernels/bench.py"} {
		folder[name], want[name] = "x", reasonUnlisted
	}
	folder[".ssh/config.json"] = "{}"
	delete(want, "config.json")
	delete(want, "model.safetensors")
	wantDecisions(t, folder.create(t), job.FileChoice{}, want)
}

func TestIncludeAndExclude(t *testing.T) {
	dir := model(files{
		"README.md": "x", "evals/a.json": "x", "evals/b.txt": "x", "docs/deep/er/still/c.md": "x", "docs/.env": "x",
		".gitattributes": "x", ".netrc": "x", "pytorch_model.bin": "x", "runs/events": "x", "runs/model.safetensors": "x",
	}).create(t)
	choice := job.FileChoice{Include: []string{"evals/*.json", "./docs/", ".gitattr*", "*.bin", "runs/ev*"},
		Exclude: []string{"README*"}}
	wantDecisions(t, dir, choice, map[string]string{
		"evals/a.json": isCopied, "docs/deep/er/still/c.md": isCopied, ".gitattributes": isCopied, "runs/events": isCopied,
		"README.md": reasonExcluded, "evals/b.txt": reasonUnlisted, "docs/.env": reasonTool, ".netrc": reasonTool,
		"pytorch_model.bin": reasonMainWeights, "runs/model.safetensors": reasonUnlisted,
	})
	if _, err := decide(t, dir, job.FileChoice{Exclude: []string{"REDME.md"}}); !job.IsRefusal(err) {
		t.Errorf("a pattern that matches nothing gives %v", err)
	}
}

func TestFurtherWeightsAreRefusedWithAdviceThatWorks(t *testing.T) {
	for _, further := range []files{
		{"adapter_config.json": "{}", "adapter_model.safetensors": "x"},
		{"speech_tokenizer/model.safetensors": "x", "speech_tokenizer/config.json": "{}"},
		{"vision tower [v2]/weights/pytorch_model.bin": "x"},
		{"draft.safetensors": "x"},
	} {
		dir := model(further).create(t)
		_, err := decide(t, dir, job.FileChoice{})
		if !job.IsRefusal(err) {
			t.Fatalf("%v gives %v", further, err)
		}
		_, advice, _ := strings.Cut(err.Error(), "as they are with ")
		include, exclude, _ := strings.Cut(advice, ", or leave them out with ")
		patterns := func(flags string) []string {
			words, err := shellquote.Split(flags)
			must(t, err)
			return slices.DeleteFunc(words, func(word string) bool { return strings.HasPrefix(word, "--") })
		}
		included, err := decide(t, dir, job.FileChoice{Include: patterns(include)})
		must(t, err)
		excluded, err := decide(t, dir, job.FileChoice{Exclude: patterns(exclude)})
		must(t, err)
		for name := range further {
			if included[name] != isCopied || excluded[name] == isCopied {
				t.Errorf("%s is %q with %s, and %q with %s", name, included[name], include, excluded[name], exclude)
			}
		}
	}
}

func TestDamagedLoaderFilesAreRefused(t *testing.T) {
	for _, c := range []struct{ name, content, cause string }{
		{"tokenizer_config.json", `{"eos_token": "</`, "cut short"},
		{"generation_config.json", "", "empty"},
		{"tokenizer.model", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
		{"tokenizer.json", linkTo + "gone", reasonBrokenLink},
		{"vocab.json", linkTo + "/etc/passwd", reasonLeaves},
		{"merges.txt", pipe, reasonSpecial},
	} {
		dir := model(files{c.name: c.content}).create(t)
		_, err := decide(t, dir, job.FileChoice{})
		if !job.IsRefusal(err) || !strings.Contains(err.Error(), c.cause) ||
			!strings.Contains(err.Error(), "--exclude "+c.name) {
			t.Errorf("%s gives %v, want %q", c.name, err, c.cause)
		}
		wantDecisions(t, dir, job.FileChoice{Exclude: []string{c.name}}, map[string]string{c.name: reasonExcluded})
	}
	asSaved := files{"generation_config.json": "\uFEFF{\"x\": Infinity}\r\n", "chat_template.jinja": ""}
	wantDecisions(t, model(asSaved).create(t), job.FileChoice{},
		map[string]string{"generation_config.json": isCopied, "chat_template.jinja": isCopied})
}

func TestNoLinkLeadsToAPrivateFile(t *testing.T) {
	dir := files{
		"private/key": "secret", "private/a.png": "secret", "base/tokenizer.json": "{}", "base/weights": weights(),
		"alias":                   linkTo + "model",
		"model/.git/config":       "secret",
		"model/train.jsonl":       "secret",
		"model/docs/card.md":      "![](assets/a.png)",
		"model/model.safetensors": linkTo + "../base/weights",
		"model/tokenizer.json":    linkTo + "../base/tokenizer.json",
		"model/README.md":         linkTo + "docs/card.md",
		"model/LICENSE":           linkTo + "../private/key",
		"model/NOTICE":            linkTo + ".git/config",
		"model/COPYING":           linkTo + "train.jsonl",
		"model/USE_POLICY.md":     linkTo + "USE_POLICY.md",
		"model/assets":            linkTo + "../private",
	}.create(t)
	wantDecisions(t, filepath.Join(dir, "alias"), job.FileChoice{}, map[string]string{
		"README.md": isCopied, "tokenizer.json": isCopied, ".git/": reasonTool, "train.jsonl": reasonTraining,
		"LICENSE": reasonLeaves, "NOTICE": reasonLeaves, "COPYING": reasonLeaves, "USE_POLICY.md": reasonBrokenLink,
		"assets": reasonUnlisted, "docs/": reasonUnlisted,
	})
}

func TestTheHubCachesLinksAreFollowed(t *testing.T) {
	const entry, snapshot = "hub/models--o--n/", "hub/models--o--n/snapshots/abc/"
	dir := files{
		"token": "secret", "hub/blobs/12/1234": "![](docs/a.png)", "hub/models--o--other/blobs/9": "another model's",
		entry + "blobs/1": weights(), entry + "blobs/2": "x", entry + "blobs/3": linkTo + "../../blobs/12/1234",
		snapshot + "model.safetensors": linkTo + "../../blobs/1",
		snapshot + "docs/a.png":        linkTo + "../../../blobs/2",
		snapshot + "README.md":         linkTo + "../../blobs/3",
		snapshot + "LICENSE":           linkTo + "../../../../token",
		snapshot + "NOTICE":            linkTo + "../../../models--o--other/blobs/9",
	}.create(t)
	wantDecisions(t, filepath.Join(dir, snapshot), job.FileChoice{}, map[string]string{
		"docs/a.png": isCopied, "README.md": isCopied, "LICENSE": reasonLeaves, "NOTICE": reasonLeaves,
	})
}

func TestToDownload(t *testing.T) {
	for _, repository := range []map[string]bool{
		{
			"config.json": true, "model.safetensors.index.json": true, "model-00001-of-00002.safetensors": true,
			"added_tokens.json": true, "2_Dense/model.safetensors": true, "mm_projector.bin": true, "modeling_x.py": true,
			"consolidated.safetensors": false, "pytorch_model.bin": false, "onnx/config.json": false, "training_args.bin": false,
			"original/model.safetensors": false, "checkpoint-5/config.json": false, "q4.gguf": false,
		},
		{"consolidated.safetensors": true, "params.json": true, "consolidated.00.pth": false},
		{"pytorch_model-00001-of-00002.bin": true, "pytorch_model.bin.index.json": true, "tf_model.h5": false},
	} {
		wanted := ToDownload(slices.Collect(maps.Keys(repository)))
		for path, want := range repository {
			if slices.Contains(wanted, path) != want {
				t.Errorf("%s: want downloaded to be %v", path, want)
			}
		}
	}
}

func TestToLoad(t *testing.T) {
	for needed, others := range map[string]string{
		"config.json model.safetensors tokenizer.json tokenizer_config.json generation_config.json chat_template.jinja": `README.md
			LICENSE a.png tokenizer.model vocab.json quantize_config.json model.fp16.safetensors eval/config.json`,
		"model.fp16.safetensors vocab.json merges.txt modules.json 1_Pooling/config.json adapter_config.json": "demo.py",
	} {
		if diff := cmp.Diff(strings.Fields(needed), ToLoad(strings.Fields(needed+" "+others))); diff != "" {
			t.Error(diff)
		}
	}
}
