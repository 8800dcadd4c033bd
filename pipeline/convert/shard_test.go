package convert_test

import (
	"bytes"
	"fmt"
	"maps"
	"math"
	"runtime"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/codectest"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/convert"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/pipeline/work"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/tensor"
)

const (
	bf16   = safetensors.BF16
	module = "model.layers.0.mlp.down_proj"
	name   = module + ".weight"
	// members make an architecture that is known only by its names, so that one linear layer is a model.
	members = `"model_type": "other", "dtype": "bfloat16", `
	config  = `{` + members + `"vocab_size": 4}`
)

func withEmbedding(parts codectest.Tensors) codectest.Tensors {
	all := codectest.Tensors{"model.embed_tokens.weight": codectest.Floats(bf16, codectest.Normals(0, 32, 1), 4, 8)}
	maps.Copy(all, parts)
	return all
}

func denseSource(t *testing.T, values []float32, rows int) string {
	return withEmbedding(codectest.Tensors{name: codectest.Floats(bf16, values, rows, len(values)/rows)}).Write(t, config)
}

func int4Source(t *testing.T, layout codectest.Int4Layout, m codectest.Int4) string {
	return withEmbedding(layout.Store(m, module)).Write(t, layout.Config(members, m.GroupSize))
}

// output is a converted model of one shard, which has passed its read-back.
type output struct {
	*codec.Model
	plan *plan.Plan
}

func tryConvert(t *testing.T, dir string, encoding job.Encoding) (*output, error) {
	t.Helper()
	if err := encoding.Normalize(); err != nil {
		t.Fatal(err)
	}
	ctx, folder := t.Context(), work.Folder{Store: storage.Disk{}, Path: t.TempDir()}
	planned, err := plan.New(codectest.Open(t, dir), job.Location{Path: dir, Name: "source"}, encoding)
	if err != nil {
		return nil, err
	}
	j, err := folder.Open(ctx, planned)
	if err != nil {
		t.Fatal(err)
	}
	defer j.Close()
	var task job.UnitTask
	if task.Files, err = convert.Files(ctx, j); err != nil || folder.Store.MakeDir(ctx, j.Units.Path) != nil {
		t.Fatal("preparing the work folder: ", err)
	}
	unit, err := convert.Shard(ctx, j, task, func(int64, int64) {})
	if err != nil {
		return nil, err
	}
	if unit.Fault != "" {
		t.Fatal(unit.Fault)
	}
	written, err := j.OpenShards(ctx, task.Files, j.Units.Shard(0, unit.Attempt))
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { written.Close() })
	return &output{written, planned}, nil
}

func mustConvert(t *testing.T, dir string, encoding job.Encoding) *output {
	t.Helper()
	written, err := tryConvert(t, dir, encoding)
	if err != nil {
		t.Fatal(err)
	}
	return written
}

func (o *output) file() []byte { return o.Checkpoint.Shards()[0].Bytes() }

func (o *output) folder(t *testing.T) string {
	return codectest.Folder(t, map[string][]byte{"config.json": []byte(o.plan.Config), "model.safetensors": o.file()})
}

func TestEveryInputReachesEveryStreamedTarget(t *testing.T) {
	const rows = 128
	values := codectest.Normals(1, rows*256, 0.02)
	dense, m := denseSource(t, values, rows), codectest.RoundToInt4(values, rows, 64)
	for from, dir := range map[string]string{
		"bf16": dense, "fp8": mustConvert(t, dense, job.Encoding{To: job.ToFP8}).folder(t),
		"nf4":  mustConvert(t, dense, job.Encoding{To: job.ToNF4}).folder(t),
		"gemm": int4Source(t, codectest.GEMM, m), "gptq": int4Source(t, codectest.GPTQ, m),
		"packed": int4Source(t, codectest.Packed, m),
	} {
		source := codectest.Values(t, codectest.Open(t, dir), name)
		for to, limit := range map[string]float64{job.ToF32: 0, job.ToBF16: 0x1p-8, job.ToF16: 0x1p-11, job.ToFP8: 0.04,
			job.ToNF4: 0.11} {
			if from == to && to == job.ToNF4 {
				continue
			}
			written := mustConvert(t, dir, job.Encoding{To: to})
			if off := quant.Portable.Compare(source, codectest.Values(t, written.Model, name)).Relative(); !(off <= limit) {
				t.Errorf("%s to %s is off by %v", from, to, off)
			}
			if isQuantized := to == job.ToFP8 ||
				to == job.ToNF4; strings.Contains(written.plan.Config, "quantization_config") != isQuantized {
				t.Errorf("%s to %s has the config %s", from, to, written.plan.Config)
			}
		}
	}
}

