package calibrate

import (
	"bytes"
	"errors"
	"math"
	"os"
	"slices"
	"testing"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/tensor"
)

func smallMixture(t *testing.T, experts int) *codec.Model {
	return New(t, Mixture("deepseek_v3", Keys{
		"q_lora_rank": 32, "kv_lora_rank": 32, "v_head_dim": 8, "intermediate_size": 64, "moe_intermediate_size": 32,
		"n_routed_experts": experts, "n_group": 1, "topk_group": 1, "num_experts_per_tok": 2, "vocab_size": 200,
	})).Open(t)
}

// onCards gives a rig some cards, and returns all that it comes to open. prepare may change each.
func (r *rig) onCards(count int, prepare func(rank int, card *Card)) *[]*Card {
	var opened []*Card
	r.devices, r.open = count, func(rank int) tensor.Backend {
		card := NewCard(24e9)
		if opened = append(opened, card); prepare != nil {
			prepare(rank, card)
		}
		return card
	}
	return &opened
}

func TestSeveralDevicesCalibrateAsOneDoes(t *testing.T) {
	for name, test := range map[string]struct {
		source           *codec.Model
		encoding         job.Encoding
		devices, batches int
	}{
		"dense":                     {smallLlama(t, 2).Open(t), job.Encoding{}, 3, 4},
		"tuned":                     {smallLlama(t, 2).Open(t), job.Encoding{Tune: 2, Fast: true}, 2, 2},
		"a mixture":                 {smallMixture(t, 6), job.Encoding{}, 2, 4},
		"more devices than experts": {smallMixture(t, 3), job.Encoding{}, 4, 2},
		"no data":                   {smallMixture(t, 3), job.Encoding{}, 2, 0},
	} {
		t.Run(name, func(t *testing.T) {
			windows := randomWindows(t, test.source, 1, test.batches*batchWindows(16), 16)
			one, several := newRig(t, test.source, test.encoding, windows), newRig(t, test.source, test.encoding, windows)
			several.onCards(test.devices, nil)
			got, want := several.finish().report().Calibration.Layers, one.finish().report().Calibration.Layers
			for layer := range want {
				if !slices.Equal(got[layer].ExpertTokens, want[layer].ExpertTokens) {
					t.Errorf("the experts saw %v tokens, and on one device %v", got[layer].ExpertTokens, want[layer].ExpertTokens)
				}
				for i, alone := range want[layer].Linears {
					if linear := got[layer].Linears[i]; !(math.Abs(linear.Error/alone.Error-1) < 0.1) {
						t.Errorf("layer %d: got %+v, and on one device %+v", layer, linear, alone)
					}
				}
			}
			text := randomWindows(t, test.source, 2, 32, 16)
			if got, want := several.kl(text), one.kl(text); !(math.Abs(got/want-1) < 0.2) {
				t.Errorf("the KL is %g, and from one device %g", got, want)
			}
		})
	}
}

func TestAFailedCardLeavesAJobThatResumesToTheSameBytes(t *testing.T) {
	const cards = 3
	source := smallMixture(t, 6)
	windows := randomWindows(t, source, 1, 2*batchWindows(16)+5, 16)
	healthy := newRig(t, source, job.Encoding{}, windows)
	opened := healthy.onCards(cards, nil)
	healthy.finish()
	lastBlock := (*opened)[len(*opened)-cards:]

	r := newRig(t, source, job.Encoding{}, windows)
	r.onCards(cards, nil)
	r.advance()
	for failing, share := range []float64{0.01, 0.1, 0.9} {
		r.onCards(cards, func(rank int, card *Card) {
			if rank == failing {
				card.FailsAfter = 1 + int(share*float64(lastBlock[rank].Products))
			}
		})
		if _, err := r.attempt(1); !errors.Is(err, ErrCardFailed) {
			t.Fatalf("card %d failed, and the error is %v", failing, err)
		}
	}
	// The budget takes the experts in several runs, and the first block's output has to be computed again.
	r.onCards(cards, nil)
	r.budget = 1
	if err := r.Units.RemoveStates(t.Context(), func(int) bool { return true }); err != nil {
		t.Fatal(err)
	}
	if r.finish(); !slices.Equal(r.checksums(), healthy.checksums()) {
		t.Errorf("the resumed job wrote %v, and one without faults %v", r.checksums(), healthy.checksums())
	}
}

func TestCardsShareABlocksWorkAndUploadItsWeightsOnce(t *testing.T) {
	source := New(t, Mixture("qwen3_moe", Keys{"num_experts": 16, "moe_intermediate_size": 32, "num_hidden_layers": 1})).Open(t)
	windows := randomWindows(t, source, 1, 8*batchWindows(16), 16)
	work := func(count int) (cards []*Card, weights int) {
		r := newRig(t, source, job.Encoding{Fast: true}, windows)
		opened := r.onCards(count, nil)
		for _, weight := range r.finish().Weights(r.Plan.Calibration.FirstUnit) {
			weights += int(weight.Bytes())
		}
		return *opened, weights
	}
	alone, weights := work(1)
	if one := alone[0]; one.BorrowedBytes > weights+weights/10 {
		t.Errorf("%d bytes were uploaded for weights of %d", one.BorrowedBytes, weights)
	}
	four, _ := work(4)
	for rank, card := range four {
		if one := alone[0]; 100*card.Multiplications > 32*one.Multiplications || 2*card.BorrowedBytes > one.BorrowedBytes {
			t.Errorf("card %d made %d multiplications and uploaded %d bytes, and one alone %d and %d",
				rank, card.Multiplications, card.BorrowedBytes, one.Multiplications, one.BorrowedBytes)
		}
	}
}

func TestCardsTakeABackwardPassEach(t *testing.T) {
	source := smallMixture(t, 3)
	windows := randomWindows(t, source, 1, 2*batchWindows(16)+3, 16)
	gradients := func(cards int) (files [][]byte, working int) {
		r := newRig(t, source, job.Encoding{}, windows)
		r.Plan.Calibration.BackwardBatches, r.Plan.Calibration.BackwardInFlight = 3, 3
		opened := r.onCards(cards, nil)
		for batch := range 3 {
			if err := Backpropagate(t.Context(), r.Job, batch, Hooks{WithDevices: r.lend, Progress: noProgress}); err != nil {
				t.Fatal(err)
			}
		}
		for _, path := range r.spills() {
			files = append(files, Must(os.ReadFile(path))(t))
		}
		return files, len(slices.DeleteFunc((*opened)[:cards], func(card *Card) bool { return card.Products == 0 }))
	}
	want, _ := gradients(1)
	if got, working := gradients(2); working != 2 || len(want) == 0 || !slices.EqualFunc(got, want, bytes.Equal) {
		t.Errorf("%d cards worked at first, and saved %d files that should equal one card's %d", working, len(got), len(want))
	}
}
