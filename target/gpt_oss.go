package target

import (
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/format"
	"github.com/requant-project/requant/job"
)

// Loaders take gpt-oss's dense experts only when they are fused. Of the formats that requant writes, transformers
// loads its experts in none, and vLLM only as symmetric 4-bit integers in compressed-tensors, a matrix for each expert.

// gptOSSServing says when vLLM computes the packed experts rightly.
const gptOSSServing = "serve it with --moe-backend humming or emulation, " +
	"since the Triton kernel that vLLM may choose by itself leaves out the experts' biases"

// checkPackedGPTOSS refuses all but the one way in which experts can be packed.
func checkPackedGPTOSS(r Request, experts []*codec.Weight) error {
	const keepDense = "add --skip experts to quantize only the attention"
	switch {
	case r.Options.To != job.ToAWQ || r.Options.Layout == job.LayoutGEMM:
		return job.Refuse("neither transformers nor vLLM runs gpt-oss's experts in this format: %s, or use "+
			"--to awq --pack-experts in the %s layout, which only vLLM loads", keepDense, job.LayoutCompressedTensors)
	case slices.ContainsFunc(r.Source.Weights(), format.IsInt4):
		return job.Refuse("it holds 4-bit integers already, and gpt-oss's experts cannot be repacked: " +
			"convert the original model, or " + keepDense)
	case !r.Options.PackExperts:
		return job.Refuse("transformers 5 cannot load gpt-oss's experts as 4-bit integers: %s, "+
			"or --pack-experts for an output that only vLLM loads (%s)", keepDense, gptOSSServing)
	}
	if i := slices.IndexFunc(experts, func(w *codec.Weight) bool { return r.Skipped[w.Name] }); i >= 0 {
		return job.Refuse("--skip matches %s, but gpt-oss's experts stay dense only a block at a time: use --skip %s",
			experts[i].Name, expertsModule(experts[i].Name))
	}
	return nil
}
