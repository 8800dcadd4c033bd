package main

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/requant-project/requant/formats/report"
)

// rewrite changes a file's content, and leaves it its size and modification time, as `cp -p` can.
func rewrite(t *testing.T, path string, edit func(content []byte)) {
	modified := must(os.Stat(path))(t).ModTime()
	content := []byte(readFile(t, path))
	edit(content)
	writeFile(t, path, string(content))
	check(t, os.Chtimes(path, modified, modified))
}

// flipLastSigns changes the last tensor of a BF16 file.
func flipLastSigns(content []byte) {
	for i := len(content) - 1; i > len(content)-32; i -= 2 {
		content[i] ^= 0x80
	}
}

func TestFinishedWorkIsReusedOnlyForTheSameWeights(t *testing.T) {
	t.Parallel()
	for name, flags := range map[string][]string{
		"streamed":   {"--to", "nf4", "--max-shard-size", "1MB"},
		"calibrated": {"--to", "awq", "--calibration-samples", "2"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSandbox(t)
			s.run(0, conversion(sample, "source", "bf16")...)
			convert := func(output string, more ...string) []string {
				return append(briefly(append([]string{"convert", "source", output}, flags...)...), more...)
			}
			weights := s.path("source", "model.safetensors")
			s.run(exitGate, convert("out", "--max-kl", "0")...)
			units := len(finishedUnits(s.path("out")))
			rewrite(t, weights, func([]byte) {})
			s.run(exitGate, convert("out", "--max-kl", "0")...).says("with " + plural(units, "shard") + " from an earlier run")

			rewrite(t, weights, flipLastSigns)
			s.run(0, convert("out")...)
			s.run(0, convert("fresh")...)
			sameOutput(t, s.path("fresh"), s.path("out"))
		})
	}
}

func TestCalibratedOutputFollowsMaxShardSize(t *testing.T) {
	s := newSandbox(t)
	shards := func(dir string) []string { return must(filepath.Glob(s.path(dir, "*.safetensors")))(t) }
	s.run(0, conversion(sample, "whole", "awq", "--awq-stages", "none")...).says("in 1 shard")
	const limit, header = 150_000, 8_000 // a block has about 420 kB
	s.run(0, conversion(sample, "split", "awq", "--awq-stages", "none", "--max-shard-size", "150kB")...).says("in " +
		plural(len(shards("split")), "shard"))
	if len(shards("whole")) != 1 || !cmp.Equal(readTensors(t, s.path("whole")), readTensors(t, s.path("split"))) {
		t.Errorf("%v does not hold the same tensors as %v", shards("whole"), shards("split"))
	}
	for _, path := range shards("split")[1:] { // the first is the embedding, which is larger by itself
		if size := must(os.Stat(path))(t).Size(); size > limit+header {
			t.Errorf("%s has %d bytes", path, size)
		}
	}
}

// here is how the recorded work folders name the sandbox; see peers/goldens/work_folders.py.
const here = "/proc/self/cwd/"

// withRecordedWork unpacks the work folders that version 1 wrote, beside their source.
func withRecordedWork(t *testing.T) *sandbox {
	s := newSandbox(t)
	check(t, exec.Command("tar", "--no-same-owner", "-xzf", "testdata/work-folders-v1.tar.gz", "-C", s.dir).Run())
	// The blocks were made after the source was last touched, which unpacking has just undone.
	for _, shard := range must(filepath.Glob(s.path(".stopped-awq.requant", "units-*", "*.safetensors")))(t) {
		check(t, os.Chtimes(shard, time.Now(), time.Now()))
	}
	return s
}

func TestWorkFoldersOfVersion1Resume(t *testing.T) {
	s := withRecordedWork(t)
	for output, flags := range map[string][]string{
		"stopped-awq": {"--to", "awq", "--calibration", here + "ids.jsonl"},
		"stopped-nf4": {"--to", "nf4", "--max-shard-size", "4KB"},
	} {
		work := workFolder(s.path(output))
		verdict, rows := readReport(t,
			work), must(report.ParseTable([]byte(readFile(t, filepath.Join(work, report.TableName)))))(t)
		if verdict.Passed || verdict.Verified != report.VerifiedForward || len(rows) != verdict.Weights.Checked {
			t.Errorf("%s: the stored report reads as %+v, with %d rows", output, verdict, len(rows))
		}
		units := len(finishedUnits(s.path(output)))
		s.run(0, briefly(append([]string{"convert", here + "source", here + output}, flags...)...)...).says("with " +
			plural(units, "shard") + " from an earlier run")
		if resumed := readReport(t, s.path(output)); !(resumed.KLMean < 1.5*verdict.KLMean &&
			resumed.KLMean > verdict.KLMean/1.5) {
			t.Errorf("%s: the KL is %v, and was %v", output, resumed.KLMean, verdict.KLMean)
		}
		absent(t, work)
	}
}

func TestBlocksOfVersion1AreNotReusedForOtherWeights(t *testing.T) {
	s := withRecordedWork(t)
	for _, shard := range must(filepath.Glob(s.path(".stopped-awq.requant", "units-*", "*.safetensors")))(t) {
		check(t, os.Chtimes(shard, time.Now(), time.Now().Add(-time.Minute)))
	}
	rewrite(t, s.path("source", "model.safetensors"), flipLastSigns)
	for _, output := range []string{"stopped-awq", "fresh"} {
		s.run(0, briefly("convert", here+"source", here+output, "--to", "awq", "--fast", "--calibration", here+"ids.jsonl")...)
	}
	sameOutput(t, s.path("fresh"), s.path("stopped-awq"))
}

func TestPublicationOfVersion1IsFinishedWithTheUsersFiles(t *testing.T) {
	s := withRecordedWork(t)
	s.run(0, conversion(here+"source", here+"midway", "f32", "--overwrite")...)
	s.stillHolds("midway", map[string]string{".hg/store": "the user's", "evals/scores.txt": "the user's",
		"README.md": "the user's"})
	s.run(0, conversion("source", "fresh", "f32")...)
	if !cmp.Equal(readTensors(t, s.path("fresh")), readTensors(t, s.path("midway"))) {
		t.Error("the output does not hold the new weights")
	}
	absent(t, workFolder(s.path("midway")))
}
