package main

import (
	"github.com/spf13/cobra"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/job"
)

type inspection struct {
	report.Checkpoint
	ModelType     string              `json:"model_type,omitempty"`
	BitsPerWeight float64             `json:"bits_per_weight"`
	Shards        int                 `json:"shards"`
	Formats       []codec.FormatShare `json:"formats"`
	Tensors       []inspectedTensor   `json:"tensors"`
}

type inspectedTensor struct {
	Name   string `json:"name"`
	Format string `json:"format"`
	Shape  []int  `json:"shape"`
	Bytes  int64  `json:"bytes"`
}

func (a *app) inspectCommand() *cobra.Command {
	command := &cobra.Command{
		Use:   "inspect SOURCE",
		Short: "Show a checkpoint's formats, tensors and bits per weight",
		Long:  "Show a checkpoint's formats, tensors and bits per weight.\n\n" + sourceHelp,
		Args:  arguments("SOURCE"),
	}
	listTensors := command.Flags().Bool("tensors", false, "list every tensor")
	command.RunE = func(command *cobra.Command, args []string) error {
		location, model, err := opener.Peek(printWaits(command.Context()), args[0])
		if err != nil {
			return err
		}
		defer model.Close()
		found := inspection{Checkpoint: model.Summary(location.Name), Formats: model.Formats()}
		found.Shards = len(model.Checkpoint.Shards())
		found.BitsPerWeight = found.Checkpoint.BitsPerWeight()
		if _, err := model.Checkpoint.Config.Get("model_type", &found.ModelType); err != nil {
			return err
		}
		for _, weight := range model.Weights() {
			found.Tensors = append(found.Tensors, inspectedTensor{
				weight.Name, weight.Format, weight.Shape, weight.Bytes(),
			})
		}
		return a.print(found, func() { printInspection(found, *listTensors) })
	}
	return command
}

func printInspection(found inspection, listTensors bool) {
	t := newTable()
	defer t.Flush()
	name := found.Name
	if found.ModelType != "" {
		name += " (" + found.ModelType + ")"
	}
	t.row("%s: %s parameters, %v in %s, %.2f bits per weight\n",
		name, formatCount(found.Parameters), job.ByteSize(found.Bytes), plural(found.Shards, "shard"),
		found.BitsPerWeight)
	t.row("FORMAT\tTENSORS\tPARAMETERS\tSIZE\tBITS PER WEIGHT")
	for _, share := range found.Formats {
		bits := report.Checkpoint{Parameters: share.Parameters, Bytes: share.Bytes}.BitsPerWeight()
		parameters := formatCount(share.Parameters)
		t.row("%s\t%d\t%s\t%v\t%.2f", share.Format, share.Tensors, parameters, job.ByteSize(share.Bytes), bits)
	}
	if listTensors {
		t.row("\nTENSOR\tFORMAT\tSHAPE\tSIZE")
		for _, tensor := range found.Tensors {
			t.row("%s\t%s\t%v\t%v", tensor.Name, tensor.Format, tensor.Shape, job.ByteSize(tensor.Bytes))
		}
	}
}
