package main

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"

	"github.com/requant-project/requant/codec/reader"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/pipeline/validate/forward"
	"github.com/requant-project/requant/pipeline/validate/gradient"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/tensor"
)

func (p *probe) logits() (any, error) {
	stored, err := p.open(p.args[0])
	windows, windowsErr := readWindows(p.args[1])
	if err := cmp.Or(err, windowsErr); err != nil {
		return nil, err
	}
	hidden, err := stored.Run(context.Background(), windows...)
	if err != nil {
		return nil, err
	}
	return struct{}{}, stored.WithHead(func(head *model.Head) error {
		return save(p.args[2], model.Tensors{"logits": head.Forward(hidden)})
	})
}

func (p *probe) gradients() (any, error) {
	stored, err := p.open(p.args[0])
	windows, windowsErr := readWindows(p.args[1])
	if err := cmp.Or(err, windowsErr); err != nil {
		return nil, err
	}
	variables, err := stored.Variables()
	if err != nil {
		return nil, err
	}
	predicted := len(windows[0]) - 1
	tokens := tensor.FromSlice(p.dev, slices.Concat(windows...), len(windows), predicted+1)
	loss := stored.Logits(variables, tokens).Narrow(1, 0, predicted).CrossEntropy(tokens.Narrow(1, 1, predicted))
	loss.Backward()
	return map[string]float64{"loss": loss.Item()}, save(p.args[2], variables.Gradients())
}

func (p *probe) compare() (any, error) {
	pair, windows, err := p.pair()
	if err != nil {
		return nil, err
	}
	return forward.Compare(context.Background(), pair, windows, nil)
}

func (p *probe) check() (any, error) {
	pair, windows, err := p.pair()
	if err != nil {
		return nil, err
	}
	return gradient.Check(context.Background(), pair, windows[0], p.seed, nil)
}

func (p *probe) pair() (pair [2]*model.Stored, windows [][]int32, err error) {
	source, sourceErr := reader.OpenPath(context.Background(), storage.Any{}, p.args[0])
	candidate, candidateErr := reader.OpenPath(context.Background(), storage.Any{}, p.args[1])
	windows, err = readWindows(p.args[2])
	if err = cmp.Or(sourceErr, candidateErr, err); err == nil {
		pair, err = model.OpenPair(p.dev, source, candidate)
	}
	return pair, windows, err
}

func readWindows(path string) (windows [][]int32, err error) {
	text, err := os.ReadFile(path)
	if err != nil {
		return nil, err
	}
	if err := json.Unmarshal(text, &windows); err != nil || len(windows) == 0 {
		return nil, fmt.Errorf("%s is not a list of windows of token ids", path)
	}
	return windows, nil
}

func save(path string, tensors model.Tensors) error {
	var infos []safetensors.Info
	for name, t := range tensors {
		infos = append(infos, safetensors.Info{Name: name, DType: safetensors.F32, Shape: t.Shape()})
	}
	file, err := os.Create(path)
	if err != nil {
		return err
	}
	err = safetensors.Write(file, infos, func(info safetensors.Info) []byte {
		data := make([]byte, info.Bytes())
		quant.Fast.Narrow(data, tensors[info.Name].Float32s(), tensor.F32)
		return data
	})
	return errors.Join(err, file.Close())
}
