package model

import (
	"cmp"
	"fmt"
	"maps"
	"regexp"
	"slices"
	"strconv"

	"github.com/requant-project/requant/codec"
)

var (
	// depthKeys are the spellings of the number of decoder layers.
	depthKeys = []string{"num_hidden_layers", "n_layer", "n_layers", "num_layers"}
	// predictionKeys are those of the number of layers for multi-token prediction, which may follow them.
	predictionKeys = []string{"num_nextn_predict_layers", "num_mtp_layers", "mtp_num_hidden_layers", "mtp_num_layers"}

	// stackedWeight matches a weight in a numbered list of layers, and captures the list's path and the number.
	stackedWeight = regexp.MustCompile(`^((?:[A-Za-z_]\w*\.)*?(?:layers|layer|h|blocks|block))\.(\d{1,6})\.`)
	// sideStack matches the lists that are not the language model's.
	sideStack = regexp.MustCompile(`vision|visual|image|vit|audio|speech|mtp`)
)

// DepthNotes says where a checkpoint of any architecture stores other decoder layers than its config names.
// Loaders then run another model than the one that was saved, with no more than a warning.
func DepthNotes(m *codec.Model) []string {
	stack, stored := storedLayers(m)
	depths, predicting := declaredLayers(m)
	if len(stored) == 0 || len(depths) == 0 {
		return nil
	}
	var missing, unused int
	for _, depth := range depths {
		missing, unused = depth, 0
		for layer := range stored {
			if layer < depth {
				missing--
			} else if layer >= depth+predicting {
				unused++
			}
		}
		if missing == 0 && unused == 0 {
			return nil
		}
	}
	counts := fmt.Sprintf("The source's config.json names %d layers, but %s holds %d. ",
		depths[len(depths)-1], stack, len(stored))
	if missing > 0 {
		return []string{counts +
			fmt.Sprintf("Loaders fill the %d missing ones with random weights, in the output too.", missing)}
	}
	return []string{counts + fmt.Sprintf("Loaders ignore the last %d, in the output too: "+
		"unless the model was cut short on purpose, correct its config.json.", unused)}
}

// storedLayers returns the path of the largest list of layers, and the numbers in it.
// It returns none if another list is nearly as large, since the config may then count both.
func storedLayers(m *codec.Model) (stack string, layers map[int]bool) {
	elements, numbers := map[string]int{}, map[string]map[int]bool{}
	for _, weight := range m.Weights() {
		match := stackedWeight.FindStringSubmatch(weight.Name)
		if match == nil || sideStack.MatchString(match[1]) {
			continue
		}
		if numbers[match[1]] == nil {
			numbers[match[1]] = map[int]bool{}
		}
		layer, _ := strconv.Atoi(match[2]) // six digits always fit
		numbers[match[1]][layer] = true
		elements[match[1]] += weight.Elements()
	}
	if len(numbers) == 0 {
		return "", nil
	}
	bySize := func(a, b string) int { return cmp.Compare(elements[a], elements[b]) }
	stack = slices.MaxFunc(slices.Sorted(maps.Keys(elements)), bySize)
	for other, count := range elements {
		if other != stack && 2*count > elements[stack] {
			return "", nil
		}
	}
	return stack, numbers[stack]
}

// declaredLayers returns each number of layers that the language model's config gives, the usual key's last.
// It gives none for an encoder with a decoder, whose two lists may differ in length.
func declaredLayers(m *codec.Model) (depths []int, predicting int) {
	// A key of another type counts as absent.
	var hasTwoStacks bool
	if _, _ = m.Checkpoint.Config.Get("is_encoder_decoder", &hasTwoStacks); hasTwoStacks {
		return nil, 0
	}
	config := m.TextConfig()
	count := func(key string) (value int) {
		_, _ = config.Get(key, &value)
		return value
	}
	for _, key := range slices.Backward(depthKeys) {
		if depth := count(key); depth > 0 {
			depths = append(depths, depth)
		}
	}
	for _, key := range predictionKeys {
		predicting = max(predicting, count(key))
	}
	return depths, predicting
}
