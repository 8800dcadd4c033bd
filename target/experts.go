package target

import (
	"github.com/requant-project/requant/job"
)

// checkExperts refuses an output whose packed experts transformers 5 cannot run, until
// --pack-experts asks for it. output names the format, and instead is what would load.
func (c *linearChoice) checkExperts(choice *Choice, output, instead string) error {
	switch {
	case !c.packsExperts:
		return nil
	case choice.Options.PackExperts:
		choice.note("The routed experts are packed for vLLM: transformers 5 cannot run them as " + output + ".")
		return nil
	}
	return job.Refuse("transformers 5 cannot run a mixture's experts as %s, and leaving them dense would save little: "+
		"use %s, or add --pack-experts for an output that only vLLM loads", output, instead)
}

// checkDenseExperts refuses dense experts beside compressed-tensors' packed integers. transformers 5
// looks only for packed experts there, and runs on random weights in their place.
func (c *linearChoice) checkDenseExperts(choice *Choice) error {
	switch {
	case !c.leavesExpertsDense:
		return nil
	case choice.Options.PackExperts:
		choice.note("Some routed experts stay dense, which only vLLM loads in this layout: " +
			"transformers 5 puts random weights in their place.")
		return nil
	}
	remedy := "quantize them all, use --to fp8"
	if c.origin == fromNames {
		remedy = "use --to fp8"
	}
	return job.Refuse("transformers 5 does not load dense experts in the %s layout, and would run on random weights: "+
		"%s, or add --pack-experts for an output that only vLLM loads", job.LayoutCompressedTensors, remedy)
}
