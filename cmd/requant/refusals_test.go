package main

import (
	"bytes"
	"encoding/binary"
	"math"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/requant-project/requant/formats/checkpoint"
)

const firstShard = "model-00001-of-00002.safetensors"

// refuses runs a command that must fail with one message, at the first attempt.
func (s *sandbox) refuses(command []string, naming ...string) {
	s.t.Helper()
	refused := s.run(exitFailed, command...)
	before, message, _ := strings.Cut(refused.stderr.String(), "requant: ")
	if strings.Count(message, "\n") != 1 || strings.Contains(before, "again") || refused.stdout.String() != "" {
		s.t.Errorf("want one line and no retry: %v", refused)
	}
	for _, name := range naming {
		if !strings.Contains(message, name) {
			s.t.Errorf("the message does not name %q: %s", name, message)
		}
	}
}

func TestBadInputIsRefusedCleanly(t *testing.T) {
	setScale := func(value float32) func(testing.TB, string) {
		return func(t testing.TB, dir string) {
			editTensors(t, dir, func(all tensors) {
				binary.LittleEndian.PutUint32(all[queryScale].Data, math.Float32bits(value))
			})
		}
	}
	cases := map[string]struct {
		damage func(t testing.TB, dir string)
		naming []string
	}{
		"truncated data": {func(t testing.TB, dir string) {
			check(t, os.Truncate(filepath.Join(dir, firstShard), 1<<20))
		}, []string{firstShard, "truncated"}},
		"overlapping data": {func(t testing.TB, dir string) {
			header := `{"a":{"dtype":"F32","shape":[2],"data_offsets":[0,8]},"b":{"dtype":"F32","shape":[2],"data_offsets":[4,12]}}`
			writeFile(t, filepath.Join(dir, firstShard),
				string(binary.LittleEndian.AppendUint64(nil, uint64(len(header))))+header+"123456789012")
		}, []string{firstShard, `"b"`, "overlap"}},
		"oversized header": {func(t testing.TB, dir string) {
			path := filepath.Join(dir, firstShard)
			writeFile(t, path, string(binary.LittleEndian.AppendUint64(nil, 1<<40))+readFile(t, path)[8:])
		}, []string{firstShard, "header"}},
		"index that points outside": {func(t testing.TB, dir string) {
			replaceIn(t, filepath.Join(dir, checkpoint.IndexName), firstShard, "../"+firstShard)
		}, []string{checkpoint.IndexName, "outside"}},
		"missing scale": {func(t testing.TB, dir string) {
			editTensors(t, dir, func(all tensors) { delete(all, queryScale) })
		}, []string{"model.safetensors", queryWeight, "scale"}},
		"NaN": {func(t testing.TB, dir string) {
			editTensors(t, dir, func(all tensors) { all[queryWeight].Data[300] = 0x7f })
		}, []string{"model.safetensors", queryWeight, "NaN"}},
		"infinity": {setScale(float32(math.Inf(1))), []string{"model.safetensors", queryWeight, "Inf"}},
		"overflow": {setScale(1e6), []string{"model.safetensors", queryWeight, "overflows"}},
	}
	t.Parallel()
	for name, c := range cases {
		t.Run(name, func(t *testing.T) {
			s := newSandbox(t)
			source := s.copyOf(sample, "source")
			c.damage(t, source)
			before := digests(t, source)
			s.refuses(conversion("source", "out", "f16", "--max-shard-size", "2MB"), c.naming...)
			absent(t, s.path("out"), workFolder(s.path("out")))
			if !cmp.Equal(before, digests(t, source)) {
				t.Error("the source changed")
			}
		})
	}
}

func TestOutputThatIsTakenIsLeftAlone(t *testing.T) {
	s := newSandbox(t)
	s.copyOf(sample, "source")
	s.copyOf(sample, "checkpoint")
	writeFile(t, s.path("documents", "thesis.tex"), "the only copy")
	before := digests(t, s.dir)
	s.refuses(conversion("source", "documents", "nf4", "--overwrite"), s.path("documents"), "not empty")
	s.refuses(conversion("source", "checkpoint", "nf4"), "--overwrite")
	s.refuses(conversion("source", "source", "nf4", "--overwrite"), "overlaps")
	s.refuses(conversion("source", "source/nf4", "nf4"), "overlaps")
	if difference := cmp.Diff(before, digests(t, s.dir)); difference != "" {
		t.Errorf("files changed:\n%s", difference)
	}
}

