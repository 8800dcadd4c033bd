package main

import (
	"fmt"
	"math"
	"math/rand/v2"
	"strings"
	"testing"
)

func sentences(count int) (text []byte) {
	random := rand.New(rand.NewPCG(1, 2))
	pick := func(words ...string) string { return words[random.IntN(len(words))] }
	for range count {
		text = fmt.Appendf(text, "the %s %s a %s. ", pick("fox", "crow", "otter"), pick("finds", "hides", "drops"),
			pick("key", "plum", "shell"))
	}
	return text
}

// byteEntropy is the least loss of a model that ignores the bytes before the one it predicts.
func byteEntropy(text []byte) (nats float64) {
	shares := map[byte]float64{}
	for _, b := range text {
		shares[b] += 1 / float64(len(text))
	}
	for _, share := range shares {
		nats -= share * math.Log(share)
	}
	return nats
}

func TestBothLossesFall(t *testing.T) {
	text := sentences(400)
	var reports []progress
	if err := train(text, 90, 1, func(p progress) { reports = append(reports, p) }); err != nil {
		t.Fatal(err)
	}
	if len(reports) != 3 {
		t.Fatalf("got %v, want reports at steps 0, 50 and 90", reports)
	}
	for i, later := range reports[1:] {
		if fell := later.training < reports[i].training && later.heldOut < reports[i].heldOut; !fell {
			t.Errorf("the losses went from %+v to %+v", reports[i], later)
		}
	}
	if usesContext := reports[2].heldOut < 0.6*byteEntropy(text); !usesContext {
		t.Errorf("a held-out loss of %g is too near the %g of byte frequencies alone", reports[2].heldOut, byteEntropy(text))
	}
}

func TestShortestText(t *testing.T) {
	const least = heldOutShare * (window + 1)
	text, ignore := sentences(100), func(progress) {}
	if err := train(text[:least], 1, 1, ignore); err != nil {
		t.Error(err)
	}
	if err := train(text[:least-1], 1, 1, ignore); err == nil || !strings.Contains(err.Error(), "at least 650") {
		t.Errorf("got %v, want a refusal that names the limit", err)
	}
}
