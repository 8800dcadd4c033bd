// Train teaches a tiny Llama, from scratch, to predict the next byte of a text file,
// and reports its loss on the text it trains on and on text that it never sees.
//
//	go run ./examples/train [-steps N] [-seed N] FILE
package main

import (
	"flag"
	"fmt"
	"os"
)

func main() {
	steps := flag.Uint("steps", 1000, "optimizer steps")
	seed := flag.Uint64("seed", 1, "seed of the first weights and of the windows")
	flag.Parse()
	if flag.NArg() != 1 {
		fmt.Fprintln(os.Stderr, "usage: train [-steps N] [-seed N] FILE")
		os.Exit(2)
	}
	if err := run(flag.Arg(0), int(*steps), *seed); err != nil {
		fmt.Fprintln(os.Stderr, "train:", err)
		os.Exit(1)
	}
}

func run(path string, steps int, seed uint64) error {
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	err = train(text, steps, seed, func(p progress) {
		fmt.Printf("step %4d   training loss %.3f   held-out loss %.3f\n", p.step, p.training, p.heldOut)
	})
	if err != nil {
		return fmt.Errorf("%s: %w", path, err)
	}
	return nil
}
