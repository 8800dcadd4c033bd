package codec

import (
	"slices"

	"github.com/requant-project/requant/formats/safetensors"
)

// Int4Packer is a Packer of 4-bit integers, which can also take over another layout's.
type Int4Packer interface {
	Packer
	NewRepacker(w *Weight) (*Repacker, error)
}

// SymmetricInt4 is the compressed-tensors layout with every zero point at 8, so that none is stored.
type SymmetricInt4 struct{ Int4 }

// zerosPart is the place of the zero points among an Int4's Tensors.
const zerosPart = 2

// Tensors implements Encoding.
func (e SymmetricInt4) Tensors(w *Weight) []safetensors.Info {
	return slices.Delete(e.Int4.Tensors(w), zerosPart, zerosPart+1)
}

// Pack implements Packer.
func (e SymmetricInt4) Pack(w *Weight, codes []byte, scales []float32, zeros []byte) [][]byte {
	return slices.Delete(e.Int4.Pack(w, codes, scales, zeros), zerosPart, zerosPart+1)
}

// NewRepacker implements Int4Packer. It refuses a weight that does need its zero points.
func (e SymmetricInt4) NewRepacker(w *Weight) (*Repacker, error) {
	repacker, err := e.Int4.NewRepacker(w)
	if err != nil {
		return nil, err
	}
	if !repacker.isSymmetric {
		return nil, w.Refuse("has zero points other than %d, although the config says that it is symmetric", symmetricZero)
	}
	repacker.Tables = slices.Delete(repacker.Tables, zerosPart-1, zerosPart)
	return repacker, nil
}

// Config is the quantization_config of a model in which the given modules stay dense.
func (e SymmetricInt4) Config(dense []string) any {
	return compressedTensorsConfig("pack-quantized", dense, map[string]any{
		"weights": map[string]any{"num_bits": 4, "type": "int", "symmetric": true, "strategy": "group", "group_size": e.GroupSize},
	})
}
