package pytorch

import (
	"bufio"
	"bytes"
	"cmp"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/big"
	"slices"
)

// These limits bound the time and memory that a malformed pickle can take. A tensor needs about 30 instructions.
const (
	maxInstructions = 1 << 21
	maxPickleBytes  = 64 << 20
	maxStringBytes  = 4096
)

// The opcodes that Python's pickler writes for a state dict in protocols 2 to 5, named as in its pickletools.
const (
	opMark            = '('
	opStop            = '.'
	opNone            = 'N'
	opBinInt          = 'J'
	opBinInt1         = 'K'
	opBinInt2         = 'M'
	opBinFloat        = 'G'
	opBinString       = 'T'
	opShortBinString  = 'U'
	opBinUnicode      = 'X'
	opEmptyTuple      = ')'
	opTuple           = 't'
	opEmptyList       = ']'
	opAppend          = 'a'
	opAppends         = 'e'
	opEmptyDict       = '}'
	opSetItem         = 's'
	opSetItems        = 'u'
	opBinGet          = 'h'
	opLongBinGet      = 'j'
	opBinPut          = 'q'
	opLongBinPut      = 'r'
	opGlobal          = 'c'
	opReduce          = 'R'
	opBuild           = 'b'
	opBinPersID       = 'Q'
	opProto           = 0x80
	opTuple1          = 0x85
	opTuple2          = 0x86
	opTuple3          = 0x87
	opNewTrue         = 0x88
	opNewFalse        = 0x89
	opLong1           = 0x8a
	opShortBinUnicode = 0x8c
	opStackGlobal     = 0x93
	opMemoize         = 0x94
	opFrame           = 0x95
)

// operandBytes gives the size of the little-endian number that follows an opcode, where one does.
var operandBytes = [256]int{
	opProto: 1, opBinInt1: 1, opShortBinString: 1, opShortBinUnicode: 1, opLong1: 1, opBinGet: 1, opBinPut: 1,
	opBinInt2: 2,
	opBinInt:  4, opBinString: 4, opBinUnicode: 4, opLongBinGet: 4, opLongBinPut: 4,
	opBinFloat: 8, opFrame: 8,
}

// sequence is a Python tuple or list.
type sequence struct{ items []any }

// dict is a Python dict. Its items are keys and values in turn.
type dict struct{ items []any }

// float is a Python float. No tensor's description depends on one, so its value is not kept.
type float struct{}

// unpickler turns pickles into plain values: nil, bool, int, *big.Int, string and the types of this package.
// It calls nothing that a pickle names. After the first error its methods return zero values.
type unpickler struct {
	input *bufio.Reader
	// consumed counts the bytes read.
	consumed     int64
	instructions int
	err          error

	stack []any
	marks []int
	memo  map[uint64]any
	// storages holds those that the pickles refer to, by key.
	storages map[string]*buffer
}

func newUnpickler(input io.Reader) *unpickler {
	// Each read of a remote file is a request.
	return &unpickler{input: bufio.NewReaderSize(input, 256<<10), storages: map[string]*buffer{}}
}

// load reads the next pickle of the input.
func (u *unpickler) load() (any, error) {
	u.stack, u.marks, u.memo = nil, nil, map[uint64]any{}
	for u.err == nil {
		opcode := byte(u.number(1))
		if opcode == opStop {
			value := u.pop()
			return value, u.err
		}
		u.spend(1)
		u.execute(opcode, u.number(operandBytes[opcode]))
	}
	return nil, u.err
}

func (u *unpickler) execute(opcode byte, operand uint64) {
	switch opcode {
	case opProto, opFrame:
	case opMark:
		u.marks = append(u.marks, len(u.stack))
	case opNone:
		u.push(nil)
	case opNewTrue, opNewFalse:
		u.push(opcode == opNewTrue)
	case opBinInt, opBinInt1, opBinInt2:
		u.push(int(int32(operand)))
	case opLong1:
		u.push(parseLong(u.read(operand)))
	case opBinFloat:
		u.push(float{})
	case opBinString, opShortBinString, opBinUnicode, opShortBinUnicode:
		u.push(string(u.read(operand)))
	case opBinPut, opLongBinPut:
		u.memo[operand] = u.top()
	case opMemoize:
		u.memo[uint64(len(u.memo))] = u.top()
	case opBinGet, opLongBinGet:
		value, found := u.memo[operand]
		u.require(found, "a reference to nothing")
		u.push(value)
	default:
		u.compose(opcode)
	}
}

