package model_test

import (
	"fmt"
	"log"
	"maps"
	"math/rand/v2"
	"slices"

	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu"
)

// A Llama made from nothing learns a phrase by heart, a byte to a token.
func Example() {
	file, err := checkpoint.ParseConfig([]byte(`{"model_type": "llama", "vocab_size": 128, "hidden_size": 32,
		"intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}`))
	if err != nil {
		log.Fatal(err)
	}
	config, err := model.ParseConfig(file)
	if err != nil {
		log.Fatal(err)
	}
	dev := tensor.NewDevice(cpu.Default())
	defer dev.Close()

	text := []rune("^one block at a time")
	inputs := tensor.FromSlice(dev, text[:len(text)-1], 1, len(text)-1)
	targets := tensor.FromSlice(dev, text[1:], 1, len(text)-1)
	weights := config.NewVariables(dev, rand.New(rand.NewPCG(1, 2)))
	optimizer := tensor.NewAdamW(slices.Collect(maps.Values(weights))...)
	optimizer.LearningRate = 0.01
	for range 100 {
		err := dev.Scope(func() error {
			config.Logits(weights, inputs).CrossEntropy(targets).Backward()
			optimizer.Step()
			optimizer.ZeroGrad()
			return nil
		})
		if err != nil {
			log.Fatal(err)
		}
	}
	fmt.Println(string(config.Logits(weights, inputs).ArgMax(-1).Int32s()))
	// Output: one block at a time
}
