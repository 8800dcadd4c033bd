package main

import (
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func (s *sandbox) plant(dir string, names ...string) map[string]string {
	planted := map[string]string{}
	for _, name := range names {
		planted[name] = "the user's " + name
		writeFile(s.t, s.path(dir, name), planted[name])
	}
	return planted
}

func (s *sandbox) stillHolds(dir string, planted map[string]string) {
	s.t.Helper()
	for name, content := range planted {
		if got, err := os.ReadFile(s.path(dir, name)); string(got) != content {
			s.t.Errorf("%s holds %q (%v), want %q", name, got, err, content)
		}
	}
}

func TestCloneAsOutputKeepsTheUsersFiles(t *testing.T) {
	s := newSandbox(t)
	s.copyOf(sample, "first")
	s.copyOf(sample, "second")
	s.plant("first", "README.md", "LICENSE", "NOTICE", "chat_template.jinja")
	writeFile(t, s.path("second", "README.md"), "the second card")
	writeFile(t, s.path("second", "LICENSE"), "the second licence")
	planted := s.plant("out", ".git/HEAD", ".gitattributes")
	s.run(0, conversion("first", "out", "bf16", "--max-shard-size", "2MB")...)

	maps.Copy(planted, s.plant("out", "evals/scores.json", "m2/model.safetensors", "lora.safetensors"))
	planted["README.md"] = "the card, as the user has edited it"
	writeFile(t, s.path("out", "README.md"), planted["README.md"])
	s.run(0, conversion("second", "out", "nf4", "--overwrite")...).says("keeps its own README.md")
	s.stillHolds("out", planted)

	// Apart from those, the folder is what a conversion into a new one gives.
	s.run(0, conversion("second", "fresh", "nf4", "--exclude", "README.md")...)
	for name := range planted {
		check(t, os.Remove(s.path("out", name)))
	}
	sameOutput(t, s.path("fresh"), s.path("out"))
	absent(t, workFolder(s.path("out")))
}

func TestUsersFileInTheWayIsRefusedBeforeAnyWork(t *testing.T) {
	s := newSandbox(t)
	s.copyOf(sample, "source")
	s.copyOf(sample, "out")
	writeFile(t, s.path("source", "value_head.bin"), "the source's")
	s.plant("out", "value_head.bin")
	before := digests(t, s.dir)
	s.refuses(conversion("source", "out", "nf4", "--overwrite"), "value_head.bin", "move it")
	if difference := cmp.Diff(before, digests(t, s.dir)); difference != "" {
		t.Errorf("files changed:\n%s", difference)
	}
}

func TestFolderMountedInsideAnOutputIsLeftAlone(t *testing.T) {
	s := newSandbox(t)
	s.copyOf(sample, "out")
	planted := s.plant("data", "tool_use.jinja", "scores.json")
	inside := s.path("out", "additional_chat_templates")
	check(t, os.Mkdir(inside, 0o755))
	if err := syscall.Mount(s.path("data"), inside, "", syscall.MS_BIND, ""); err != nil {
		t.Skipf("a bind mount needs root: %v", err)
	}
	t.Cleanup(func() { check(t, syscall.Unmount(inside, syscall.MNT_DETACH)) })
	s.run(0, conversion(sample, "out", "nf4", "--overwrite")...)
	s.stillHolds("data", planted)
}

func TestPrivateFilesStayOutAndModesNeverWiden(t *testing.T) {
	s := newSandbox(t)
	source := s.copyOf(sample, "source")
	private := s.plant("source", ".env.local", ".netrc", ".ssh/id_rsa", "train.jsonl", "training_args.bin", "runs/events",
		"keys.txt")
	s.plant("source", "LICENSE")
	for _, name := range []string{"LICENSE", "config.json", firstShard} {
		check(t, os.Chmod(filepath.Join(source, name), 0o600))
	}
	for _, to := range [][]string{{"nf4"}, {"awq", "--awq-stages", "none"}} {
		done := s.run(0, conversion("source", to[0], to[0], to[1:]...)...)
		for name := range private {
			top, _, _ := strings.Cut(name, "/")
			done.says(top)
			absent(t, s.path(to[0], top))
		}
		for _, name := range []string{"LICENSE", "config.json", "model.safetensors"} {
			if mode := must(os.Stat(s.path(to[0], name)))(t).Mode(); mode != 0o600 {
				t.Errorf("%s of %s has the mode %v", name, to[0], mode)
			}
		}
	}
	s.run(0, conversion("source", "more", "nf4", "--include", "keys.*")...)
	s.stillHolds("more", map[string]string{"keys.txt": private["keys.txt"]})
}

func TestWeightsGetTheNamesThatTheirLoaderLooksFor(t *testing.T) {
	s := newSandbox(t)
	weightFiles := func(dir string) []string {
		return slices.DeleteFunc(slices.Sorted(maps.Keys(digests(t, s.path(dir)))), func(name string) bool {
			return !strings.Contains(name, "safetensors")
		})
	}
	for _, c := range []struct{ file, config, stem string }{
		{"weights.safetensors", `{"model_type": "plain", "transformers_weights": "weights.safetensors"}`, "model"},
		{"diffusion_pytorch_model.safetensors", `{"_class_name": "AutoencoderKL", "_diffusers_version": "0.30.0"}`,
			"diffusion_pytorch_model"},
	} {
		source := s.plainSource("source of "+c.stem, 2, 64)
		check(t, os.Rename(filepath.Join(source, "model.safetensors"), filepath.Join(source, c.file)))
		writeFile(t, filepath.Join(source, "config.json"), c.config)
		s.run(0, conversion(source, c.stem, "f32", oneTensorEach)...)
		s.run(0, conversion(source, c.stem, "f16", "--overwrite")...)
		if got, want := weightFiles(c.stem), []string{c.stem + ".safetensors",
			c.stem + ".safetensors.index.json"}; !slices.Equal(got, want) {
			t.Errorf("the output holds %v, want %v", got, want)
		}
		if config := readFile(t, s.path(c.stem, "config.json")); strings.Contains(config, "transformers_weights") {
			t.Errorf("the config names a file that is gone: %s", config)
		}
		s.run(0, "validate", source, c.stem)
	}
}
