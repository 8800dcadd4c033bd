package storagetest

import (
	"bytes"
	"errors"
	"io/fs"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/requant-project/requant/storage"
)

// Run holds a Store to its contract, in an empty folder or prefix.
func Run(t *testing.T, store storage.Store, root string) {
	for name, test := range map[string]func(suite){
		"missing files":       suite.missingFiles,
		"writes in any order": suite.writesInAnyOrder, "unsynced files": suite.unsyncedFiles,
		"folders": suite.folders, "conditional requests": suite.conditionalRequests,
	} {
		t.Run(name, func(t *testing.T) {
			s := suite{t, store, storage.Join(root, strings.ReplaceAll(name, " ", "-"))}
			s.must(store.MakeDir(t.Context(), s.dir))
			test(s)
		})
	}
}

type suite struct {
	*testing.T
	store storage.Store
	dir   string
}

func (s suite) must(err error) {
	if s.Helper(); err != nil {
		s.Fatal(err)
	}
}

func (s suite) wants(err, target error) {
	if s.Helper(); !errors.Is(err, target) {
		s.Errorf("got the error %v, want %v", err, target)
	}
}

func (s suite) path(name string) string { return storage.Join(s.dir, name) }

func (s suite) write(name, content string) {
	s.must(s.store.MakeDir(s.Context(), storage.Dir(s.path(name))))
	s.must(storage.WriteFile(s.Context(), s.store, s.path(name), []byte(content)))
}

func (s suite) holds(name string, want []byte) {
	s.Helper()
	if got, err := storage.ReadFile(s.Context(), s.store, s.path(name)); err != nil || !bytes.Equal(got, want) {
		s.Errorf("%s holds %d bytes (%v), which are not the %d written", name, len(got), err, len(want))
	}
}

func (s suite) lists(want ...string) {
	s.Helper()
	entries, err := s.store.List(s.Context(), s.dir)
	var got []string
	for _, entry := range entries {
		got = append(got, entry.Name+map[bool]string{true: "/"}[entry.IsDir])
	}
	if slices.Sort(got); err != nil || !slices.Equal(got, want) {
		s.Errorf("the folder holds %q (%v), want %q", got, err, want)
	}
}

func (s suite) missingFiles() {
	_, err := s.store.Open(s.Context(), s.path("none"))
	s.wants(err, fs.ErrNotExist)
	_, err = s.store.Stat(s.Context(), s.path("none"))
	s.wants(err, fs.ErrNotExist)
	s.wants(s.store.Move(s.Context(), s.path("none"), s.path("other")), fs.ErrNotExist)
	s.must(s.store.RemoveAll(s.Context(), s.path("none")))
	s.lists()
}

func (s suite) writesInAnyOrder() {
	const size, step = 20<<20 + 17, 1<<20 + 3
	content := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{}).Read(content) // it never fails
	file, err := s.store.Create(s.Context(), s.path("large"), size)
	s.must(err)
	var writers sync.WaitGroup
	for _, piece := range rand.New(rand.NewPCG(1, 2)).Perm(size/step + 1) {
		writers.Go(func() {
			if _, err := file.WriteAt(content[piece*step:min(size, (piece+1)*step)], int64(piece*step)); err != nil {
				s.Error(err)
			}
		})
	}
	writers.Wait()
	s.must(errors.Join(file.Finish(), file.Sync(), file.Close()))
	s.must(s.store.Move(s.Context(), s.path("large"), s.path("moved")))
	s.holds("moved", content)
}

func (s suite) unsyncedFiles() {
	for _, size := range []int{3, 9 << 20} {
		for _, finish := range []bool{false, true} {
			file, err := s.store.Create(s.Context(), s.path("abandoned"), int64(size))
			s.must(err)
			_, err = file.WriteAt(make([]byte, size), 0)
			if s.must(err); finish {
				s.must(file.Finish())
			}
			s.must(file.Close())
			s.lists()
		}
	}
}

func (s suite) folders() {
	const awkward = "a b+c%20é&#?.txt"
	s.write("out/deep/"+awkward, "deep")
	s.write("out/empty", "")
	s.write("out-2", "old")
	s.write("out-2", "a name that starts as the folder's does")
	s.lists("out-2", "out/")
	if entry, err := s.store.Stat(s.Context(), s.path("out/empty")); err != nil || entry.IsDir {
		s.Errorf("an empty file is %+v, %v", entry, err)
	}
	s.must(s.store.Move(s.Context(), s.path("out"), s.path("moved")))
	s.holds("moved/deep/"+awkward, []byte("deep"))
	s.holds("moved/empty", nil)
	for _, name := range []string{"moved/empty", "moved/deep", "moved/none"} {
		s.must(s.store.Remove(s.Context(), s.path(name)))
	}
	_, err := s.store.Stat(s.Context(), s.path("moved/empty"))
	s.wants(err, fs.ErrNotExist)
	s.holds("moved/deep/"+awkward, []byte("deep"))
	s.must(s.store.RemoveAll(s.Context(), s.path("out")))
	s.must(s.store.RemoveAll(s.Context(), s.path("moved")))
	s.lists("out-2")
}

func (s suite) conditionalRequests() {
	swapper, canSwap := s.store.(storage.Swapper)
	if !canSwap {
		s.Skip("the store has locks instead")
	}
	path := s.path("claim")
	s.must(swapper.Swap(s.Context(), path, "", []byte("first")))
	s.wants(swapper.Swap(s.Context(), path, "", []byte("late")), storage.ErrChanged)
	first, err := s.store.Stat(s.Context(), path)
	s.must(err)
	middle := make([]byte, 3)
	if s.must(s.store.(storage.Remote).ReadAt(s.Context(), path, first.Stamp, middle, 1)); string(middle) != "irs" {
		s.Errorf("read %q from the middle of %q", middle, "first")
	}
	s.must(swapper.Swap(s.Context(), path, first.Stamp, []byte("second")))
	s.wants(swapper.Swap(s.Context(), path, first.Stamp, []byte("stale")), storage.ErrChanged)
	s.wants(s.store.(storage.Remote).ReadAt(s.Context(), path, first.Stamp, middle, 1), storage.ErrChanged)
	s.holds("claim", []byte("second"))
}
