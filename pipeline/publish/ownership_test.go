package publish

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/requant-project/requant/storage"
)

// fillWith gives each named file of a folder a content, by default its own name.
func fillWith(t *testing.T, dir, names string, contents map[string]string) {
	t.Helper()
	for _, name := range strings.Fields(names) {
		content, isGiven := contents[name]
		if !isGiven {
			content = name
		}
		path, store := storage.Join(dir, name), storage.Any{}
		if err := errors.Join(store.MakeDir(t.Context(), storage.Dir(path)),
			storage.WriteFile(t.Context(), store, path, []byte(content))); err != nil {
			t.Fatal(err)
		}
	}
}

func TestWhichFilesAreACheckpointsOwn(t *testing.T) {
	digest := func(content string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(content))) }
	const users = `.git/config .gitattributes evals/config.json m2/model.safetensors notes.txt train.py params.json
		lora.safetensors model.ema.safetensors model.pt q4.gguf value_head.safetensors `
	for name, c := range map[string]struct {
		own, users string
		contents   map[string]string
	}{
		"another tool's": {
			own: `config.json model.safetensors.index.json part-1.safetensors model-00001-of-00009.safetensors pytorch_model.bin
				tokenizer.json chat_template.jinja quantize_config.json modeling_x.py modules.json 1_Pooling/config.json`,
			users: users + "README.md LICENSE 1_Pooling/notes.txt",
			contents: map[string]string{
				"config.json":                  `{"auto_map": {"AutoModel": "modeling_x.X"}}`,
				"modules.json":                 `[{"path": "1_Pooling"}]`,
				"model.safetensors.index.json": `{"weight_map": {"a": "part-1.safetensors", "b": "notes.txt"}}`,
			},
		},
		"requant's": {
			own: "config.json model.safetensors requant-report.json requant-report.html LICENSE assets/a.png generation_config.json",
			users: users + `README.md pytorch_model.bin assets/b.png dict.txt draft_tokenizer/tokenizer.json modules.json
				additional_chat_templates/mine.jinja diffusion_pytorch_model.safetensors`,
			contents: map[string]string{"requant-report.json": fmt.Sprintf(`{"version": 1, "files": [
				{"path": "LICENSE", "sha256": %q}, {"path": "assets/a.png", "sha256": %q}, {"path": "README.md", "sha256": %q},
				{"path": ".git/config", "sha256": %q}, {"path": "../out/notes.txt", "sha256": %q}]}`,
				digest("LICENSE"), digest("assets/a.png"), digest("before the user's edit"), digest(".git/config"),
				digest("notes.txt"))},
		},
	} {
		t.Run(name, func(t *testing.T) {
			onEachStore(t, func(t *testing.T, d *Destination) {
				fillWith(t, d.Path, c.own+" "+c.users, c.contents)
				old, err := d.inventory(t.Context())
				if err != nil || old.own[0].Path != "config.json" {
					t.Fatalf("the config is not the first to go: %v, %v", old, err)
				}
				if err := removeOwn(t.Context(), d.Work.Store, d.Path, old.own); err != nil {
					t.Fatal(err)
				}
				left, err := listFiles(t.Context(), d.Work.Store, d.Path)
				if diff := cmp.Diff(slices.Sorted(strings.FieldsSeq(c.users)),
					slices.Sorted(slices.Values(left))); diff != "" || err != nil {
					t.Error(diff, err)
				}
			})
		})
	}
}

