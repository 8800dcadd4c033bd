//go:build cuda

package main

import (
	"encoding/binary"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"testing"
	"unsafe"

	"gorgonia.org/cu"

	"github.com/requant-project/requant/cuda"
	"github.com/requant-project/requant/cuda/internal/driver"
)

// The stand-in ends a process at a fault, and takes new modules only as one starts. So these tests run themselves again.
func isChild() bool { return os.Getenv("TRANSLATE_TEST_CHILD") != "" }

// build returns a library that makes the stand-in run some PTX whenever a program loads loadedAs.
func build(t *testing.T, ptx, loadedAs string) string {
	t.Helper()
	kernels, err := translate(ptx)
	succeed(t, err)
	module := filepath.Join(t.TempDir(), "module")
	succeed(t, os.WriteFile(module+".cpp", render(kernels, loadedAs), 0o600))
	if output, err := exec.Command("make", "-C", "../../..", module+".standin.so").CombinedOutput(); err != nil {
		t.Fatalf("%v: %s", err, output)
	}
	return module + ".standin.so"
}

// rerun wants the test to pass with the library or else, unless that is empty, to fail with a message.
func rerun(t *testing.T, library, message string) {
	t.Helper()
	child := exec.Command(os.Args[0], "-test.v", "-test.run=^"+strings.ReplaceAll(t.Name(), "/", "$/^")+"$")
	child.Env = append(os.Environ(), "TRANSLATE_TEST_CHILD=1", "LD_PRELOAD="+library)
	output, err := child.CombinedOutput()
	if message == "" {
		message = "--- PASS: " + t.Name()
	} else if err == nil {
		t.Fatalf("no fault was found: %s", output)
	}
	if !strings.Contains(string(output), message) {
		t.Fatalf("want %q, got %v: %s", message, err, output)
	}
}

func TestFaultsPlantedInTheCommittedPTXAreCaught(t *testing.T) {
	for _, c := range []struct{ name, module, old, planted, message string }{
		{"ldmatrix", "flash.ptx", ".x4.trans.", ".x4.", "BF16 attention"},
		{"barrier", "attention.ptx", "bar.sync \t0;", "", "race for an address"},
		{"shift", "int4.ptx", "shr.u32", "shl.b32", "4-bit integer decoding"},
	} {
		t.Run(c.name, func(t *testing.T) {
			if isChild() {
				_, err := cuda.Open(0)
				succeed(t, err)
				return
			}
			text := readPTX(t, c.module)
			rerun(t, build(t, strings.ReplaceAll(text, c.old, c.planted), text), c.message)
		})
	}
}

// slots are a thread's values. A kernel of moduleOf finds them at %slots, and each also in the registers of its number.
type slots [16]uint64

// moduleOf makes a kernel of each body. It gives back the registers %r0 to %r3, and then %d4.
func moduleOf(bodies ...string) string {
	text := ".version 8.0\n.target sm_80\n.address_size 64\n"
	for i, body := range bodies {
		text += fmt.Sprintf(`.entry k%d(.param .u64 memory) {
			.reg .b32 %%r<16>, %%s, %%t; .reg .b64 %%d<16>, %%slots; .reg .pred %%p, %%q;
			.shared .align 16 .b8 tile[1024];
			ld.param.u64 %%slots, [memory];
			mov.u32 %%t, %%tid.x;
			mad.wide.u32 %%slots, %%t, 128, %%slots;
			mad.lo.u32 %%s, %%t, 16, tile;
		`, i)
		for slot := range len(slots{}) {
			text += fmt.Sprintf("ld.global.u32 %%r%d, [%%slots+%d]; ld.global.u64 %%d%[1]d, [%%slots+%d];\n", slot, 8*slot)
		}
		text += body + `;
			st.global.u32 [%slots], %r0; st.global.u32 [%slots+8], %r1; st.global.u32 [%slots+16], %r2;
			st.global.u32 [%slots+24], %r3; st.global.u64 [%slots+32], %d4;
		}
		`
	}
	return text
}

