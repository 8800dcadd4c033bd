// Command corpus lets the conformance tests see the calibration windows that a data set gives, as JSON.
package main

import (
	"context"
	"encoding/json"
	"flag"
	"log"
	"os"

	"github.com/requant-project/requant/formats/corpus"
)

func main() {
	log.SetFlags(0)
	var request corpus.Request
	flag.StringVar(&request.ModelDir, "model", "", "the model's folder")
	flag.StringVar(&request.Name, "data", "", "a file, a folder or a Hub data set")
	flag.IntVar(&request.Count, "count", 1, "how many windows")
	flag.IntVar(&request.Length, "length", 2, "of how many tokens")
	flag.Parse()
	windows, notes, err := corpus.Calibration(context.Background(), request)
	if err == nil {
		err = json.NewEncoder(os.Stdout).Encode(map[string]any{"windows": windows, "notes": notes})
	}
	if err != nil {
		log.Fatal(err)
	}
}
