//go:build cuda

package cuda

import (
	"bytes"
	"errors"
	"maps"
	"math"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"runtime"
	"strings"
	"testing"

	"github.com/edsrzf/mmap-go"
	"golang.org/x/sync/errgroup"

	"github.com/requant-project/requant/tensor"
)

func needStandIn(t *testing.T) {
	t.Helper()
	name, _, err := Describe(0)
	succeed(t, err)
	if !strings.HasPrefix(name, "stand-in") {
		t.Skip("only the stand-in driver can show this")
	}
}

func TestOpensEveryCard(t *testing.T) {
	count, err := Count()
	if err != nil || count == 0 {
		t.Fatalf("%d GPUs, %v", count, err)
	}
	for ordinal := range count {
		name, memory, err := Describe(ordinal)
		succeed(t, err)
		b, err := Open(ordinal)
		succeed(t, err)
		if name == "" || !strings.Contains(b.Name(), name) || memory < 1<<30 {
			t.Errorf("%s is described as %q with %d bytes", b.Name(), name, memory)
		}
		t.Log(b.Name())
		succeed(t, b.Close())
	}
	for _, ordinal := range []int{-1, count} {
		_, err = Open(ordinal)
		expectError(t, err, "there is no cuda:")
	}
}

// The driver reads CUDA_VISIBLE_DEVICES once, so this test runs itself again.
func TestDriverWithoutCards(t *testing.T) {
	if visible, set := os.LookupEnv("CUDA_VISIBLE_DEVICES"); !set || visible != "" {
		child := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$", "-test.v")
		child.Env = append(os.Environ(), "CUDA_VISIBLE_DEVICES=")
		if output, err := child.CombinedOutput(); err != nil || !bytes.Contains(output, []byte("--- PASS")) {
			t.Fatalf("%v: %s", err, output)
		}
		return
	}
	if count, err := Count(); count != 0 || err != nil {
		t.Errorf("%d GPUs, %v", count, err)
	}
	_, err := Open(0)
	expectError(t, err, "sees no GPU")
}

func TestOpenRefusesACardThatMultipliesInTF32(t *testing.T) {
	needStandIn(t)
	t.Setenv("STANDIN_TF32", "1")
	_, err := Open(0)
	expectError(t, err, "failed its self-test: the F32 matrix product")
}

// The faulty back ends each get one kernel wrong.
type (
	narrowWindow  struct{ tensor.Backend }
	nanAttention  struct{ tensor.Backend }
	shiftedDecode struct{ tensor.Backend }
)

func (b narrowWindow) Attention(at tensor.AttentionViews, spec tensor.AttentionSpec) {
	if spec.Precision == tensor.Fast {
		spec.Window = attentionTile
	}
	b.Backend.Attention(at, spec)
}

func (b nanAttention) Attention(at tensor.AttentionViews, spec tensor.AttentionSpec) {
	b.Backend.Attention(at, spec)
	b.Fill(reshaped(at.Out, 1), math.NaN())
}

func (b shiftedDecode) Unpack(dst tensor.View, w tensor.Buffer, first int) {
	b.Backend.Unpack(dst, w, first)
	b.Affine(dst, dst, 1+0x1p-23, 0)
}

func TestSelfTestFindsFaults(t *testing.T) {
	expectError(t, selfTest(narrowWindow{open(t)}), "BF16 attention")
	expectError(t, selfTest(nanAttention{open(t)}), "F32 attention")
	expectError(t, selfTest(shiftedDecode{open(t)}), "NF4 decoding")
}

// A kernel's variants differ in a suffix: the width of a vector or of a head, or _each for merged calls.
func TestSelfTestRunsEveryKindOfKernel(t *testing.T) {
	b := open(t).(*backend)
	succeed(t, selfTest(b))
	suffixes, launched := regexp.MustCompile(`(_\d+)?(_each)?$`), map[string]bool{}
	for k := range b.functions {
		launched[suffixes.ReplaceAllString(k.name, "")] = true
	}
	files, err := filepath.Glob("kernels/ptx/*.ptx")
	if succeed(t, err); len(files) == 0 {
		t.Skip("the bundle has no sources")
	}
	for _, file := range files {
		text, err := os.ReadFile(file)
		succeed(t, err)
		for _, entry := range regexp.MustCompile(`\.entry (\w+)`).FindAllStringSubmatch(string(text), -1) {
			if !launched[suffixes.ReplaceAllString(entry[1], "")] {
				t.Errorf("the self-test runs nothing like %s", entry[1])
			}
		}
	}
}

