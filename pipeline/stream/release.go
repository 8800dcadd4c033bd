package stream

import "github.com/requant-project/requant/codec"

// smallWeight is the size of what one page fault maps. Weights below it share their pages with
// the next ones, which would fault them in again if each were released in its turn.
const smallWeight = 64 << 10

// ReleaseLarge takes a finished weight out of memory, unless it is one for ReleaseSmall.
func ReleaseLarge(weight *codec.Weight) {
	if weight.Bytes() >= smallWeight {
		weight.Release()
	}
}

// ReleaseSmall takes out of memory, after a Run, the weights that ReleaseLarge has left.
func ReleaseSmall(weights ...*codec.Weight) {
	for _, weight := range weights {
		if weight.Bytes() < smallWeight {
			weight.Release()
		}
	}
}
