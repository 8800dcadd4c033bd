// Package model runs the decoder of a checkpoint. Its folder parts holds what decoders are made of, and its
// folder families turns each model_type's config into a Spec of those parts.
//
// A Spec says what a checkpoint computes and which weights it needs. Blocks are built from any source of Weights,
// so one forward pass serves frozen checkpoints, packed or not, and training. A Stored model loads a checkpoint
// onto a device one block at a time.
package model

import (
	"github.com/requant-project/requant/model/families"
	"github.com/requant-project/requant/model/parts"
)

// Code that runs any model needs only these names, which package parts documents.
type (
	Spec      = parts.Spec
	Config    = parts.Config
	RoPE      = parts.RoPE
	Parameter = parts.Parameter
	Linear    = parts.Linear
	Role      = parts.Role
	Norm      = parts.Norm
	Mapping   = parts.Mapping
	Weights   = parts.Weights
	Tensors   = parts.Tensors
	Layer     = parts.Layer
	LayerFunc = parts.LayerFunc
	Block     = parts.Block
	Residual  = parts.Residual
	Head      = parts.Head
)

// The roles of a Linear, the Expert of a Mapping that all tokens reach, and the usual names of two weights.
const (
	Plain, Router, Routed   = parts.Plain, parts.Router, parts.Routed
	AllTokens               = parts.AllTokens
	EmbeddingName, HeadName = parts.EmbeddingName, parts.HeadName
)

// ErrUnsupported marks a model that may be sound, but whose mathematics is not implemented.
var ErrUnsupported = families.ErrUnsupported

// FusedModule names the module that vLLM merges a linear one into, or gives "".
func FusedModule(module string) string { return parts.FusedModule(module) }