func TestCapacityLeavesOtherProgramsTheirMemory(t *testing.T) {
	needStandIn(t)
	for taken, want := range map[string]int64{"0": 8192, "700": 8192, "3000": 4608, "7000": 1093} {
		t.Setenv("STANDIN_TAKEN_MIB", taken)
		if got := open(t).Capacity() >> 20; got != want {
			t.Errorf("beside %s MiB the capacity is %d MiB, want %d", taken, got, want)
		}
	}
}

func TestOutOfMemoryIsClearAndPasses(t *testing.T) {
	b := open(t).(*backend)
	_, err := b.Alloc(int(b.memory) + 1<<30)
	expectError(t, err, "out of memory")

	// A broadcast operand has to be copied, and this one does not fit.
	one := b.scratch(tensor.F32, 1, 1, 1)
	long := tensor.View{Buffer: one.Buffer, Shape: []int{1, 1, int(b.memory)}, Strides: []int{0, 0, 0}}
	b.MatMul(one, long, transposed(long), tensor.Exact)
	if err := b.Sync(); !errors.Is(err, ErrOutOfMemory) {
		t.Errorf("got %v", err)
	}
	succeed(t, selfTest(b))
}

func TestContextGivesEachBackendACleanStart(t *testing.T) {
	context, err := NewContext(0)
	succeed(t, err)
	defer func() { succeed(t, context.Close()) }()
	for range 2 {
		b := context.Backend()
		succeed(t, selfTest(b))
		// Each of these is left behind: an upload, a buffer, and a fault that nobody has waited for.
		_, err := b.Borrow(make([]byte, slotBytes))
		succeed(t, err)
		context.backend.scratch(tensor.Bool, 1<<20)
		context.backend.scratch(tensor.F32, int(context.backend.memory))
		succeed(t, b.Close())
		if !maps.Equal(context.backend.live, context.own) {
			t.Errorf("%d buffers are live, and the context has %d", len(context.backend.live), len(context.own))
		}
		onFreshThread(func() { err = context.Trim() })
		succeed(t, err)
	}
}

func byteView(memory tensor.Buffer, size int) tensor.View {
	return contiguous(memory, tensor.Bool, size)
}

// Each buffer goes more than once round its staging ring, and there are more of them than lanes.
func TestUploadsArriveWhole(t *testing.T) {
	const size = stagingSlots*slotBytes + slotBytes/2 + 3
	b := open(t).(*backend)
	host := make([]byte, size+2*uploadLanes)
	_, _ = rand.NewChaCha8([32]byte{}).Read(host)

	var views []tensor.View
	for i := range uploadLanes + 2 {
		memory, err := b.Borrow(host[i:][:size])
		succeed(t, err)
		views = append(views, byteView(memory, size))
	}
	written := b.scratch(tensor.Bool, size)
	b.Write(written, host[len(views):][:size])
	got := make([]byte, size)
	for i, view := range append(views, written) {
		succeed(t, b.Read(got, view))
		if !bytes.Equal(got, host[i:][:size]) {
			t.Errorf("buffer %d is corrupt", i)
		}
	}
}