func TestFP8ToNF4EqualsTheWayThroughBF16(t *testing.T) {
	fp8 := mustConvert(t, denseSource(t, codectest.Normals(2, 128*128, 0.02), 128), job.Encoding{To: job.ToFP8}).folder(t)
	between := mustConvert(t, fp8, job.Encoding{To: job.ToBF16}).folder(t)
	if !bytes.Equal(mustConvert(t, fp8, job.Encoding{To: job.ToNF4}).file(),
		mustConvert(t, between, job.Encoding{To: job.ToNF4}).file()) {
		t.Error("the two differ")
	}
}

// Bands straddle chunks in the first shape, and are longer than a chunk in the second.
func TestFP8DependsOnNeitherChunksNorThreads(t *testing.T) {
	defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(0))
	for _, c := range []struct {
		rows, columns int
		scales        string
	}{{3072, 384, job.ScalesBlock}, {128, 8320, job.ScalesBlock}, {300, 4001, job.ScalesChannel}} {
		values := codectest.Normals(3, c.rows*c.columns, 0.02)
		dir := denseSource(t, values, c.rows)
		var first []byte
		for _, threads := range []int{1, 5} {
			runtime.GOMAXPROCS(threads)
			written := mustConvert(t, dir, job.Encoding{To: job.ToFP8})
			if first == nil {
				first = written.file()
			}
			if !bytes.Equal(first, written.file()) || written.plan.Encoding.Scales != c.scales {
				t.Errorf("%v on %d threads: other bytes, or %s scales", c, threads, written.plan.Encoding.Scales)
			}
		}
	}
}

func TestRepackingKeepsEveryCode(t *testing.T) {
	m := codectest.RoundToInt4(codectest.Normals(4, 1000*1152, 0.02), 1000, 128) // two chunks
	packed := mustConvert(t, int4Source(t, codectest.GPTQ, m), job.Encoding{To: job.ToAWQ})
	gemm := mustConvert(t, packed.folder(t), job.Encoding{To: job.ToAWQ, Layout: job.LayoutGEMM})
	if !bytes.Equal(packed.file(), withEmbedding(codectest.Packed.Store(m, module)).File(t)) {
		t.Error("GPTQ to compressed-tensors changed something")
	}
	if !bytes.Equal(gemm.file(), withEmbedding(codectest.GEMM.Store(m, module)).File(t)) {
		t.Error("compressed-tensors to GEMM changed something")
	}

	m = codectest.RoundToInt4(codectest.Normals(5, 8*192, 0.02), 8, 192)
	cut := mustConvert(t, int4Source(t, codectest.Packed, m), job.Encoding{To: job.ToAWQ})
	codectest.SameBits(t, codectest.Values(t, cut.Model, name), m.Values())
	if cut.plan.Encoding.GroupSize != 64 {
		t.Errorf("rows of 192 were cut into groups of %d", cut.plan.Encoding.GroupSize)
	}
}

func TestSymmetricCodesStaySymmetric(t *testing.T) {
	m := codectest.RoundToInt4(codectest.Normals(9, 8*128, 0.02), 8, 64)
	claimed := strings.Replace(codectest.GPTQ.Config(members, 64), `"bits"`, `"sym": true, "bits"`, 1)
	_, err := tryConvert(t, withEmbedding(codectest.GPTQ.Store(m, module)).Write(t, claimed), job.Encoding{To: job.ToAWQ})
	if !job.IsRefusal(err) || !strings.Contains(err.Error(), "zero points other than 8") {
		t.Errorf("a false claim of symmetry gave %v", err)
	}
	m.Zeros = bytes.Repeat([]byte{8}, len(m.Zeros))
	written := mustConvert(t, withEmbedding(codectest.GPTQ.Store(m, module)).Write(t, claimed), job.Encoding{To: job.ToAWQ})
	codectest.SameBits(t, codectest.Values(t, written.Model, name), m.Values())
	if _, found := written.Checkpoint.Tensor(module + ".weight_zero_point"); found {
		t.Error("zero points were stored")
	}
}

