//go:build cuda

package cuda

import (
	"embed"
	"fmt"
	"io/fs"
	"math/bits"
	"path"
	"slices"
	"strconv"
	"strings"

	"gorgonia.org/cu"

	"github.com/requant-project/requant/cuda/internal/driver"
	"github.com/requant-project/requant/tensor"
)

//go:embed kernels/ptx/*.ptx
var ptx embed.FS

const (
	warpThreads  = 32
	blockThreads = 256 // THREADS in kernels/storage.cuh
	vectorWidth  = 4   // elements to a thread on the fast paths
)

// kernel names an entry point of kernels/FILE.cu.
type kernel struct{ file, name string }

// wide is the entry point that gives each thread width elements.
func (k kernel) wide(width int) kernel { return kernel{k.file, k.name + "_" + strconv.Itoa(width)} }

// array is the twin of the kernels' Array. In every argument struct an int is the twin of an Index.
type array struct {
	address cu.DevicePtr
	dtype   int
}

func (b *backend) array(v tensor.View) array { return array{b.start(v), int(v.DType)} }

// bits16 is the dtype, known only to the kernels, of 16 bits that are moved but not interpreted.
const bits16 = int(tensor.Bool) + 1

// verbatim makes a kernel that only moves elements keep their every bit.
func (a *array) verbatim() {
	if tensor.DType(a.dtype).Size() == 2 {
		a.dtype = bits16
	}
}

func (b *backend) loadModules() error {
	files, err := fs.Glob(ptx, "kernels/ptx/*")
	if err != nil {
		return err
	}
	for _, file := range files {
		text, err := ptx.ReadFile(file)
		if err != nil {
			return err
		}
		module, err := cu.LoadData(string(text))
		if err != nil {
			return fmt.Errorf("compiling %s: %w", file, err)
		}
		b.modules[strings.TrimSuffix(path.Base(file), ".ptx")] = module
		b.undo = append(b.undo, module.Unload)
	}
	return nil
}

// launch queues a kernel. Every kernel loops over its tasks, so the grid may be smaller than blocks.
func launch[Args any](b *backend, k kernel, blocks, threads int, args *Args) {
	if b.pause != nil && slices.Contains(mergeable, k.file) {
		b.joinLaunch(k, blocks, threads, bytesOf(args))
		return
	}
	b.issue(k, driver.Grid{Blocks: blocks, Rows: 1, Threads: threads}, bytesOf(args))
}

// issue hands a launch to the driver.
func (b *backend) issue(k kernel, grid driver.Grid, args []byte) {
	grid.Blocks = min(grid.Blocks, b.maxBlocks)
	b.queue(k.name, func() (err error) {
		function, ok := b.functions[k]
		if !ok {
			if function, err = b.modules[k.file].Function(k.name); err != nil {
				return err
			}
			b.functions[k] = function
		}
		return driver.Launch(function, grid, b.compute, args)
	})
}

// launchItems queues a kernel that gives each of its items a thread.
func launchItems[Args any](b *backend, k kernel, items int, args *Args) {
	launch(b, k, ceilDiv(items, blockThreads), teamFor(items), args)
}

// teamFor returns the thread count, in whole warps, of a block that divides some items among its threads.
func teamFor(items int) int { return min(max(ceilPowerOfTwo(items), warpThreads), blockThreads) }

func ceilPowerOfTwo(n int) int { return 1 << bits.Len(uint(n-1)) }

// widthFor is how many elements a thread takes from runs of a length, in views whose runs lie end to end.
func widthFor(length int, views ...tensor.View) int {
	if length%vectorWidth == 0 && aligned(vectorWidth, views...) {
		return vectorWidth
	}
	return 1
}