// launch runs a kernel of moduleOf in one block, and updates its threads' slots.
func launch(t *testing.T, ptx string, kernel int, threads []slots) {
	t.Helper()
	must := func(_ any, err error) { succeed(t, err) }
	runtime.LockOSThread()
	must(cuda.Count())
	context, err := cu.Device(0).RetainPrimaryCtx()
	succeed(t, err)
	succeed(t, cu.SetCurrentContext(context))
	module, err := cu.LoadData(ptx)
	succeed(t, err)
	function, err := module.Function(fmt.Sprint("k", kernel))
	succeed(t, err)
	stream, err := cu.MakeStream(cu.NonBlocking)
	succeed(t, err)
	pool, err := driver.OpenPool(0)
	succeed(t, err)

	host := unsafe.Slice((*byte)(unsafe.Pointer(&threads[0])), len(threads)*int(unsafe.Sizeof(slots{})))
	memory, err := pool.Alloc(len(host), stream)
	succeed(t, err)
	pinned, err := driver.AllocPinned(len(host))
	succeed(t, err)
	copy(pinned, host)
	succeed(t, cu.MemcpyHtoDAsync(memory, unsafe.Pointer(&pinned[0]), int64(len(host)), stream))
	grid := driver.Grid{Blocks: 1, Rows: 1, Threads: len(threads)}
	succeed(t, driver.Launch(function, grid, stream, binary.LittleEndian.AppendUint64(nil, uint64(memory))))
	succeed(t, stream.Synchronize())
	succeed(t, cu.MemcpyDtoH(unsafe.Pointer(&host[0]), memory, int64(len(host))))
}

// forEachKernel builds one module of the bodies, and runs a test of each in a process of its own.
func forEachKernel(t *testing.T, bodies, messages []string, test func(t *testing.T, i int, run func([]slots))) {
	ptx, library := moduleOf(bodies...), ""
	if !isChild() {
		library = build(t, ptx, ptx)
	}
	for i, message := range messages {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			t.Log(bodies[i])
			if isChild() {
				test(t, i, func(threads []slots) { launch(t, ptx, i, threads) })
			} else {
				rerun(t, library, message)
			}
		})
	}
}

func TestMisuseEndsTheProcess(t *testing.T) {
	const copyAsync, firstLanes = "cp.async.cg.shared.global [%s], ", "setp.lt.u32 %p, %t, 16; "
	var bodies, messages []string
	for _, c := range [][2]string{
		{"ld.global.u32 %r0, [%slots+128]", "at line 27 of its PTX, in warp 1 of block 0: access to 4 bytes"},
		{"st.global.u8 [%slots+-1], %r0", "out of bounds"},
		{"ld.global.v2.u32 {%r0, %r1}, [%slots+4]", "misaligned"},
		{"ld.global.u32 %r0, [tile]", "out of bounds"},
		{"ld.shared.u32 %r0, [%s+16]", "out of bounds"},
		{".local .b32 x; ld.local.u32 %r0, [x+4]", "out of bounds"},
		{"ld.param.u64 %d4, [memory+8]", "out of bounds"},
		{"st.u64 [%d0], %d0", "out of bounds"},
		{"ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%r0}, [%s+8]", "misaligned"},
		{copyAsync + "[%slots+128], 16; cp.async.wait_all", "out of bounds"},
		{copyAsync + "[%slots+8], 16; cp.async.wait_all", "misaligned"},
		{copyAsync + "[%slots], 16; cp.async.commit_group; cp.async.wait_group 1", "copies in flight"},
		{"st.shared.u32 [%s], %t; ld.shared.u32 %r0, [tile]", "lanes 0 and 1 race"},
		{"ld.shared.u32 %r0, [tile]; st.shared.u32 [%s], %t", "lanes 1 and 0 race"},
		{"st.shared.u32 [tile], %t", "lanes 0 and 1 race"},
		{firstLanes + "@%p bar.sync 0", "part ways"},
		{firstLanes + "@%p shfl.sync.bfly.b32 %r0, %r0, 1, 31, -1", "part ways"},
		{"bar.warp.sync 1", "member mask"},
		{"setp.lt.u32 %p, %t, 32; @%p bar.sync 0", "some warps end while others wait"},
		{"trap", "a trap"},
	} {
		bodies, messages = append(bodies, c[0]), append(messages, c[1])
	}
	forEachKernel(t, bodies, messages, func(_ *testing.T, _ int, run func([]slots)) { run(make([]slots, 64)) })
}
