package target

import (
	"errors"
	"fmt"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/target/architecture"
)

// origin is what tells a model's linear layers from its other matrices.
type origin int

const (
	// fromSpec is for the families that requant runs.
	fromSpec origin = iota
	// fromTable is for the other architectures of transformers.
	fromTable
	// fromNames is for models that bring their own code.
	fromNames
)

// layers are the linear layers of a model's blocks.
type layers struct {
	origin  origin
	linears []model.Linear
	// isPlainDecoder says that requant runs the model, and that no tower is beside it.
	isPlainDecoder bool
	// reasons holds, by weight name, why a linear layer stays dense.
	reasons map[string]string
	// arch gives the modules' names in transformers. It is nil for a model type that transformers lacks.
	arch  *architecture.Architecture
	notes []string
}

const reasonRouter = "is a router, and rounding it would change the choice of experts"

var denseReasons = map[architecture.Kind]string{
	architecture.Router:   reasonRouter,
	architecture.Tower:    "is in a tower, such as a vision encoder",
	architecture.Tied:     "is tied to another weight",
	architecture.Float32:  "is in _keep_in_fp32_modules, which transformers does not quantize",
	architecture.Read:     "is read directly by the model's code, which expects floats",
	architecture.Subclass: "is in a subclass of nn.Linear, which transformers does not quantize",
}

// findLayers lists Conv1D layers only for a target that takes them.
func findLayers(r Request, takesConv1D bool) (layers, error) {
	config := r.Source.Checkpoint.Config
	if config == nil {
		return layers{}, job.Refuse("there is no config.json, without which nothing can load a quantized model: " +
			"put one beside a file named model.safetensors, or use " + anyCast)
	}
	found := layers{reasons: map[string]string{}, arch: architecture.Of(config)}
	spec, err := r.Spec()
	switch {
	case err == nil:
		found.linears, found.isPlainDecoder = spec.AllLinears(), !spec.Wrapped
		return found, nil
	case !errors.Is(err, model.ErrUnsupported):
		return found, err
	case found.arch != nil:
		found.origin = fromTable
		return found, found.addFromTable(r.Source, takesConv1D)
	}
	notKnown := fmt.Sprintf("requant does not know this architecture (%v)", err)
	found.origin, found.notes = fromNames, []string{notKnown + ", so linear layers were identified by name."}
	found.linears, err = linearsByName(r.Source, r.Skipped, notKnown)
	return found, err
}

// locate gives the zero Location for a model type that transformers lacks.
func (l *layers) locate(weight *codec.Weight) architecture.Location {
	if l.arch == nil {
		return architecture.Location{}
	}
	return l.arch.Locate(weight.Name)
}

func isMatrix(weight *codec.Weight) bool {
	isFilled := weight.IsFloat() && weight.Elements() > 0
	return isFilled && len(weight.Shape) == 2 && strings.HasSuffix(weight.Name, codec.WeightSuffix)
}

// addFromTable refuses a model that has no layer to quantize.
func (l *layers) addFromTable(source *codec.Model, takesConv1D bool) error {
	var example *codec.Weight
	for _, weight := range source.Weights() {
		if !isMatrix(weight) {
			continue
		}
		location := l.locate(weight)
		linear := model.Linear{Module: strings.TrimSuffix(weight.Name, codec.WeightSuffix)}
		switch kind := location.Kind; {
		case kind.IsExperts() && location.IsStacked:
			linear.Role = model.Routed
		case !kind.IsLinear() || kind == architecture.Head:
			continue
		case denseReasons[kind] != "":
			l.reasons[weight.Name] = denseReasons[kind]
		case location.IsRegrouped:
			l.reasons[weight.Name] = "is split or joined as transformers loads it, which it cannot do to codes"
		case kind == architecture.Conv1D && !takesConv1D:
			l.reasons[weight.Name] = "is in a Conv1D module, which transformers quantizes only as NF4"
		}
		// Experts that are plain modules in transformers are no fused module in vLLM.
		if linear.Role == model.Routed || !strings.Contains(linear.Module, ".experts.") {
			linear.Fused = model.FusedModule(linear.Module)
		}
		l.linears = append(l.linears, linear)
		if example == nil || l.locate(example).Kind == architecture.Tower {
			example = weight
		}
	}
	if len(l.reasons) < len(l.linears) {
		return nil
	}
	if example == nil {
		return job.Refuse("transformers loads none of these tensors into a linear layer of a block of %s, "+
			"so there is nothing to quantize: use %s", l.arch.Type, anyCast)
	}
	instead := anyCast
	if l.locate(example).Kind == architecture.Conv1D {
		instead = "--to nf4"
	}
	return job.Refuse("no layer of %s can be quantized; for example, %s %s: use %s",
		l.arch.Type, example.Name, l.reasons[example.Name], instead)
}
