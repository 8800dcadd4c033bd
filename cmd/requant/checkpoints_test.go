package main

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/tensor"
)

// sample is the trained FP8 checkpoint.
var sample, _ = filepath.Abs("../../testdata/tiny-llama-fp8")

const (
	queryWeight = "model.layers.1.self_attn.q_proj.weight"
	queryScale  = queryWeight + "_scale_inv"
)

// conversion is the command line of a job that checks only the weights.
func conversion(source, output, to string, flags ...string) []string {
	return append([]string{"convert", source, output, "--to", to, "--validate", "weights"}, flags...)
}

// briefly makes a command run the whole validation, on little text.
func briefly(args ...string) []string {
	return append(args, "--validate", "full", "--samples", "1", "--seq-len", "32")
}

type storedTensor struct {
	safetensors.Info
	Data []byte
}

type tensors map[string]storedTensor

func readTensors(t testing.TB, dir string) tensors {
	t.Helper()
	opened := must(checkpoint.Open(t.Context(), storage.Any{}, dir))(t)
	defer opened.Close()
	all := tensors{}
	for _, stored := range opened.Tensors() {
		all[stored.Name] = storedTensor{stored.Info, bytes.Clone(stored.Data())}
	}
	return all
}

func (all tensors) write(t testing.TB, path string) {
	t.Helper()
	var infos []safetensors.Info
	for _, stored := range all {
		infos = append(infos, stored.Info)
	}
	var file bytes.Buffer
	check(t, safetensors.Write(&file, infos, func(info safetensors.Info) []byte { return all[info.Name].Data }))
	writeFile(t, path, file.String())
}

func writeFile(t testing.TB, path, content string) {
	t.Helper()
	check(t, os.MkdirAll(filepath.Dir(path), 0o755))
	check(t, os.WriteFile(path, []byte(content), 0o644))
}

func readFile(t testing.TB, path string) string {
	t.Helper()
	return string(must(os.ReadFile(path))(t))
}

// replaceIn changes the first place where a file holds a text.
func replaceIn(t testing.TB, path, old, replacement string) {
	t.Helper()
	before, after, found := strings.Cut(readFile(t, path), old)
	if !found {
		t.Fatalf("%s does not hold %q", path, old)
	}
	writeFile(t, path, before+replacement+after)
}

// copyOf copies a folder into the sandbox.
func (s *sandbox) copyOf(dir, name string) string {
	s.t.Helper()
	check(s.t, os.CopyFS(s.path(name), os.DirFS(dir)))
	return s.path(name)
}

// editTensors rewrites a checkpoint as one file.
func editTensors(t testing.TB, dir string, edit func(tensors)) {
	t.Helper()
	all := readTensors(t, dir)
	edit(all)
	for _, path := range must(filepath.Glob(filepath.Join(dir, "model*.safetensors*")))(t) {
		check(t, os.Remove(path))
	}
	all.write(t, filepath.Join(dir, "model.safetensors"))
}

// oneTensorEach is the flag that gives each tensor a shard, and so a job many units.
const oneTensorEach = "--max-shard-size=1"

// plainSource writes a checkpoint of BF16 tensors that belongs to no known architecture.
func (s *sandbox) plainSource(name string, count, elements int) string {
	all := tensors{}
	for i := range count {
		info := safetensors.Info{Name: fmt.Sprintf("blocks.%d.weight", i), DType: safetensors.BF16,
			Shape: []int{elements / 64, 64}}
		data := make([]byte, 2*elements)
		quant.Fast.Narrow(data, modeltest.Hashed(info.Name, info.Shape...).Values, tensor.BF16)
		all[info.Name] = storedTensor{info, data}
	}
	all.write(s.t, s.path(name, "model.safetensors"))
	writeFile(s.t, s.path(name, checkpoint.ConfigName), `{"model_type": "plain"}`)
	return s.path(name)
}

// longText is enough for a forward pass of a minute or more.
func (s *sandbox) longText() string {
	writeFile(s.t, s.path("text.txt"),
		strings.Repeat("Once upon a time there was a model that wanted to be smaller. ", 200_000))
	return s.path("text.txt")
}

// digests maps each file under a folder to a hash of its content.
func digests(t testing.TB, dir string) map[string]string {
	t.Helper()
	found := map[string]string{}
	check(t, fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if err == nil && !entry.IsDir() {
			found[name] = fmt.Sprintf("%.8x", sha256.Sum256([]byte(readFile(t, filepath.Join(dir, name)))))
		}
		return err
	}))
	return found
}

// sameOutput fails unless two outputs hold the same files, byte for byte but for their reports.
func sameOutput(t testing.TB, want, got string) {
	t.Helper()
	if !readReport(t, got).Passed {
		t.Fatalf("%s holds a report that did not pass", got)
	}
	wanted, found := digests(t, want), digests(t, got)
	for _, files := range []map[string]string{wanted, found} {
		maps.DeleteFunc(files, func(name, _ string) bool { return strings.HasPrefix(name, "requant-") })
	}
	if difference := cmp.Diff(wanted, found); difference != "" || len(found) == 0 {
		t.Fatalf("%s differs from %s:\n%s", got, want, difference)
	}
}

func readReport(t testing.TB, dir string) *report.Report {
	t.Helper()
	return must(report.Parse([]byte(readFile(t, filepath.Join(dir, report.FileName)))))(t)
}

func workFolder(output string) string {
	return filepath.Join(filepath.Dir(output), "."+filepath.Base(output)+".requant")
}

// finishedUnits maps the record of each unit in an output's work folder to the attempt that it names.
func finishedUnits(output string) map[string]string {
	records, _ := filepath.Glob(filepath.Join(workFolder(output), "units-*", "?????.json")) // the pattern is sound
	finished := map[string]string{}
	for _, path := range records {
		if record, err := os.ReadFile(path); err == nil {
			finished[path] = string(record)
		}
	}
	return finished
}

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

func absent(t testing.TB, paths ...string) {
	t.Helper()
	for _, path := range paths {
		if exists(path) {
			t.Errorf("%s exists, and holds %v", path, digests(t, path))
		}
	}
}
