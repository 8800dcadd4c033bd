package forward

import (
	"errors"
	"slices"
	"testing"

	"github.com/google/go-cmp/cmp"
	"github.com/google/go-cmp/cmp/cmpopts"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/format"
	"github.com/requant-project/requant/model"
	. "github.com/requant-project/requant/model/modeltest"
	"github.com/requant-project/requant/tensor"
)

func pairOn(t *testing.T, group tensor.Group, source, candidate *codec.Model) [2]*model.Stored {
	pair := Must(model.OpenPair(group[0], source, candidate))(t)
	pair[Source] = pair[Source].On(group...)
	return pair
}

func TestSeveralDevicesGiveOneDevicesFigures(t *testing.T) {
	windows := randomWindows(20, 20, 20, 7, 2, 20, 12, 12, 12)
	for _, keys := range []Keys{nil, Mixture("mixtral", nil), Mixture("deepseek_v3", nil)} {
		source := New(t, keys).Open(t)
		candidate := Convert(t, source, format.NF4{})
		candidate.DType = tensor.F16 // so that its peak is followed
		want := Must(run(t, source, candidate, windows))(t)
		if want.F16Peak == nil || want.F16Peak.Value == 0 {
			t.Fatalf("the peak is %v", want.F16Peak)
		}
		for size, limits := range map[int]limits{2: {30, 20, 1, 7}, 3: {1, 1, 1, 39}, 4: defaultLimits, 12: defaultLimits} {
			_, group := Cards(t, size, 1<<30)
			got := Must(limits.compare(t.Context(), pairOn(t, group, source, candidate), windows, nil))(t)
			if diff := cmp.Diff(want, got, cmpopts.EquateApprox(1e-3, 0)); diff != "" {
				t.Errorf("%v on %d devices (-want +got):\n%s", keys["model_type"], size, diff)
			}
		}
	}
}

func TestSeveralDevicesGiveOneDevicesOutputError(t *testing.T) {
	source := New(t, Keys{"architectures": []string{"LlamaModel"}, "tie_word_embeddings": true}).Open(t)
	candidate, windows := Convert(t, source, format.NF4{}), randomWindows(3, 20, 9, 2, 12)
	var errs []float64
	for _, size := range []int{1, 3} {
		_, group := Cards(t, size, 0)
		errs = append(errs, Must(CompareHidden(t.Context(), pairOn(t, group, source, candidate), windows, nil))(t).OutputError)
	}
	if !(errs[0] > 0) || !cmp.Equal(errs[0], errs[1], cmpopts.EquateApprox(1e-5, 0)) {
		t.Errorf("one device gives %v, and three %v", errs[0], errs[1])
	}
}

func TestFourCardsShareTheProducts(t *testing.T) {
	windows := randomWindows(slices.Repeat([]int{32}, 16)...)
	for _, keys := range []Keys{nil, Mixture("qwen3_moe", Keys{"num_experts": 32})} {
		m := New(t, keys).Open(t)
		work := func(count int) []*Card {
			cards, group := Cards(t, count, 1<<30)
			Must(limits{512, 64, 1, 20}.compare(t.Context(), pairOn(t, group, m, m), windows, nil))(t)
			return cards
		}
		one := work(1)[0]
		for rank, card := range work(4) {
			if 10*card.Products > 3*one.Products || 10*card.Multiplications > 3*one.Multiplications {
				t.Errorf("%v: card %d made %d products of %d multiplications, and one alone %d of %d", keys["model_type"],
					rank, card.Products, card.Multiplications, one.Products, one.Multiplications)
			}
		}
	}
}

func TestACardIsWaitedForOncePerBlockAndSlice(t *testing.T) {
	m := New(t, nil).Open(t)
	m.DType = tensor.F16
	cards, group := Cards(t, 1, 1<<30)
	Must(limits{512, 16, 1, 10}.compare(t.Context(), pairOn(t, group, m, m), randomWindows(16, 16, 16, 16), nil))(t)
	const blocks, slices, withPeaks = 2, 4, 2
	if cards[0].Reads > withPeaks*(blocks+slices) {
		t.Errorf("%d reads", cards[0].Reads)
	}
}

func TestACardThatFailsEndsTheComparison(t *testing.T) {
	m := New(t, Mixture("mixtral", nil)).Open(t)
	for rank := range 3 {
		for _, products := range []int{1, 9, 25} {
			cards, group := Cards(t, 3, 1<<30)
			cards[rank].FailsAfter = products
			_, err := Compare(t.Context(), pairOn(t, group, m, m), randomWindows(8, 8, 8), nil)
			if !errors.Is(err, ErrCardFailed) {
				t.Errorf("card %d failed after %d products, and the error is %v", rank, products, err)
			}
		}
	}
}
