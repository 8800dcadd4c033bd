// Package model runs Llama-family decoders: Llama, Mistral, Qwen2, Qwen3, Mixtral, Qwen3-MoE and
// DeepSeek-V3. There is one decoder, and a family is a short file that picks among its parts.
//
// A Config says what a checkpoint computes and which weights it needs. Blocks and the Head are
// built from any source of Weights, so one forward pass serves frozen checkpoints, packed or not,
// and training. A Stored model lends a checkpoint to a device one block at a time.
package model
