package checkpoint

import (
	"testing"

	"github.com/google/go-cmp/cmp"

	"github.com/requant-project/requant/storage/storagetest"
)

func TestARemoteFolderOpensAsALocalOneDoes(t *testing.T) {
	folder := files{
		ConfigName: "{}", IndexName: indexOf(first, second), first: shard(1, "a"), second: shard(2, "b"),
		"notes/deep.txt": "x", "pytorch_model.bin": "x", "single/lone.safetensors": shard(3, "c"),
	}
	bucket := storagetest.NewBucket()
	for name, content := range folder {
		bucket.Put(bucket.URL+"/model/"+name, []byte(content))
	}
	describe := func(path string) []any {
		c := mustOpen(t, path)
		return []any{contents(c), c.Has(ConfigName), c.Has("absent.json")}
	}
	for _, below := range []string{"", "/single/lone.safetensors"} {
		if diff := cmp.Diff(describe(folder.create(t)+below), describe(bucket.URL+"/model"+below)); diff != "" {
			t.Error(diff)
		}
	}
}
