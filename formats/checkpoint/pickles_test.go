package checkpoint

import (
	"bytes"
	"os"
	"testing"

	"github.com/requant-project/requant/storage/storagetest"
)

func readPickle(t *testing.T, name string) string {
	t.Helper()
	content, err := os.ReadFile("../pytorch/testdata/" + name)
	must(t, err)
	return string(content)
}

func TestPicklesOpenFromADiskOrAStore(t *testing.T) {
	const part = "pytorch_model-00001-of-00001.bin"
	expected, zipped := mustOpen(t, "../pytorch/testdata/expected.safetensors"), readPickle(t, "zip.bin")
	for name, folder := range map[string]files{
		"single":              {pickleName: zipped, "training_args.bin": "x"},
		"legacy":              {pickleName: readPickle(t, "legacy.bin")},
		"indexed":             {part: zipped, pickleName + indexSuffix: `{"weight_map": {"tied": "` + part + `"}}`},
		"without an index":    {part: zipped},
		"of diffusers":        {"diffusion_pytorch_model.bin": zipped},
		"beside a value head": {pickleName: zipped, "value_head.safetensors": shard(1, "v")},
		"beside safetensors":  {pickleName: "x", singleName: readPickle(t, "expected.safetensors")},
	} {
		bucket := storagetest.NewBucket()
		for file, content := range folder {
			bucket.Put(bucket.URL+"/model/"+file, []byte(content))
		}
		for _, path := range []string{folder.create(t), bucket.URL + "/model"} {
			c := mustOpen(t, path)
			if len(c.Tensors()) != len(expected.Tensors()) {
				t.Fatalf("%s: %s has %d tensors", name, path, len(c.Tensors()))
			}
			for i, want := range expected.Tensors() {
				if got := c.Tensors()[i]; !bytes.Equal(got.Copy(), want.Data()) || !bytes.Equal(got.Data(), want.Data()) {
					t.Errorf("%s: %s of %s has other elements", name, want.Name, path)
				}
			}
		}
	}
}
