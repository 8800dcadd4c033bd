package pytorch

import (
	"archive/zip"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/big"
	"strings"

	"golang.org/x/sync/errgroup"
)

// parallelReads hides a remote store's delay, since each storage has a small header of its own.
const parallelReads = 32

var errBigEndian = errors.New("saved on a big-endian machine; load and save it in PyTorch on a little-endian one")

// readZip reads the format of PyTorch 1.6 and later: one folder with data.pkl, and each storage as data/KEY.
func readZip(file *io.SectionReader) (any, error) {
	archive, err := zip.NewReader(file, file.Size())
	if errors.Is(err, zip.ErrFormat) {
		return nil, errTruncated // the directory is at the end
	}
	if err != nil {
		return nil, err
	}
	members := map[string]*zip.File{}
	for _, member := range archive.File {
		_, name, _ := strings.Cut(member.Name, "/")
		members[name] = member
	}
	if members["data.pkl"] == nil {
		return nil, errors.New("a zip archive, but not one that torch.save wrote")
	}
	if err := checkByteOrder(members["byteorder"]); err != nil {
		return nil, err
	}
	pickle, err := members["data.pkl"].Open()
	if err != nil {
		return nil, err
	}
	defer pickle.Close()
	reader := newUnpickler(pickle)
	root, err := reader.load()
	if err != nil {
		return nil, err
	}
	var group errgroup.Group
	group.SetLimit(parallelReads)
	for key, stored := range reader.storages {
		if member := members["data/"+key]; member != nil {
			group.Go(func() error { return stored.findInZip(member) })
		}
	}
	return root, group.Wait()
}

// checkByteOrder takes nil for a file from before PyTorch 2.1, which is taken to be little-endian.
func checkByteOrder(member *zip.File) error {
	if member == nil {
		return nil
	}
	content, err := member.Open()
	if err != nil {
		return err
	}
	defer content.Close()
	order, err := io.ReadAll(io.LimitReader(content, int64(len("big"))))
	if string(order) == "big" {
		return errBigEndian
	}
	return err
}

func (s *buffer) findInZip(member *zip.File) (err error) {
	switch {
	case member.Method != zip.Store:
		return errors.New("its tensors were compressed after they were saved; torch.save(torch.load(FILE), FILE) undoes that")
	case member.UncompressedSize64 != uint64(s.bytes()):
		return fmt.Errorf("damaged: %q has %d bytes, and the pickle says %d",
			member.Name, member.UncompressedSize64, s.bytes())
	}
	s.offset, err = member.DataOffset()
	return err
}

const legacyMagic = "1950a86a20f9469cfc6c"

// readLegacy reads the older format. Five pickles hold a magic number, a version, facts on the machine, the object
// and the keys of its storages. Each storage then follows its length, in the order of the keys.
func readLegacy(file *io.SectionReader) (any, error) {
	reader := newUnpickler(io.NewSectionReader(file, 0, file.Size()))
	var pickles [5]any
	for i := range pickles {
		var err error
		if pickles[i], err = reader.load(); err != nil {
			return nil, err
		}
		if magic, isLong := pickles[0].(*big.Int); !isLong || magic.Text(16) != legacyMagic {
			return nil, errors.New("a pickle, but not one that torch.save wrote")
		}
	}
	position := reader.consumed
	var placed []*buffer
	for _, key := range reader.items(pickles[4], 0) {
		stored := reader.storages[as[string](reader, key)]
		if !reader.require(stored != nil && stored.offset == 0, "the key of a storage that it does not use") {
			break
		}
		stored.offset = position + lengthBytes
		if stored.bytes() > file.Size()-stored.offset {
			return nil, errTruncated
		}
		position = stored.offset + stored.bytes()
		placed = append(placed, stored)
	}
	if reader.err != nil {
		return nil, reader.err
	}
	var group errgroup.Group
	group.SetLimit(parallelReads)
	for _, stored := range placed {
		group.Go(func() error { return stored.checkLength(file) })
	}
	return pickles[3], group.Wait()
}

// lengthBytes is the size of the count of elements before a storage in the legacy format.
const lengthBytes = 8

func (s *buffer) checkLength(file io.ReaderAt) error {
	var length [lengthBytes]byte
	if _, err := file.ReadAt(length[:], s.offset-lengthBytes); err != nil {
		return err
	}
	if found := binary.LittleEndian.Uint64(length[:]); found != uint64(s.elements) {
		return fmt.Errorf("damaged: the storage at byte %d has %d elements, and the pickle says %d",
			s.offset, found, s.elements)
	}
	return nil
}
