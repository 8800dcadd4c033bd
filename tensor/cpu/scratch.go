package cpu

import "unsafe"

const cacheLine = 64

// scratch is one thread's stack of temporary slices.
type scratch struct {
	memory []byte
	used   int
	at     runs                // where an elementwise walk stands
	_      [2 * cacheLine]byte // keeps threads off each other's cache lines
}

// take returns n aligned elements of undefined content, valid until the task ends or releases them.
func take[T any](s *scratch, n int) []T {
	size := roundUp(n*sizeOf[T](), cacheLine)
	if s.used+size > len(s.memory) {
		s.memory = alignedBytes(2 * (s.used + size)) // slices taken earlier keep the old memory
	}
	s.used += size
	return reinterpret[T](s.memory[s.used-size : s.used])[:n:n]
}

// release gives back what was taken since s.used had the value mark.
func (s *scratch) release(mark int) { s.used = mark }

func (s *scratch) reset() { s.used = 0 }

// each and size make a scratch a team of one, for work that is already inside a task.
func (s *scratch) each(tasks int, work func(s *scratch, task int)) {
	mark := s.used
	for task := range tasks {
		work(s, task)
		s.release(mark)
	}
}

func (s *scratch) size() int { return 1 }

func alignedBytes(size int) []byte {
	memory := make([]byte, size+cacheLine-1)
	skip := -uintptr(unsafe.Pointer(&memory[0])) % cacheLine
	return memory[skip:][:size:size]
}

func sizeOf[T any]() int {
	var element T
	return int(unsafe.Sizeof(element))
}

// reinterpret views the same memory as another type. The result may be unaligned, which
// amd64 and arm64 allow.
func reinterpret[To, From any](from []From) []To {
	return unsafe.Slice((*To)(unsafe.Pointer(unsafe.SliceData(from))), len(from)*sizeOf[From]()/sizeOf[To]())
}
