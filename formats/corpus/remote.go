package corpus

import (
	"context"
	"errors"
	"io"
	"net/rpc"
	"os"
	"sync"
	"sync/atomic"
	"syscall"
)

// readAheadBytes is the least that is read from a table at a time, since each read of a remote one is a request.
const readAheadBytes = 1 << 20

// readRemoteTable serves byte ranges of a table to the child, which has no credentials to open it.
func (r *reader) readRemoteTable(ctx context.Context, table *io.SectionReader) error {
	sockets, err := syscall.Socketpair(syscall.AF_UNIX, syscall.SOCK_STREAM|syscall.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	parentEnd, childEnd := os.NewFile(uintptr(sockets[0]), "table"), os.NewFile(uintptr(sockets[1]), "table")
	defer childEnd.Close() // which ends the server
	server, service := rpc.NewServer(), &tableService{table: table}
	if err := server.RegisterName("Table", service); err != nil {
		return errors.Join(err, parentEnd.Close())
	}
	go server.ServeConn(parentEnd)
	err = r.readTable(ctx, childEnd)
	if failure := service.failure.Load(); failure != nil {
		return *failure
	}
	return err
}

type byteRange = struct{ Offset, Length int64 }

// tableService is the parent's side. It keeps the error of a failed read, which the child would report as damage.
type tableService struct {
	table   *io.SectionReader
	failure atomic.Pointer[error]
}

func (s *tableService) Size(_ bool, size *int64) error {
	*size = s.table.Size()
	return nil
}

func (s *tableService) Read(span byteRange, data *[]byte) error {
	*data = make([]byte, min(span.Length, s.table.Size()-span.Offset))
	_, err := s.table.ReadAt(*data, span.Offset)
	if err == nil || errors.Is(err, io.EOF) {
		return nil
	}
	s.failure.Store(&err)
	return err
}

// remoteTable is the child's side. It keeps the last range that it fetched.
type remoteTable struct {
	parent *rpc.Client
	mutex  sync.Mutex
	offset int64
	data   []byte
}

func openRemoteTable(socket *os.File) (*io.SectionReader, error) {
	table := &remoteTable{parent: rpc.NewClient(socket)}
	var size int64
	err := table.parent.Call("Table.Size", true, &size)
	return io.NewSectionReader(table, 0, size), err
}

// ReadAt relies on its SectionReader to stay inside the file.
func (t *remoteTable) ReadAt(buffer []byte, offset int64) (read int, err error) {
	t.mutex.Lock()
	defer t.mutex.Unlock()
	if start := offset - t.offset; 0 <= start && start < int64(len(t.data)) {
		read = copy(buffer, t.data[start:])
	}
	if read == len(buffer) {
		return read, nil
	}
	t.offset, t.data = offset+int64(read), nil
	err = t.parent.Call("Table.Read", byteRange{t.offset, int64(max(len(buffer)-read, readAheadBytes))}, &t.data)
	return read + copy(buffer[read:], t.data), err
}