func TestOverwriteReplacesOnlyAfterSuccess(t *testing.T) {
	s := newSandbox(t)
	output := s.copyOf(sample, "out")
	command := briefly("convert", sample, output, "--to", "nf4", "--overwrite")
	s.run(exitGate, append(command, "--max-kl", "0")...)
	if !cmp.Equal(digests(t, sample), digests(t, output)) {
		t.Error("a stopped job changed the old output")
	}
	s.run(0, command...)
	absent(t, filepath.Join(output, firstShard), workFolder(output))
	if format := readReport(t, output).Candidate.Format; format != "nf4" {
		t.Errorf("the output is %s", format)
	}
}

func TestEmptyAndCurrentFolderAsOutput(t *testing.T) {
	s := newSandbox(t)
	empty, current := s.path("empty"), s.path("current")
	check(t, os.Mkdir(empty, 0o700))
	check(t, os.Mkdir(current, 0o755))
	s.run(0, conversion(sample, empty, "nf4")...)
	if mode := must(os.Stat(empty))(t).Mode().Perm(); mode != 0o700 {
		t.Errorf("a private folder became %v", mode)
	}
	before := must(os.Stat(current))(t)
	s.dir = current
	s.run(0, conversion(sample, ".", "nf4")...)
	if !os.SameFile(before, must(os.Stat(current))(t)) {
		t.Error("the shell's folder was replaced")
	}
	sameOutput(t, empty, current)
}

// mount puts a small filesystem in the sandbox.
func (s *sandbox) mount(size string) string {
	dir := s.path("volume")
	check(s.t, os.Mkdir(dir, 0o755))
	if err := syscall.Mount("tmpfs", dir, "tmpfs", 0, "size="+size); err != nil {
		s.t.Skipf("mounting a tmpfs needs root: %v", err)
	}
	s.t.Cleanup(func() { check(s.t, syscall.Unmount(dir, syscall.MNT_DETACH)) })
	return dir
}

func TestMountPointAsOutput(t *testing.T) {
	s := newSandbox(t)
	volume := s.mount("5m")
	s.refuses(conversion(sample, volume, "f32"), "too little disk")
	if left := must(os.ReadDir(volume))(t); len(left) > 0 {
		t.Errorf("the refused job left %v", left)
	}
	s.run(0, conversion(sample, volume, "nf4")...)
	s.run(0, conversion(sample, "plain", "nf4")...)
	sameOutput(t, s.path("plain"), volume)
}

func TestDiskThatFillsInMidJob(t *testing.T) {
	s := newSandbox(t)
	volume := s.mount("4m")
	output, filler := filepath.Join(volume, "out"), filepath.Join(volume, "filler")
	command := conversion(s.plainSource("source", 60, 4096), output, "f32", oneTensorEach)
	first := s.start(command...)
	first.until("finish some units", func() bool { return len(finishedUnits(output)) >= 3 })
	first.signal(syscall.SIGSTOP)
	if os.WriteFile(filler, bytes.Repeat([]byte{1}, 4<<20), 0o644) == nil {
		t.Fatal("the disk did not fill")
	}
	first.signal(syscall.SIGCONT).exits(exitFailed).says("no space left")
	absent(t, output)
	check(t, os.Remove(filler))
	s.run(0, command...).says("from an earlier run")
}

func TestLiveCommandKeepsItsClaimAndADeadOneLosesIt(t *testing.T) {
	s := newSandbox(t)
	hub := s.heldHub()
	holder := s.start(conversion(hubModel, "out", "nf4")...)
	hub.holds(holder)
	check(t, os.Symlink(s.dir, s.path("alias")))
	rival := conversion(sample, "alias/out", "bf16")
	s.refuses(rival, "claimed", hubModel)
	holder.kill()
	s.run(0, rival...)
	absent(t, workFolder(s.path("out")))
}
