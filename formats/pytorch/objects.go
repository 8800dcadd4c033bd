package pytorch

import (
	"fmt"
	"math"
	"slices"

	"github.com/requant-project/requant/formats/safetensors"
)

// global is the name of a Python class, function or dtype.
type global string

// The constructors of a state dict.
const (
	orderedDict               global = "collections.OrderedDict"
	rebuildTensorV2           global = "torch._utils._rebuild_tensor_v2"
	rebuildTensorV3           global = "torch._utils._rebuild_tensor_v3"
	rebuildParameter          global = "torch._utils._rebuild_parameter"
	rebuildParameterWithState global = "torch._utils._rebuild_parameter_with_state"
	// rebuildFromType wraps a tensor that has Python attributes, and names its class.
	rebuildFromType global = "torch._tensor._rebuild_from_type_v2"
	tensorClass     global = "torch.Tensor"
)

var constructors = []global{
	orderedDict, rebuildTensorV2, rebuildTensorV3, rebuildParameter, rebuildParameterWithState,
	rebuildFromType, tensorClass,
}

var storageClasses = map[global]safetensors.DType{
	"torch.DoubleStorage": safetensors.F64, "torch.FloatStorage": safetensors.F32, "torch.HalfStorage": safetensors.F16,
	"torch.BFloat16Storage": safetensors.BF16, "torch.ComplexFloatStorage": safetensors.C64,
	"torch.LongStorage": safetensors.I64, "torch.IntStorage": safetensors.I32, "torch.ShortStorage": safetensors.I16,
	"torch.CharStorage": safetensors.I8, "torch.ByteStorage": safetensors.U8, "torch.BoolStorage": safetensors.Bool,
	"torch.storage.UntypedStorage": safetensors.U8,
}

// untypedDTypes are those that have no storage class, so that each tensor names its own.
var untypedDTypes = map[global]safetensors.DType{
	"torch.float8_e4m3fn": safetensors.F8E4M3, "torch.float8_e4m3fnuz": safetensors.F8E4M3FNUZ,
	"torch.float8_e5m2": safetensors.F8E5M2, "torch.float8_e5m2fnuz": safetensors.F8E5M2FNUZ,
	"torch.float8_e8m0fnu": safetensors.F8E8M0,
	"torch.uint16":         safetensors.U16, "torch.uint32": safetensors.U32, "torch.uint64": safetensors.U64,
}

// buffer is what PyTorch calls a storage: a run of the file's bytes that any number of tensors view.
type buffer struct {
	dtype    safetensors.DType
	elements int
	// offset is where its bytes start in the file. It is 0 until they have been found.
	offset int64
}

func (s *buffer) bytes() int64 { return int64(s.elements) * int64(s.dtype.Bits()/8) }

// tensor is a view of a storage. Its offset and strides count elements.
type tensor struct {
	storage        *buffer
	dtype          safetensors.DType
	offset         int
	shape, strides []int
}

// global refuses a name that a state dict of plain tensors has no use for.
func (u *unpickler) global(name string) global {
	known := global(name)
	if !slices.Contains(constructors, known) && storageClasses[known] == "" && untypedDTypes[known] == "" {
		u.fail(fmt.Errorf("the pickle refers to %.200q, and requant reads only plain tensors and runs no code from a file; "+
			"if you trust this one, load the model in Python and call save_pretrained() on a new folder", name))
	}
	return known
}

// storage resolves a persistent id: "storage", its class, key, device and length and, in the legacy format, None.
func (u *unpickler) storage(id []any) *buffer {
	described := buffer{dtype: storageClasses[as[global](u, id[1])], elements: as[int](u, id[4])}
	key := as[string](u, id[2])
	isWhole := len(id) == 5 || id[5] == nil
	u.require(id[0] == "storage" && described.dtype != "" && isWhole, "an unknown kind of storage")
	u.require(described.elements >= 0 && described.elements <= math.MaxInt/8, "a storage of an impossible length")
	if u.storages[key] == nil {
		u.storages[key] = &described
	}
	u.require(*u.storages[key] == described, "two descriptions of one storage")
	return u.storages[key]
}

// construct returns the value that a call would build.
func (u *unpickler) construct(function global, arguments []any) any {
	wrapsTensor := len(arguments) == 4 && arguments[1] == tensorClass
	if function == rebuildFromType && u.require(wrapsTensor, "a subclass of Tensor") {
		function, arguments = as[global](u, arguments[0]), u.items(arguments[2], 0)
	}
	switch {
	case function == orderedDict && len(arguments) == 0:
		return &dict{}
	case function == orderedDict && len(arguments) == 1:
		return u.dictOfPairs(u.items(arguments[0], 0))
	case (function == rebuildParameter || function == rebuildParameterWithState) && len(arguments) > 0:
		return as[*tensor](u, arguments[0])
	case function == rebuildTensorV2 && len(arguments) == 6:
		return u.tensor(arguments, "")
	case function == rebuildTensorV3 && len(arguments) == 7:
		dtype := untypedDTypes[as[global](u, arguments[6])]
		u.require(dtype != "", "an unknown dtype")
		return u.tensor(arguments, dtype)
	}
	// A further argument marks a tensor as negated or conjugated.
	u.fail(fmt.Errorf("the pickle calls %s with %d arguments, which describes no plain tensor", function, len(arguments)))
	return nil
}

// dictOfPairs reads an OrderedDict as Python 2 pickled it.
func (u *unpickler) dictOfPairs(pairs []any) *dict {
	u.spend(len(pairs))
	result := &dict{}
	for _, pair := range pairs {
		result.items = append(result.items, u.items(pair, 2)[:2]...)
	}
	return result
}

// tensor takes a storage, an offset, a shape and strides. Without a dtype, the tensor has its storage's.
func (u *unpickler) tensor(arguments []any, dtype safetensors.DType) *tensor {
	view := &tensor{storage: as[*buffer](u, arguments[0]), dtype: dtype, offset: as[int](u, arguments[1])}
	view.shape = u.integers(arguments[2])
	view.strides = u.integers(arguments[3])
	if dtype == "" && view.storage != nil {
		view.dtype = view.storage.dtype
	}
	return view
}

func (u *unpickler) integers(value any) []int {
	items := u.items(value, 0)
	u.spend(len(items))
	values := make([]int, len(items))
	for i, item := range items {
		values[i] = as[int](u, item)
	}
	return values
}
