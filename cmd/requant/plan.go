package main

import (
	"slices"

	"github.com/spf13/cobra"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/preview"
	"github.com/requant-project/requant/pipeline/source"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/worker"
)

// opener reads any path or URL that the user may read: it is not confined by --allow.
var opener = source.Opener{Store: storage.Any{}}

func ignoreProgress(int64, int64) {}

func (a *app) planCommand() *cobra.Command {
	var request job.Convert
	command := &cobra.Command{
		Use:   "plan SOURCE --to FORMAT",
		Short: "Say what a conversion would do: sizes, memory, disk, time and refusals",
		Long:  "Say what a conversion would do, from headers and config alone.\n\n" + sourceHelp,
		Args:  arguments("SOURCE"),
	}
	addFlags(command, slices.Concat(request.Encoding.Options(), request.FileChoice.Options(), request.Checks.Options()))
	command.RunE = func(command *cobra.Command, args []string) error {
		request.Source = args[0]
		if err := finishFlags(command, &request, request.Options()); err != nil {
			return err
		}
		if err := request.Encoding.Normalize(); err != nil {
			return err
		}
		if err := request.Checks.Normalize(); err != nil {
			return err
		}
		device, err := worker.DescribeDevice(request.Device)
		if err != nil {
			return err
		}
		planned, err := preview.New(printWaits(command.Context()), opener, request, device, ignoreProgress)
		if err != nil {
			return err
		}
		return a.print(planned, func() { printPlan(planned) })
	}
	return command
}

func printPlan(p *preview.Preview) {
	t := newTable()
	defer t.Flush()
	t.row("Source\t%s: %s parameters, %v, %s",
		p.Source, formatCount(p.Parameters), job.ByteSize(p.SourceBytes), p.SourceFormat)
	t.row("Output\t%v of %s in %s, %.2f bits per weight",
		job.ByteSize(p.OutputBytes), p.To, plural(p.Shards, "shard"), p.BitsPerWeight)
	if p.LargestOutputBytes > 0 {
		t.row("Target\tthe search may keep up to half of the weights dense, for %s", describeSize(p.Overview))
	}
	t.row("Tensors\t%d converted, %d copied", p.Converted, p.Copied)
	for _, group := range p.Dense() {
		t.row("Not %s\t%s, such as %s, which %s", p.To, plural(group.Count, "tensor"), group.Example, group.Reason)
	}
	t.row("Files\t%d copied", len(p.Files))
	if len(p.LeftOut) > 0 {
		t.row("Left out\t%s", describeLeftOut(p.LeftOut, len(p.LeftOut)))
	}
	if p.ForwardSkipped == "" {
		t.row("Validation\tevery weight, a forward pass and a gradient check")
	} else {
		t.row("Validation\tonly the weights; no forward pass: %s", p.ForwardSkipped)
	}
	t.row("Device\t%s", p.Device.Name)
	t.row("Needs\t%v of disk, about %v of memory, about %s",
		job.ByteSize(p.DiskBytes), job.ByteSize(p.MemoryBytes), formatSeconds(p.Seconds))
	for _, note := range append(p.Notes, p.Device.Hint) {
		if note != "" {
			t.row("Note: %s", note)
		}
	}
}
