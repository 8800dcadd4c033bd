// Package llamacpp is the container that llama.cpp runs: one GGUF file with a model's weights under llama.cpp's names,
// its config and its tokenizer.
package llamacpp

import (
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/codec/format"
	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/formats/gguf"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/storage"
)

// Extension ends the name of a GGUF file.
const Extension = ".gguf"

// Container implements container.Container.
type Container struct{}

// IsSelfContained is true: llama.cpp reads nothing but the file.
func (Container) IsSelfContained() bool { return true }

// Metadata returns no files.
func (Container) Metadata(checkpoint.WeightNames, [][]safetensors.Info, string) map[string][]byte {
	return nil
}

// Check refuses a source that llama.cpp would not run as transformers does. It returns notes for the user.
func Check(source *codec.Model) (notes []string, err error) {
	if _, err := describeModel(source); err != nil {
		return nil, err
	}
	_, notes, err = describeTokenizer(source)
	return notes, err
}

// fileTypes holds llama.cpp's label for a file whose matrices have a dtype.
var fileTypes = map[safetensors.DType]uint32{safetensors.F32: 0, safetensors.F16: 1, safetensors.BF16: 32}

// Assemble renames the tensors, reorders the rows that RoPE pairs, and describes the source in the header.
func (Container) Assemble(source *codec.Model, stored []*safetensors.Tensor) ([][]byte, error) {
	d, err := describeModel(source)
	if err != nil {
		return nil, err
	}
	metadata, _, err := describeTokenizer(source)
	if err != nil {
		return nil, err
	}
	maps.Copy(metadata, d.metadata)
	var tensors []gguf.Tensor
	if divisors := ropeDivisors(d.attention); divisors != nil {
		info := safetensors.Info{Name: ropeDivisorsName, DType: safetensors.F32, Shape: []int{len(divisors)}}
		tensors = append(tensors, gguf.Tensor{Info: info, Data: [][]byte{codec.FloatBytes(divisors)}})
	}
	elements, commonest := map[safetensors.DType]int{}, safetensors.F32
	for _, unit := range stored {
		tensor := gguf.Tensor{Info: unit.Info, Data: [][]byte{unit.View()}}
		if tensor.Name = d.names[unit.Name]; tensor.Name == "" {
			continue // a buffer that loaders compute
		}
		if d.isInterleaved(tensor.Name) {
			rows := slices.Collect(slices.Chunk(unit.View(), len(unit.View())/unit.Shape[0]))
			tensor.Data = codec.InRowOrder(regroupHeads(codec.UnquantizedWeight(unit), d.attention.HeadDim, 2), rows)
		}
		tensors = append(tensors, tensor)
		elements[unit.DType] += unit.Elements()
		if elements[unit.DType] > elements[commonest] {
			commonest = unit.DType
		}
	}
	metadata["general.file_type"] = fileTypes[commonest]
	return gguf.Assemble(metadata, tensors)
}

// regroupHeads returns a view of a matrix or bias in which each head's rows are dealt out in turn from so many runs.
// Two runs interleave the halves that transformers pairs for RoPE, as llama.cpp wants. headDim/2 runs undo that.
func regroupHeads(weight *codec.Weight, headDim, runs int) *codec.Weight {
	matrix := *weight
	matrix.Shape = []int{weight.Shape[0], weight.Elements() / weight.Shape[0]}
	view, _ := matrix.ReorderRows(func(row int) int { // plain floats can always be reordered
		within := row % headDim
		return row - within + within%runs*(headDim/runs) + within/runs
	})
	view.Shape = weight.Shape
	return view
}

// Open shows a GGUF file under the names, row order and config of transformers.
func (Container) Open(ctx context.Context, store storage.Reader, _ string, files []string) (*codec.Model, error) {
	file, metadata, err := gguf.Open(ctx, store, files[0])
	if err != nil {
		return nil, err
	}
	opened, err := checkpoint.Of(ctx, store, file)
	if err != nil {
		return nil, err
	}
	translated, err := translate(opened, metadata)
	if err != nil {
		opened.Close()
		return nil, job.Refuse("%s: %w", files[0], err)
	}
	return translated, nil
}

func translate(file *checkpoint.Checkpoint, metadata gguf.Metadata) (*codec.Model, error) {
	has := func(name string) bool {
		_, found := file.Tensor(name)
		return found
	}
	d, err := readDescription(metadata, has)
	if err != nil {
		return nil, err
	}
	file.Config = d.config
	stored, err := format.Read(file)
	if err != nil {
		return nil, err
	}
	if err := takeRopeDivisors(stored, d.attention); err != nil {
		return nil, err
	}
	var weights []*codec.Weight
	for _, parameter := range d.spec.Parameters() {
		name := d.names[parameter.Name]
		weight, found := stored.Weight(name)
		if !found || !slices.Equal(weight.Shape, parameter.Shape) {
			return nil, fmt.Errorf("its metadata calls for a tensor %s of shape %v, and it has none", name, parameter.Shape)
		}
		if d.isInterleaved(name) {
			weight = regroupHeads(weight, d.attention.HeadDim, d.attention.HeadDim/2)
		}
		weights = append(weights, weight.Renamed(parameter.Name))
	}
	if spare := len(stored.Weights()) - len(weights); spare > 0 {
		return nil, fmt.Errorf("it has %d tensors that its metadata does not call for", spare)
	}
	view := stored.WithWeights(weights)
	view.IsSelfContained = true
	view.Dropped = []report.LeftOut{{Name: "tokenizer.*", Reason: "requant does not read the tokenizer of a GGUF file"}}
	return view, nil
}

// moduleNames maps the last part of a module's name in transformers to its name in llama.cpp.
var moduleNames = map[string]string{
	"embed_tokens": "token_embd", "norm": "output_norm", "lm_head": "output",
	"input_layernorm": "attn_norm", "post_attention_layernorm": "ffn_norm",
	"q_proj": "attn_q", "k_proj": "attn_k", "v_proj": "attn_v", "o_proj": "attn_output",
	"q_norm": "attn_q_norm", "k_norm": "attn_k_norm",
	"gate_proj": "ffn_gate", "up_proj": "ffn_up", "down_proj": "ffn_down",
}

// tensorNames maps the name of each of a model's parameters, and of its head even if that is tied, to llama.cpp's.
func tensorNames(spec *model.Spec) map[string]string {
	names := map[string]string{}
	for _, parameter := range append(spec.Parameters(), spec.Head()) {
		inBlocks, isInBlock := strings.CutPrefix(parameter.Name, spec.BlocksPrefix())
		path := strings.Split(inBlocks, ".")
		name := moduleNames[path[len(path)-2]] + "." + path[len(path)-1]
		if isInBlock {
			name = "blk." + path[0] + "." + name
		}
		names[parameter.Name] = name
	}
	return names
}
