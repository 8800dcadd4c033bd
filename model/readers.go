package model

import (
	"sync"

	"github.com/requant-project/requant/codec"
)

// readers counts who is reading each weight. The members of a group load the same ones, and releasing a remote
// weight takes its bytes from all of them.
var readers = struct {
	sync.Mutex
	of map[*codec.Weight]int
}{of: map[*codec.Weight]int{}}

func beginReading(weight *codec.Weight) {
	readers.Lock()
	defer readers.Unlock()
	readers.of[weight]++
}

// endReading releases a weight that has no other reader.
func endReading(weight *codec.Weight) {
	readers.Lock()
	defer readers.Unlock()
	if readers.of[weight]--; readers.of[weight] == 0 {
		delete(readers.of, weight)
		weight.Release()
	}
}
