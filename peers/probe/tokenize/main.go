// Command tokenize lets the conformance tests and the benchmarks compare our tokenizer with Hugging Face's. It takes
// a model's folder and a JSON list of texts on standard input. It prints their ids,
// the ids that go before a text, the special tokens and the time taken as JSON.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/requant-project/requant/formats/tokenizer"
)

func main() {
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func run() error {
	if len(os.Args) != 2 {
		return errors.New("usage: tokenize MODEL <TEXTS.json")
	}
	var texts []string
	if err := json.NewDecoder(os.Stdin).Decode(&texts); err != nil {
		return err
	}
	var result struct {
		Prefix        []int32           `json:"prefix"`
		SpecialTokens map[string]string `json:"special_tokens"`
		IDs           [][]int32         `json:"ids"`
		LoadSeconds   float64           `json:"load_seconds"`
		EncodeSeconds float64           `json:"encode_seconds"`
	}
	start := time.Now()
	tok, err := tokenizer.Open(context.Background(), os.Args[1])
	if err != nil {
		return err
	}
	result.LoadSeconds = time.Since(start).Seconds()
	result.SpecialTokens = tok.SpecialTokens()
	result.Prefix = append([]int32{}, tok.Prefix()...)
	start = time.Now()
	for _, text := range texts {
		result.IDs = append(result.IDs, tok.Encode(text))
	}
	result.EncodeSeconds = time.Since(start).Seconds()
	return json.NewEncoder(os.Stdout).Encode(result)
}
