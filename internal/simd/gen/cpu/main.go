// Command cpu generates the assembly of tensor/cpu/internal/kernel. Each kernel is the twin
// of the portable function of the same name there, which says what it computes.
package main

import (
	"log"

	"github.com/mmcloughlin/avo/build"

	"github.com/requant-project/requant/internal/simd/gen/isa"
)

func main() {
	build.ConstraintExpr("amd64")
	for _, s := range isa.All {
		elementwise(s)
		selections(s)
		reductions(s)
		layers(s)
		divergence(s)
		adamW(s)
		grids(s)
		transposeBand(s)
	}
	for _, m := range multipliers {
		m.multiply()
		m.spread()
		m.spin()
	}
	pair()
	expPairs()
	prefetch()
	isa.Generate()
	if err := appendTables(); err != nil {
		log.Fatal(err)
	}
}
