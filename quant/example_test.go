package quant_test

import (
	"fmt"
	"log"

	"github.com/requant-project/requant/quant"
)

// A 3x5 weight in blocks of 2x3 has 2x2 scales. The blocks at its edges are short.
func ExampleScaleGrid() {
	grid, err := quant.NewScaleGrid([]int{3, 5}, []int{2, 2}, []float32{1, 2, 3, 4}, []int{2, 3})
	if err != nil {
		log.Fatal(err)
	}
	for row := range 3 {
		values := []float32{10, 10, 10, 10, 10}
		grid.Apply(row*5, values)
		fmt.Println(values)
	}
	// Output:
	// [10 10 10 20 20]
	// [10 10 10 20 20]
	// [30 30 30 40 40]
}
