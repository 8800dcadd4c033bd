package checkpoint

import (
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/google/go-cmp/cmp"
)

func pathsOf(extras []Extra) (paths []string) {
	for _, extra := range extras {
		paths = append(paths, extra.Path)
	}
	return paths
}

const isCopied = "copied"

func checkFates(t *testing.T, dir string, want map[string]string) {
	t.Helper()
	copied, leftOut, err := mustOpen(t, dir).Extras()
	must(t, err)
	got := map[string]string{}
	for _, path := range pathsOf(copied) {
		got[path] = isCopied
	}
	for _, file := range leftOut {
		got[file.Path] = file.Reason
	}
	if diff := cmp.Diff(want, got); diff != "" {
		t.Error(diff)
	}
}

func TestExtrasLeavesOutOnlyWhatWouldMislead(t *testing.T) {
	want := map[string]string{
		"chat_template.jinja": isCopied, "unknown.xyz": isCopied, "docs/config.json": isCopied, "training_args.bin": isCopied,
		"2_Dense/model.safetensors": isCopied, "original/params.json": isCopied, ".gitattributes": isCopied,
		"consolidated.safetensors": reasonSecondCopy, "consolidated.safetensors.index.json": reasonSecondCopy,
		"pytorch_model.bin": reasonSecondCopy, "pytorch_model.bin.index.json": reasonSecondCopy,
		"original/consolidated.00.pth": reasonSecondCopy, "q4.GGUF": reasonSecondCopy, "large.pt": reasonSecondCopy, "onnx": reasonSecondCopy,
		"optimizer.pt": reasonTraining, "checkpoint-500": reasonTraining, ".git": reasonToolState, ".env": reasonToolState,
		"requant-report.json": reasonReport, "requant-tensors.parquet": reasonReport, "queue": reasonSpecial,
	}
	folder := files{ConfigName: "{}", singleName: shard(1, "a")}
	for name := range want {
		if slices.Contains([]string{"onnx", "checkpoint-500", ".git"}, name) {
			name += "/config"
		}
		folder[name] = "x"
	}
	folder["queue"], folder["large.pt"] = pipe, strings.Repeat("x", smallFileBytes)
	checkFates(t, folder.create(t), want)
}

func TestExtrasFollowsNoLinkToAPrivateFile(t *testing.T) {
	dir := files{
		"private/key": "secret", "base/tokenizer.json": "{}", "base/weights": shard(1, "a"),
		"alias":                       linkTo + "model",
		"model/.git/config":           "secret",
		"model/README.md":             "x",
		"model/" + singleName:         linkTo + "../base/weights",
		"model/tokenizer.json":        linkTo + "../base/tokenizer.json",
		"model/tokenizer_config.json": linkTo + "../private/key",
		"model/LICENSE":               linkTo + "../private/key",
		"model/NOTICE":                linkTo + ".git/config",
		"model/card.md":               linkTo + "README.md",
		"model/assets":                linkTo + "../private",
		"model/loop":                  linkTo + "loop",
	}.create(t)
	checkFates(t, filepath.Join(dir, "alias"), map[string]string{
		"README.md": isCopied, "card.md": isCopied, "tokenizer.json": isCopied, ".git": reasonToolState,
		"tokenizer_config.json": reasonLeaves, "LICENSE": reasonLeaves, "NOTICE": reasonLeaves,
		"assets": reasonLinkedDir, "loop": reasonBrokenLink,
	})
}

func TestExtrasFollowsTheHubCachesLinks(t *testing.T) {
	const entry, snapshot = "hub/models--o--n/", "hub/models--o--n/snapshots/abc/"
	dir := files{
		"token": "secret", "hub/blobs/12/1234": "shared", "hub/models--o--other/blobs/9": "another model's",
		entry + "blobs/1": shard(1, "a"), entry + "blobs/2": "x", entry + "blobs/3": linkTo + "../../blobs/12/1234",
		snapshot + singleName:   linkTo + "../../blobs/1",
		snapshot + "docs/a.md":  linkTo + "../../../blobs/2",
		snapshot + "README.md":  linkTo + "../../blobs/3",
		snapshot + "stolen.txt": linkTo + "../../../../token",
		snapshot + "other.txt":  linkTo + "../../../models--o--other/blobs/9",
	}.create(t)
	checkFates(t, filepath.Join(dir, snapshot), map[string]string{
		"docs/a.md": isCopied, "README.md": isCopied, "stolen.txt": reasonLeaves, "other.txt": reasonLeaves,
	})
}

func TestNeeded(t *testing.T) {
	for _, repository := range []map[string]bool{
		{
			ConfigName: true, IndexName: true, first: true, "tokenizer.model": true, "1_Pooling/config.json": true, "2_Dense/model.safetensors": true,
			"consolidated.safetensors": false, "pytorch_model.bin": false, "onnx/config.json": false,
			"original/consolidated.00.pth": false, "original/model.safetensors": false, "checkpoint-5/config.json": false,
		},
		{"consolidated.safetensors": true, "params.json": true},
	} {
		needed := Needed(slices.Collect(maps.Keys(repository)))
		for path, want := range repository {
			if slices.Contains(needed, path) != want {
				t.Errorf("%s: want needed to be %v", path, want)
			}
		}
	}
}