func TestWhatCannotBeWrittenIsRefused(t *testing.T) {
	with := func(value float64) string {
		values := codectest.Normals(6, 128*128, 0.02)
		values[3*128+5] = float32(value)
		return denseSource(t, values, 128)
	}
	m := codectest.RoundToInt4(codectest.Normals(7, 8*128, 0.02), 8, 64)
	reordered, tiny := m, withEmbedding(codectest.Packed.Store(m, module))
	reordered.Group = slices.Clone(m.Group)
	slices.Reverse(reordered.Group)
	tiny[module+".weight_scale"] = codectest.Floats(bf16, slices.Repeat([]float32{1e-7}, 16), 8, 2)
	gemm := job.Encoding{To: job.ToAWQ, Layout: job.LayoutGEMM}
	for _, c := range []struct {
		dir      string
		encoding job.Encoding
		phrase   string
	}{
		{with(math.Inf(-1)), job.Encoding{To: job.ToBF16}, name + " holds -Inf at [3 5]"},
		{with(math.NaN()), job.Encoding{To: job.ToNF4}, "NaN at [3 5]"},
		{with(math.NaN()), job.Encoding{To: job.ToFP8}, "NaN at [3 5]"},
		{with(70000), job.Encoding{To: job.ToF16}, "overflows F16"},
		{denseSource(t, make([]float32, 8*128), 8), job.Encoding{To: job.ToFP8, Scales: job.ScalesBlock}, "--scales channel"},
		{int4Source(t, codectest.GPTQ, reordered), gemm, "activation order"},
		{int4Source(t, codectest.GEMM, m), gemm, "already"},
		{int4Source(t, codectest.GEMM, m), job.Encoding{To: job.ToAWQ, GroupSize: 128}, "groups of 64"},
		{tiny.Write(t, codectest.Packed.Config(members, 64)), gemm, "would have to round to F16"},
	} {
		if _, err := tryConvert(t, c.dir, c.encoding); !job.IsRefusal(err) || !strings.Contains(err.Error(), c.phrase) {
			t.Errorf("got %v, want a refusal that says %q", err, c.phrase)
		}
	}
}

func TestExtremeValuesSurviveFP8(t *testing.T) {
	for dtype, sizes := range map[safetensors.DType][]float64{bf16: {0, 1e-25, 5e37}, safetensors.F16: {1e-6, 1e-3, 1e4}} {
		for _, size := range sizes {
			dir := withEmbedding(codectest.Tensors{name: codectest.Floats(dtype, codectest.Normals(8, 128*128, size), 128,
				128)}).Write(t, config)
			source := codectest.Values(t, codectest.Open(t, dir), name)
			for _, scales := range []string{job.ScalesBlock, job.ScalesChannel} {
				t.Run(fmt.Sprint(dtype, size, scales), func(t *testing.T) {
					got := codectest.Values(t, mustConvert(t, dir, job.Encoding{To: job.ToFP8, Scales: scales}).Model, name)
					if off := quant.Portable.Compare(source, got).Relative(); !(off < 0.04) ||
						quant.Portable.FirstBeyond(got, tensor.F32) >= 0 {
						t.Errorf("off by %v", off)
					}
				})
			}
		}
	}
}

func TestOtherTensorsAreCopied(t *testing.T) {
	ids := make([]int, 1<<20+3)
	for i := range ids {
		ids[i] = i * 7
	}
	parts := codectest.Tensors{"ids": codectest.Integers(safetensors.I32, ids...), "empty": codectest.Zeros(bf16, 0, 4),
		"scalar": codectest.Zeros(bf16)}
	if !bytes.Equal(mustConvert(t, parts.Write(t, config), job.Encoding{To: job.ToBF16}).file(), parts.File(t)) {
		t.Error("the output is not the source")
	}
}

func TestBuffersMayBeInfinite(t *testing.T) {
	infinity, nan := float32(math.Inf(1)), float32(math.NaN())
	source := func(name string, values ...float32) string {
		return codectest.Tensors{name: codectest.Floats(safetensors.F32, values, len(values))}.Write(t, "{}")
	}
	for _, to := range []string{job.ToBF16, job.ToF16, job.ToF32} {
		written := mustConvert(t, source("q.input_min", -infinity, 2, infinity, -0x1p127), job.Encoding{To: to})
		want := []float32{-infinity, 2, infinity, -0x1p127}
		if to == job.ToF16 {
			want[3] = -infinity
		}
		codectest.SameBits(t, codectest.Values(t, written.Model, "q.input_min"), want)
		for name, value := range map[string]float32{"q.input_min": nan, "q.bias": infinity} {
			if _, err := tryConvert(t, source(name, 1, value), job.Encoding{To: to}); !job.IsRefusal(err) {
				t.Errorf("%v in %s to %s: got %v", value, name, to, err)
			}
		}
	}
}
