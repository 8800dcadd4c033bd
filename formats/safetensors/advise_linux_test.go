package safetensors

import (
	"encoding/binary"
	"fmt"
	"os"
	"testing"
)

// countPresent asks the kernel how many of data's pages this process has mapped in.
func countPresent(t *testing.T, data []byte) (present int) {
	pagemap, err := os.Open("/proc/self/pagemap")
	if err != nil {
		t.Skip(err)
	}
	defer pagemap.Close()
	entries := make([]byte, len(data)/os.Getpagesize()*8)
	if _, err := pagemap.ReadAt(entries, int64(address(data))/int64(os.Getpagesize())*8); err != nil {
		t.Skip(err)
	}
	for ; len(entries) > 0; entries = entries[8:] {
		present += int(binary.NativeEndian.Uint64(entries) >> 63)
	}
	return present
}

func TestReleaseDropsResidentPages(t *testing.T) {
	data := mustOpen(t, save(t, encode(t, Info{"w", U8, []int{4 << 20}}))).Tensors()[0].Data()
	copy(make([]byte, len(data)), data)
	before := countPresent(t, data)
	Release(data)
	if after := countPresent(t, data); before == 0 || after != 0 {
		t.Errorf("%d pages were resident before, and %d after", before, after)
	}
}

func TestReleasedTensorsLeaveNoNeighboursResident(t *testing.T) {
	var tensors []Info
	for i := range 40 {
		tensors = append(tensors, Info{fmt.Sprint(i), U8, []int{100_000}})
	}
	file := mustOpen(t, save(t, encode(t, tensors...)))
	for _, tensor := range file.Tensors() {
		copy(make([]byte, tensor.Bytes()), tensor.Data())
		tensor.Release()
	}
	if left := countPresent(t, file.Bytes()); left > 0 {
		t.Errorf("%d pages are still resident", left)
	}
}

func TestSmallTensorsLeaveOnlyAFewRegionsResident(t *testing.T) {
	const size, regionBytes = 20_000, 2 << 20
	var tensors []Info
	for i := range 3 * lingeringRegions * regionBytes / size {
		tensors = append(tensors, Info{fmt.Sprint(i), U8, []int{size}})
	}
	file := mustOpen(t, save(t, encode(t, tensors...)))
	for _, tensor := range file.Tensors() {
		copy(make([]byte, size), tensor.Data())
		tensor.Release()
	}
	if left := countPresent(t, file.Bytes()) * os.Getpagesize(); left > lingeringRegions*regionBytes {
		t.Errorf("%d bytes are still resident", left)
	}
	if file.Close(); len(lingering.regions) > 0 {
		t.Errorf("%d regions of a closed file are yet to be dropped", len(lingering.regions))
	}
}
