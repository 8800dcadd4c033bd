package target

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/format"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/target/loading"
)

// awqTarget stores linear layers as 4-bit integers, in the layout of compressed-tensors or of AutoAWQ's GEMM.
// It calibrates them, unless the source holds such integers already.
type awqTarget struct{ linearTarget }

func (awqTarget) Format(options job.Encoding, symmetric bool) codec.Format {
	return format.Int4{Layout: options.Layout, GroupSize: options.GroupSize, Symmetric: symmetric}
}

// variants are smaller groups, and then 8 bits. Only compressed-tensors gives layers schemes of their own.
func (awqTarget) variants(options job.Encoding, symmetric bool) (variants []Variant) {
	if options.Layout != job.LayoutCompressedTensors {
		return nil
	}
	for _, size := range groupSizes {
		if layout := (format.Int4{Layout: options.Layout, GroupSize: size, Symmetric: symmetric}); size < options.GroupSize {
			variants = append(variants, Variant{
				Name: fmt.Sprint("int4-g", size), Format: layout, Bits: 4, GroupSize: size, scheme: int4Scheme(layout),
			})
		}
	}
	return append(variants, Variant{Name: job.ToInt8, Format: format.Int8{}, Bits: 8, scheme: int8Scheme()})
}

func int4Scheme(layout format.Int4) map[string]any {
	return map[string]any{
		"num_bits": 4, "type": "int", "symmetric": layout.Symmetric, "strategy": "group", "group_size": layout.GroupSize,
	}
}

func (awqTarget) Choose(r Request) (*Choice, error) {
	r.Options.Layout = cmp.Or(r.Options.Layout, job.LayoutCompressedTensors)
	if slices.ContainsFunc(r.Source.Weights(), format.IsInt4) {
		return chooseRepacking(r)
	}
	spec, err := calibratable(r, "AWQ", "--to nf4 and fp8 do not")
	if err != nil {
		return nil, err
	}
	linears, err := chooseLinears(r)
	if err != nil {
		return nil, err
	}
	layout, notes, err := chooseGroups(linears.weights, r.Options)
	if err != nil {
		return nil, err
	}
	choice := linears.newChoice(r)
	choice.note(notes...)
	choice.note(linears.tensorParallelNote(spec, func(part model.Linear) bool {
		return part.Inputs%layout.GroupSize == 0 && part.Outputs%8 == 0
	}))
	layout.Symmetric = linears.packsExperts && layout.Layout == job.LayoutCompressedTensors
	if err := linears.describeInt4(choice, layout); err != nil {
		return nil, err
	}
	choice.Blocks, choice.BlockOf = spec.Layers, blockWeights(r.Source, spec, linears.addVariants(choice, r.VariantOf))
	if layout.Symmetric {
		loader := "transformers 5"
		if loading.IsGPTOSS(r.Source) {
			loader = "vLLM"
		}
		choice.note("The groups are symmetric, because " + loader + " fails to load experts that have zero points.")
		return choice, nil
	}
	return choice, linears.checkExperts(choice, "AWQ GEMM", "--layout "+job.LayoutCompressedTensors)
}

// CanMixExperts reports whether some blocks' routed experts may stay dense while others' are packed.
// transformers 5 loads no such model, and vLLM loads one only as 4-bit integers.
func CanMixExperts(options job.Encoding) bool { return options.PackExperts && options.To == job.ToAWQ }

// describeInt4 records a layout in a choice and its quantization_config, or refuses one that loaders would misread.
func (c *linearChoice) describeInt4(choice *Choice, layout format.Int4) error {
	choice.Options.GroupSize, choice.Symmetric = layout.GroupSize, layout.Symmetric
	if layout.Layout == job.LayoutCompressedTensors {
		choice.Quantization = c.compressedConfig("pack-quantized", map[string]any{"weights": int4Scheme(layout)})
		return c.checkDenseExperts(choice)
	}
	dense, err := c.dense.notConverted()
	choice.Quantization = map[string]any{
		"quant_method": "awq", "bits": 4, "group_size": layout.GroupSize, "zero_point": true, "version": "gemm",
		"modules_to_not_convert": dense,
	}
	return err
}

// groupSizes are those that loaders take, largest first.
var groupSizes = []int{128, 64, 32}

// chooseGroups takes the requested group size, or else the largest that fits every weight.
func chooseGroups(weights []*codec.Weight, encoding job.Encoding) (layout format.Int4, notes []string, err error) {
	misfit := func(size int) *codec.Weight {
		layout = format.Int4{Layout: encoding.Layout, GroupSize: size}
		if i := slices.IndexFunc(weights, func(w *codec.Weight) bool { return !layout.Fits(w.Shape) }); i >= 0 {
			return weights[i]
		}
		return nil
	}
	fitting := slices.IndexFunc(groupSizes, func(size int) bool { return misfit(size) == nil })
	if fitting > 0 && encoding.GroupSize == 0 {
		widest := misfit(groupSizes[0])
		notes = append(notes, fmt.Sprintf("%d does not divide the %d inputs of %s, so groups hold %d weights.",
			groupSizes[0], widest.Shape[1], widest.Name, groupSizes[fitting]))
	}
	size := groupSizes[len(groupSizes)-1]
	if fitting >= 0 {
		size = groupSizes[fitting]
	}
	weight := misfit(cmp.Or(encoding.GroupSize, size))
	if weight == nil {
		return layout, notes, nil
	}
	remedy := "--skip " + strings.TrimSuffix(weight.Name, codec.WeightSuffix) + " keeps it dense"
	if fitting >= 0 {
		remedy = fmt.Sprintf("--group-size %d fits", size)
	}
	return layout, nil, weight.Refuse("has shape %v, which the %s layout cannot store in groups of %d; %s",
		weight.Shape, layout.Layout, layout.GroupSize, remedy)
}
