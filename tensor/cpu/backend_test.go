package cpu

import (
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"github.com/edsrzf/mmap-go"

	"github.com/requant-project/requant/internal/simd"
	"github.com/requant-project/requant/tensor"
)

// workload runs operations large enough to be shared out, and returns their outputs by name.
func (r *rig) workload() map[string]tensor.View {
	const rows, columns, f32 = 301, 1100, tensor.F32
	outputs := map[string]tensor.View{}
	out := func(name string, dtype tensor.DType, shape ...int) tensor.View {
		outputs[name] = r.empty(dtype, shape...)
		return outputs[name]
	}
	x, y, weight := r.normal(f32, 1, rows, columns), r.normal(f32, 1, rows, columns), r.normal(tensor.BF16, 1, 70, columns)
	r.MatMul(out("fast product", f32, 1, rows, 70), x, swapped(weight), tensor.Fast)
	r.MatMul(out("exact product", f32, 1, rows, 70), x, swapped(weight), tensor.Exact)
	narrow := r.normal(f32, 1, 600, 210)
	r.MatMul(out("gram matrix", f32, 1, 210, 210), swapped(narrow), narrow, tensor.Exact)
	r.MatMul(out("batched product", f32, 9, 50, 70), r.normal(f32, 9, 50, 600), r.normal(f32, 9, 600, 70), tensor.Fast)
	r.PackedMatMul(out("packed product", f32, rows, columns), r.normal(f32, rows, 70), packed(weight), true, tensor.Fast)
	r.Unary(tensor.OpSiLU, out("silu", f32, 1, rows, columns), x)
	r.Copy(out("transpose", tensor.BF16, 1, columns, rows), swapped(x))
	r.Reduce(tensor.ReduceSum, out("column sums", f32, 1, 1, columns), x)
	r.Reduce(tensor.ReduceArgMax, out("column argmax", tensor.I32, 1, 1, columns), x)
	r.Reduce(tensor.ReduceSum, out("row sums", f32, rows, 1, 1), contiguous(x.Buffer, f32, rows, columns, 1))
	r.Softmax(out("softmax", f32, rows, columns), only(x))
	r.RMSNorm(out("rms norm", f32, rows, columns), only(x), r.normal(f32, columns), 1e-5)
	r.Fill(out("scatter", tensor.BF16, 1, 7, columns), 0)
	r.ScatterAdd(outputs["scatter"], weight, r.integers(tensor.I32, 0, 7, 1, 70, columns))
	r.Copy(out("adamw", f32, 1, rows, columns), x)
	r.AdamW(outputs["adamw"], y, x, r.integers(f32, 0, 9, 1, rows, columns), tensor.AdamWStep{
		Beta1: 0.9, Beta2: 0.99, Epsilon: 1e-8, Decay: 0.99, StepSize: 0.1, RootCorrection: 0.5,
	})
	at := r.attentionViews(f32, 1, 530, 2, 1, 8, 8)
	r.Attention(at, tensor.AttentionSpec{Scale: 0.3, Precision: tensor.Fast})
	grads := tensor.AttentionViews{
		Q: out("query gradient", f32, at.Q.Shape...), K: out("key gradient", f32, at.K.Shape...),
		V: out("value gradient", f32, at.V.Shape...), Out: at.Out,
	}
	r.AttentionBackward(at, grads, tensor.AttentionSpec{Scale: 0.3, Precision: tensor.Fast})
	outputs["attention"] = at.Out
	if err := r.Sync(); err != nil {
		r.tb.Fatal(err)
	}
	return outputs
}

func TestSameBitsForAnyThreadCount(t *testing.T) {
	for _, level := range simd.Levels() {
		want := newRig(t, Options{Threads: 1, Level: level}).workload()
		for _, threads := range []int{2, 7, 64} {
			for name, got := range newRig(t, Options{Threads: threads, Level: level}).workload() {
				if !bytes.Equal(bytesOf(got), bytesOf(want[name])) {
					t.Errorf("%s: %s differs on %d threads", level, name, threads)
				}
			}
		}
	}
}

func TestTruncatedMappingIsAFault(t *testing.T) {
	const side = 1024
	file, err := os.Create(filepath.Join(t.TempDir(), "weight"))
	if err != nil {
		t.Fatal(err)
	}
	defer file.Close()
	if err := file.Truncate(2 * side * side); err != nil {
		t.Fatal(err)
	}
	mapping, err := mmap.Map(file, mmap.RDONLY, 0)
	if err != nil {
		t.Fatal(err)
	}
	defer func() { _ = mapping.Unmap() }()
	if err := file.Truncate(side * side / 4); err != nil {
		t.Skip("this system does not truncate a mapped file:", err)
	}
	eachLevel(t, func(t *testing.T, r *rig) {
		weight := contiguous(&buffer{data: mapping}, tensor.BF16, 1, side, side)
		x, dst := r.normal(tensor.F32, 1, 24, side), r.empty(tensor.F32, 1, 24, side)
		for name, use := range map[string]func() error{
			"matmul": func() error { r.MatMul(dst, x, swapped(weight), tensor.Fast); return r.Sync() },
			"copy":   func() error { r.Copy(r.empty(tensor.F32, 1, side, side), weight); return r.Sync() },
			"read":   func() error { return r.Read(make([]byte, len(mapping)), weight) },
		} {
			if err := use(); err == nil || !strings.Contains(err.Error(), name+": memory fault") {
				t.Errorf("%s returned %v", name, err)
			}
		}
		r.Copy(dst, x)
		r.expect("a copy after the faults", dst, r.values(x), 0)
	})
}

func TestUseAfterFreeIsAFault(t *testing.T) {
	r := newRig(t, Options{})
	v := r.empty(tensor.F32, minMapped)
	r.Free(v.Buffer)
	if r.Fill(v, 1); r.Sync() == nil {
		t.Error("filled a freed buffer")
	}
}

func TestPoolReusesAlignedBlocksWithinItsBound(t *testing.T) {
	var p pool
	defer p.close()
	for size := 1; size < 1<<27; size += size/9 + 1 {
		block, err := p.get(size)
		if err != nil || len(block) != size || uintptr(unsafe.Pointer(&block[0]))%cacheLine != 0 {
			t.Fatalf("size %d: got %d bytes at %p, %v", size, len(block), block, err)
		}
		p.put(block)
		again, _ := p.get(size)
		if size >= minPooled && &again[0] != &block[0] {
			t.Fatalf("size %d was not reused", size)
		}
		p.put(again)
		if p.liveBytes != 0 || p.idleBytes > 2*size+idleSlack {
			t.Fatalf("size %d: %d bytes live and %d idle", size, p.liveBytes, p.idleBytes)
		}
	}
	if _, err := p.get(1 << 60); err == nil {
		t.Error("allocated an exabyte")
	}
}

func TestTeamRunsEachTaskOnceOnAScratchOfItsOwn(t *testing.T) {
	crew := newTeam(5)
	for round := range 400 {
		runs := make([]atomic.Int32, 1+round%23)
		crew.each(len(runs), func(s *scratch, task int) {
			mine := take[int](s, 1)
			mine[0] = task
			time.Sleep(time.Duration(round%2) * time.Microsecond)
			runs[mine[0]].Add(1)
		})
		for task := range runs {
			if n := runs[task].Load(); n != 1 {
				t.Fatalf("round %d: task %d ran %d times", round, task, n)
			}
		}
		if round%8 == 0 {
			time.Sleep(spinTime) // lets helpers retire just as the next job arrives
		}
	}
}
