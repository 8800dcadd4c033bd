// Command tokenize lets the conformance tests compare our tokenizer with Hugging Face's. It takes the path
// of a tokenizer.json and a JSON list of texts on standard input, and prints their ids and the BOS id as JSON.
package main

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"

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
		return errors.New("usage: tokenize TOKENIZER.json <TEXTS.json")
	}
	tok, err := tokenizer.Load(os.Args[1])
	if err != nil {
		return err
	}
	var texts []string
	if err := json.NewDecoder(os.Stdin).Decode(&texts); err != nil {
		return err
	}
	var result struct {
		BOS *int32    `json:"bos"`
		IDs [][]int32 `json:"ids"`
	}
	if id, ok := tok.BOS(); ok {
		result.BOS = &id
	}
	for _, text := range texts {
		result.IDs = append(result.IDs, tok.Encode(text))
	}
	return json.NewEncoder(os.Stdout).Encode(result)
}
