package format

import (
	"bytes"
	"strings"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// NameMXFP4 is the Format of 4-bit floats with a power of two for each block of 32, and also their quant_method.
const NameMXFP4 = "mxfp4"

// gpt-oss stores each stack of experts as two tensors of U8: the codes [experts, outputs, blocks, 16], and the
// exponents [experts, outputs, blocks]. The dense stack, whose name has neither suffix, is [experts, inputs, outputs].
const (
	mxfp4Codes  = "_blocks"
	mxfp4Scales = "_scales"
)

func readMXFP4(_ quantizationConfig, settings *quantization) string {
	settings.finders = append(settings.finders, findMXFP4)
	return ""
}

func findMXFP4(codes *safetensors.Tensor, parts *claims, settings quantization) (*codec.Weight, error) {
	const blockBytes = quant.MXFP4BlockSize / 2
	if !strings.HasSuffix(codes.Name, "_proj"+mxfp4Codes) {
		return nil, nil
	}
	if codes.DType != safetensors.U8 || len(codes.Shape) != 4 || codes.Shape[3] != blockBytes || codes.Elements() == 0 {
		return nil, codec.Refuse(codes, "is %s %v, and MXFP4 codes should be U8 [experts, outputs, blocks, %d]",
			codes.DType, codes.Shape, blockBytes)
	}
	name := strings.TrimSuffix(codes.Name, mxfp4Codes)
	c := &companions{claims: parts, module: name, parts: []*safetensors.Tensor{codes}}
	scales := c.required(mxfp4Scales)
	c.expect(scales, safetensors.U8, codes.Shape[:3]...)
	if c.err != nil {
		return nil, c.err
	}
	rows, blocks := codes.Shape[1], codes.Shape[2]
	experts := make([]*codec.Weight, codes.Shape[0])
	for i := range experts {
		experts[i] = &codec.Weight{
			Name: name, Shape: []int{rows, blocks * quant.MXFP4BlockSize}, DType: settings.dtype, Format: NameMXFP4,
			Parts:   []*safetensors.Tensor{codes.Rows(i*rows*blocks, rows*blocks), scales.Rows(i*rows, rows)},
			Storage: mxfp4Storage{expert: i},
		}
	}
	stack, _ := codec.Stack(name, experts) // they are all alike
	return stack.Transposed(), nil
}

// mxfp4Storage is one expert's matrix, whose second part is its exponents.
type mxfp4Storage struct{ expert int }

func (mxfp4Storage) Traits() codec.Traits {
	return codec.Traits{Bits: 4, Limits: fourBitLimits, Method: NameMXFP4}
}

func (s mxfp4Storage) load(w *codec.Weight, rounding tensor.DType) (*quant.MXFP4, error) {
	scales := w.Parts[1]
	exponents := scales.Data()
	if bad := bytes.IndexByte(exponents, quant.E8M0NaN); bad >= 0 {
		position := []int{s.expert, bad / scales.Shape[1], bad % scales.Shape[1]}
		return nil, codec.Refuse(scales, "holds 255 at %v, which stands for NaN: the file is damaged", position)
	}
	return &quant.MXFP4{Dims: w.Shape, Rounding: rounding, Codes: w.Codes(), Exponents: exponents}, nil
}

func (s mxfp4Storage) Packed(w *codec.Weight) (tensor.Packed, error) { return s.load(w, w.DType) }

func (s mxfp4Storage) Decoder(w *codec.Weight) (codec.Decoder, error) {
	codes, err := s.load(w, tensor.F32)
	return mxfp4Decoder{codes}, err
}

type mxfp4Decoder struct{ *quant.MXFP4 }

func (d mxfp4Decoder) Decode(k quant.Kernels, dst []float32, first int) { d.DecodeWith(k, dst, first) }