func TestWhichFoldersMayBeAnOutput(t *testing.T) {
	const always, withOverwrite, never = "always", "with --overwrite", "never"
	for names, want := range map[string]string{
		"":                                      always,
		".git/HEAD .gitattributes":              always,
		".gitattributes":                        always,
		".git/HEAD README.md evals/scores.json": always,
		".git/HEAD tokenizer.json":              always,
		"config.json model-00001-of-00002.safetensors notes.txt": withOverwrite,
		"config.json pytorch_model.bin":                          withOverwrite,
		"model.safetensors":                                      withOverwrite,
		".git/HEAD config.json requant-report.json":              withOverwrite,
		"thesis.tex":                                        never,
		"model.safetensors thesis.tex":                      never,
		"config.json features.safetensors":                  never,
		"config.json models/model.safetensors":              never,
		".git/HEAD config.json main.py":                     never,
		"config.json model.safetensors adapter_config.json": never,
	} {
		t.Run(names, func(t *testing.T) {
			onEachStore(t, func(t *testing.T, d *Destination) {
				fillWith(t, d.Path, names, nil)
				got := never
				if d.Check(t.Context(), false) == nil {
					got = always
				} else if d.Check(t.Context(), true) == nil {
					got = withOverwrite
				}
				if got != want {
					t.Errorf("accepted %s, want %s", got, want)
				}
			})
		})
	}
}

func TestReleaseDeletesOnlyWhatRequantMade(t *testing.T) {
	const digest = "0123456789abcdef01234567"
	const users = "notes.txt plan-b.json files-old/a units-2026/a"
	onEachStore(t, func(t *testing.T, d *Destination) {
		mustClaim(t, d, claimOf("1", "cluster"), nil).Close()
		fillWith(t, d.Work.Path, users+" plan-"+digest+".json units-"+digest+"/00000.json files-abcdefgh2345/config.json", nil)
		if err := d.Release(t.Context(), claimOf("1", "").Owner, true); err != nil {
			t.Fatal(err)
		}
		left, err := listFiles(t.Context(), d.Work.Store, d.Work.Path)
		if diff := cmp.Diff(slices.Sorted(strings.FieldsSeq(users)), slices.Sorted(slices.Values(left))); diff != "" ||
			err != nil {
			t.Error(diff, err)
		}
	})
}

func TestLinkedFoldersAreNeverEntered(t *testing.T) {
	top := t.TempDir()
	at := func(name string) string { return filepath.Join(top, name) }
	fillWith(t, top, "out/config.json out/model.safetensors shared/tool_use.jinja shared/tokenizer.json", nil)
	err := errors.Join(os.Symlink("../shared", at("out/additional_chat_templates")),
		os.Symlink("../shared/tokenizer.json", at("out/tokenizer.json")), os.Symlink("shared", at(".linked.requant")))
	if err != nil {
		t.Fatal(err)
	}
	_, err = Find(storage.Disk{}, at("linked"))
	wantRefusal(t, err, "is a link")

	old, err := takeInventory(t.Context(), storage.Disk{}, at("out"))
	if err != nil || !old.isTaken("additional_chat_templates/rag.jinja") {
		t.Fatalf("a new file would be written through a link (%v)", err)
	}
	if err := removeOwn(t.Context(), storage.Disk{}, at("out"), old.own); err != nil {
		t.Fatal(err)
	}
	left, _ := filepath.Glob(at("*/*.*"))
	want := []string{at(".linked.requant/tokenizer.json"), at(".linked.requant/tool_use.jinja"),
		at("shared/tokenizer.json"), at("shared/tool_use.jinja")}
	if diff := cmp.Diff(want, left); diff != "" {
		t.Error(diff)
	}
}

func TestOutputInAHubCacheIsRefused(t *testing.T) {
	top := t.TempDir()
	t.Setenv("HF_HUB_CACHE", top+"/hub")
	fillWith(t, top, "hub/models--o--n/snapshots/abc/config.json", nil)
	if err := os.Symlink("hub/models--o--n/snapshots/abc", top+"/alias"); err != nil {
		t.Fatal(err)
	}
	for _, output := range []string{"hub/models--o--n/snapshots/abc", "hub/new", "alias",
		"other-cache/models--o--n/snapshots/abc"} {
		_, err := Find(storage.Disk{}, filepath.Join(top, output))
		wantRefusal(t, err, "Hub's cache")
	}
	if _, err := Find(storage.Disk{}, top+"/hub-models/out"); err != nil {
		t.Error(err)
	}
}
