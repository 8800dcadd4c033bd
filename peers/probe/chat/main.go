// Command chat lets the conformance tests compare our chat templates with transformers'. It takes a model's folder,
// and a JSON list of conversations on standard input, and prints their texts as JSON.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"log"
	"os"

	"github.com/requant-project/requant/formats/chat"
	"github.com/requant-project/requant/formats/tokenizer"
)

func main() {
	log.SetFlags(0)
	if err := run(); err != nil {
		log.Fatal(err)
	}
}

func run() error {
	if len(os.Args) != 2 {
		return errors.New("usage: chat MODEL <CONVERSATIONS.json")
	}
	var conversations []chat.Conversation
	if err := json.NewDecoder(os.Stdin).Decode(&conversations); err != nil {
		return err
	}
	words, err := tokenizer.Open(context.Background(), os.Args[1])
	if err != nil {
		return err
	}
	template, err := chat.Open(context.Background(), os.Args[1], words.SpecialTokens())
	if err != nil {
		return err
	}
	defer template.Close()
	texts := make([]string, len(conversations))
	for i, conversation := range conversations {
		if texts[i], err = template.Render(conversation); err != nil {
			return err
		}
	}
	return json.NewEncoder(os.Stdout).Encode(texts)
}