func TestFreeIsDoneWithTheHostButKernelsStillRun(t *testing.T) {
	b := open(t).(*backend)
	b.memory = 64 << 10 // so that freed uploads soon count as too many
	const size, rounds = 3000, 20
	host, copies := make([]byte, size), b.scratch(tensor.Bool, rounds, size)
	var want []byte
	for round := range rounds {
		for i := range host {
			host[i] = byte(i % (round + 2) & 1)
		}
		want = append(want, host...)
		memory, err := b.Borrow(host)
		succeed(t, err)
		b.Copy(narrowed(copies, 0, round, 1), reshaped(byteView(memory, size), 1, size))
		b.Free(memory)
		if pending := len(b.retired) * size; pending > int(b.memory)/8 {
			t.Fatalf("%d bytes of uploads run ahead of the kernels", pending)
		}
	}
	got := make([]byte, len(want))
	succeed(t, b.Read(got, copies))
	if !bytes.Equal(got, want) {
		t.Error("a kernel read the wrong upload")
	}
}

func TestOnlyItsUsersWaitForAnUpload(t *testing.T) {
	b := open(t).(*backend)
	var taken []*staging
	for range uploadLanes {
		taken = append(taken, <-b.lanes)
	}
	memory, err := b.Borrow([]byte{1})
	succeed(t, err)

	other, got := b.scratch(tensor.Bool, 1), []byte{9}
	b.Fill(other, 0)
	if err := b.Read(got, other); err != nil || got[0] != 0 {
		t.Errorf("read %v, %v while the upload was held up", got, err)
	}
	for _, lane := range taken {
		b.lanes <- lane
	}
	if err := b.Read(got, byteView(memory, 1)); err != nil || got[0] != 1 {
		t.Errorf("read %v, %v from the upload", got, err)
	}
}

func TestTruncatedMappingIsAFault(t *testing.T) {
	const size = 1 << 20
	file, err := os.Create(filepath.Join(t.TempDir(), "weight"))
	succeed(t, err)
	defer file.Close()
	succeed(t, file.Truncate(size))
	mapping, err := mmap.Map(file, mmap.RDONLY, 0)
	succeed(t, err)
	defer func() { succeed(t, mapping.Unmap()) }()
	succeed(t, file.Truncate(0))

	b := open(t)
	memory, err := b.Borrow(mapping)
	succeed(t, err)
	for range 2 {
		expectError(t, b.Read(make([]byte, size), byteView(memory, size)), "truncated")
	}
	b.Free(memory)
	succeed(t, b.Sync())
}

// onFreshThreads makes two of the calls each from a thread that has never had a context.
type onFreshThreads struct{ tensor.Backend }

func onFreshThread(call func()) {
	done := make(chan struct{})
	go func() {
		defer close(done)
		runtime.LockOSThread() // never unlocked, so the thread ends with the goroutine
		call()
	}()
	<-done
}

func (b onFreshThreads) MatMul(dst, left, right tensor.View, p tensor.Precision) {
	onFreshThread(func() { b.Backend.MatMul(dst, left, right, p) })
}

func (b onFreshThreads) Read(dst []byte, src tensor.View) (err error) {
	onFreshThread(func() { err = b.Backend.Read(dst, src) })
	return err
}

func TestBackendsRunSideBySideOnAnyThread(t *testing.T) {
	count, err := Count()
	succeed(t, err)
	var jobs errgroup.Group
	for job := range 4 {
		jobs.Go(func() error {
			b, err := Open(job % count)
			if err != nil {
				return err
			}
			defer b.Close()
			return selfTest(onFreshThreads{b})
		})
	}
	succeed(t, jobs.Wait())
}

func TestOneCardOfFourFailsInMidRun(t *testing.T) {
	needStandIn(t)
	t.Setenv("STANDIN_CARDS", "4")
	var cards []*backend
	for ordinal := range 4 {
		g, err := findGPU(ordinal)
		succeed(t, err)
		b, err := newBackend(g)
		succeed(t, err)
		cards = append(cards, b)
	}
	t.Setenv("STANDIN_FAIL", "3:1")
	for ordinal, b := range cards {
		x := b.scratch(tensor.F32, 8)
		b.Fill(x, 1)
		succeed(t, b.Sync())
		b.Fill(x, 2)
		if err := errors.Join(b.Sync(), b.Close()); (err != nil) != (ordinal == 3) {
			t.Errorf("cuda:%d gives %v", ordinal, err)
		}
	}
}