// compose executes the opcodes that make one value out of others.
func (u *unpickler) compose(opcode byte) {
	switch opcode {
	case opEmptyTuple, opEmptyList:
		u.push(&sequence{})
	case opEmptyDict:
		u.push(&dict{})
	case opTuple:
		u.push(&sequence{u.popToMark()})
	case opTuple1, opTuple2, opTuple3:
		u.push(&sequence{u.popMany(int(opcode-opTuple1) + 1)})
	case opAppend:
		u.appendItems(u.popMany(1))
	case opAppends:
		u.appendItems(u.popToMark())
	case opSetItem:
		u.setItems(u.popMany(2))
	case opSetItems:
		u.setItems(u.popToMark())
	case opGlobal:
		module := u.line()
		u.push(u.global(module + "." + u.line()))
	case opStackGlobal:
		name := as[string](u, u.pop())
		u.push(u.global(as[string](u, u.pop()) + "." + name))
	case opBinPersID:
		u.push(u.storage(u.items(u.pop(), 5)))
	case opReduce:
		arguments := u.items(u.pop(), 0)
		u.push(u.construct(as[global](u, u.pop()), arguments))
	case opBuild:
		// A state dict's one attribute, _metadata, holds its modules' versions, which transformers ignores.
		u.pop()
		as[*dict](u, u.top())
	default:
		u.fail(fmt.Errorf("damaged, or not a state dict: the pickle has opcode %#02x at byte %d", opcode, u.consumed-1))
	}
}

func (u *unpickler) appendItems(items []any) {
	if list := as[*sequence](u, u.top()); list != nil {
		list.items = append(list.items, items...)
	}
}

func (u *unpickler) setItems(items []any) {
	u.require(len(items)%2 == 0, "a key without a value")
	if target := as[*dict](u, u.top()); target != nil {
		target.items = append(target.items, items...)
	}
}

func (u *unpickler) push(value any) { u.stack = append(u.stack, value) }

func (u *unpickler) pop() any {
	value := u.top()
	u.stack = u.stack[:max(len(u.stack)-1, 0)]
	return value
}

func (u *unpickler) top() any {
	if !u.require(len(u.stack) > 0, "too few values") {
		return nil
	}
	return u.stack[len(u.stack)-1]
}

func (u *unpickler) popMany(count int) []any {
	if !u.require(count >= 0 && count <= len(u.stack), "too few values") {
		return nil
	}
	rest := len(u.stack) - count
	values := slices.Clone(u.stack[rest:])
	u.stack = u.stack[:rest]
	return values
}

func (u *unpickler) popToMark() []any {
	if !u.require(len(u.marks) > 0, "the end of a list that never began") {
		return nil
	}
	mark := u.marks[len(u.marks)-1]
	u.marks = u.marks[:len(u.marks)-1]
	return u.popMany(len(u.stack) - mark)
}

// as returns a value that must be a T.
func as[T any](u *unpickler, value any) T {
	typed, ok := value.(T)
	u.require(ok, "a value of the wrong type")
	return typed
}

// items returns the items of a value that must be a sequence of at least so many.
func (u *unpickler) items(value any, least int) []any {
	list := as[*sequence](u, value)
	if list == nil || !u.require(len(list.items) >= least, "too few arguments") {
		return make([]any, least)
	}
	return list.items
}

// read returns the next bytes, which are valid until the next read.
func (u *unpickler) read(count uint64) []byte {
	if !u.require(count <= maxStringBytes, "an overlong string") {
		return nil
	}
	data, err := u.input.Peek(int(count))
	u.fail(err)
	skipped, _ := u.input.Discard(len(data)) // Peek has buffered them
	u.consumed += int64(skipped)
	return data
}

func (u *unpickler) number(size int) uint64 {
	var word [8]byte
	copy(word[:], u.read(uint64(size)))
	return binary.LittleEndian.Uint64(word[:])
}

func (u *unpickler) line() string {
	line, err := u.input.ReadSlice('\n')
	u.consumed += int64(len(line))
	u.fail(err)
	return string(bytes.TrimSuffix(line, []byte("\n")))
}

// parseLong reads a little-endian integer in two's complement. It returns an int where that has room.
func parseLong(data []byte) any {
	bigEndian := slices.Clone(data)
	slices.Reverse(bigEndian)
	value := new(big.Int).SetBytes(bigEndian)
	if len(data) > 0 && bigEndian[0] >= 0x80 {
		value.Sub(value, new(big.Int).Lsh(big.NewInt(1), uint(8*len(data))))
	}
	if value.IsInt64() {
		return int(value.Int64())
	}
	return value
}

// spend counts work against the limit.
func (u *unpickler) spend(instructions int) {
	u.instructions += instructions
	if u.instructions > maxInstructions || u.consumed > maxPickleBytes {
		u.fail(fmt.Errorf("the pickle has more than %d instructions or %d bytes; save the model in smaller shards",
			maxInstructions, maxPickleBytes))
	}
}

// require fails unless a condition holds, and reports whether all is still well.
func (u *unpickler) require(condition bool, fault string) bool {
	if !condition {
		u.fail(fmt.Errorf("damaged: the pickle has %s before byte %d", fault, u.consumed))
	}
	return u.err == nil
}

func (u *unpickler) fail(err error) {
	if errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
		err = errTruncated
	}
	u.err = cmp.Or(u.err, err)
}
