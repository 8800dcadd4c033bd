package child

import (
	"encoding/binary"
	"errors"
	"io"
	"io/fs"
	"os"
	"slices"
	"sync"
	"syscall"
)

const (
	// blockBytes is the unit in which a lent file is read. Each may cost the parent a request.
	blockBytes = 1 << 20
	// keptBlocks lets a child read several columns of a table in step.
	keptBlocks = 16
)

// Loan gives a child random access to a file that it cannot open itself. Over a socket, the parent sends the file's
// size, and then the block at each offset that the child asks for.
type Loan struct {
	// Input is to be the child's input, which it hands to Borrow.
	Input *os.File
	done  chan error
}

// Lend starts to serve a file. The caller closes the loan after the child's process.
func Lend(file *io.SectionReader) (*Loan, error) {
	ends, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	loan := &Loan{Input: os.NewFile(uintptr(ends[0]), "loan"), done: make(chan error, 1)}
	go func() {
		socket := os.NewFile(uintptr(ends[1]), "loan")
		defer socket.Close()
		loan.done <- serveBlocks(file, socket)
	}()
	return loan, nil
}

// serveBlocks returns only the file's errors. The socket's mean that the child has ended.
func serveBlocks(file *io.SectionReader, socket io.ReadWriter) error {
	block := make([]byte, blockBytes)
	var offset int64
	err := binary.Write(socket, binary.NativeEndian, file.Size())
	for err == nil && binary.Read(socket, binary.NativeEndian, &offset) == nil {
		read, readErr := file.ReadAt(block, offset)
		if readErr != nil && !errors.Is(readErr, io.EOF) {
			return readErr
		}
		_, err = socket.Write(block[:read])
	}
	return nil
}

// Close returns the error of any read of the file that failed, which is then why the child did.
func (l *Loan) Close() error {
	l.Input.Close()
	return <-l.done
}

// Borrow is the child's side of Lend. It returns nil if the input is no loan.
func Borrow(input *os.File) (*io.SectionReader, error) {
	if info, err := input.Stat(); err != nil || info.Mode()&fs.ModeSocket == 0 {
		return nil, err
	}
	file := &borrowed{socket: input}
	if err := binary.Read(input, binary.NativeEndian, &file.size); err != nil {
		return nil, err
	}
	return io.NewSectionReader(file, 0, file.size), nil
}

type borrowed struct {
	size   int64
	mutex  sync.Mutex
	socket io.ReadWriter
	blocks []block // the last used last
}

type block struct {
	offset int64
	data   []byte
}

// ReadAt relies on its SectionReader to stay inside the file.
func (b *borrowed) ReadAt(buffer []byte, offset int64) (read int, err error) {
	b.mutex.Lock()
	defer b.mutex.Unlock()
	for read < len(buffer) {
		position := offset + int64(read)
		data, err := b.blockAt(position - position%blockBytes)
		if err != nil {
			return read, err
		}
		read += copy(buffer[read:], data[position%blockBytes:])
	}
	return read, nil
}

func (b *borrowed) blockAt(offset int64) ([]byte, error) {
	wanted := block{offset: offset}
	if i := slices.IndexFunc(b.blocks, func(kept block) bool { return kept.offset == offset }); i >= 0 {
		wanted = b.blocks[i]
		b.blocks = slices.Delete(b.blocks, i, i+1)
	} else {
		wanted.data = make([]byte, min(blockBytes, b.size-offset))
		if err := binary.Write(b.socket, binary.NativeEndian, offset); err != nil {
			return nil, err
		}
		if _, err := io.ReadFull(b.socket, wanted.data); err != nil {
			return nil, err
		}
	}
	b.blocks = append(b.blocks[max(0, len(b.blocks)+1-keptBlocks):], wanted)
	return wanted.data, nil
}
