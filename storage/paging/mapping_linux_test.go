package paging

import (
	"encoding/binary"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"github.com/requant-project/requant/storage"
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

func openZeros(t *testing.T, size int) *File {
	path := filepath.Join(t.TempDir(), "zeros")
	if err := os.WriteFile(path, make([]byte, size), 0o644); err != nil {
		t.Fatal(err)
	}
	file, err := Open(t.Context(), storage.Disk{}, path)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { file.Close() })
	return file
}

func readAndEvict(file *File, tensorBytes int) {
	for tensor := range slices.Chunk(file.Bytes, tensorBytes) {
		copy(make([]byte, len(tensor)), tensor)
		Evict(tensor)
	}
}

func TestReleaseDropsResidentPages(t *testing.T) {
	data := openZeros(t, 4<<20).Bytes
	Warm(data)
	copy(make([]byte, len(data)), data)
	before := countPresent(t, data)
	Release(data)
	if after := countPresent(t, data); before == 0 || after != 0 {
		t.Errorf("%d pages were resident before, and %d after", before, after)
	}
}

func TestEvictedTensorsLeaveNoNeighboursResident(t *testing.T) {
	file := openZeros(t, 40*100_000)
	readAndEvict(file, 100_000)
	if left := countPresent(t, file.Bytes); left > 0 {
		t.Errorf("%d pages are still resident", left)
	}
}

func TestSmallTensorsLeaveOnlyAFewRegionsResident(t *testing.T) {
	const regionBytes = 2 << 20
	file := openZeros(t, 3*deferredRegions*regionBytes)
	readAndEvict(file, 20_000)
	if left := countPresent(t, file.Bytes) * os.Getpagesize(); left > deferredRegions*regionBytes {
		t.Errorf("%d bytes are still resident", left)
	}
	if file.Close(); len(deferred.regions) > 0 {
		t.Errorf("%d regions of a closed file are yet to be dropped", len(deferred.regions))
	}
}
