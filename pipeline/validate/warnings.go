package validate

import (
	"fmt"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/target"
)

// largestF16 is the largest finite value of float16.
const largestF16 = 65504

// overflowFault is for a candidate whose config makes loaders compute in F16. peak is nil for any other.
func overflowFault(peak *report.Peak) string {
	if peak == nil || peak.Value <= largestF16 {
		return ""
	}
	return fmt.Sprintf("%s reaches %.3g, and the output's dtype, float16, ends at %d, "+
		"so loaders would compute infinities: %s", peak.Where, peak.Value, largestF16, target.OverflowAdvice)
}

// overflowNotes warns of a candidate that comes within a factor of two of overflowing.
func overflowNotes(peak *report.Peak) []string {
	if peak == nil || peak.Value <= largestF16/2 || peak.Value > largestF16 {
		return nil
	}
	return []string{fmt.Sprintf("On this text %s reaches %.3g, and float16 ends at %d, so other text may overflow.",
		peak.Where, peak.Value, largestF16)}
}

// nearChanceNotes warns of a source that does little better than guessing, whose perplexity is the vocabulary's size.
func nearChanceNotes(perplexity float64, vocabulary int) []string {
	if perplexity <= float64(vocabulary)/2 {
		return nil
	}
	return []string{fmt.Sprintf("The source's own perplexity, %.0f, is near chance for %d tokens. Unless its weights "+
		"are random, it is damaged or was misread, and agreeing with it proves little.", perplexity, vocabulary)}
}

// isMatrix tells the weights that should not be all zeros from biases and the like, which may well be.
func isMatrix(weight *codec.Weight) bool {
	hasTwoAxes := len(weight.Shape) > 1 && weight.Shape[0] > 1 && weight.Elements() > weight.Shape[0]
	return hasTwoAxes && weight.IsFloat() && !strings.HasSuffix(weight.Name, "bias")
}

// zeroWeightsNotes names the matrices that are all zeros in the source, as an unfinished download leaves them.
func zeroWeightsNotes(rows []report.Tensor) []string {
	var names []string
	for _, row := range rows {
		if row.IsZero {
			names = append(names, row.Name)
		}
	}
	if len(names) == 0 {
		return nil
	}
	const shown = 3
	list := strings.Join(names[:min(len(names), shown)], ", ")
	if len(names) > shown {
		list += fmt.Sprintf(" and %d more", len(names)-shown)
	}
	return []string{"The source holds nothing but zeros in " + list + ". Unless that is meant, the source is damaged."}
}
