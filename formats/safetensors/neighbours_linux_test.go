package safetensors

import (
	"fmt"
	"testing"
)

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
