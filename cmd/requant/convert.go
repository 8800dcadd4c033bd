package main

import (
	"cmp"
	"context"

	"github.com/spf13/cobra"

	"github.com/requant-project/requant/client"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/source"
)

const sourceHelp = "SOURCE is a folder, a file of weights, a Hub name (ORG/NAME[@REVISION]) or an s3:// URL."

func (a *app) convertCommand() *cobra.Command {
	var request job.Convert
	command := &cobra.Command{
		Use:   "convert SOURCE OUTPUT --to FORMAT",
		Short: "Convert a checkpoint, validate the result, and publish it if it passes",
		Long: "Convert a checkpoint, validate the result, and publish it if it passes.\n\n" + sourceHelp + "\n" +
			"OUTPUT appears only when all of it has passed. After an interruption, the same command resumes.",
		Example: "  requant convert HuggingFaceTB/SmolLM2-135M-Instruct out --to nf4\n" +
			"  requant convert ./model ./model-awq --to awq --calibration chats.jsonl",
		Args: arguments("SOURCE", "OUTPUT"),
	}
	addFlags(command, request.Options())
	detach := addDetachFlag(command)
	command.RunE = func(command *cobra.Command, args []string) error {
		request.Source, request.Output = args[0], args[1]
		if err := finishConvertFlags(command, &request); err != nil {
			return err
		}
		if err := cmp.Or(makeAbsolute(true, &request.Source), makeAbsolute(false, &request.Output)); err != nil {
			return err
		}
		if err := request.Normalize(); err != nil {
			return err
		}
		submit := func(ctx context.Context, jobs *client.Client) (client.Ref, bool, error) {
			return jobs.Convert(ctx, request)
		}
		err := a.runJob(command.Context(), request.Device, *detach, submit)
		return source.ExplainFailure(err, request.Source, request.Calibration)
	}
	return command
}

func (a *app) validateCommand() *cobra.Command {
	var request job.Validate
	command := &cobra.Command{
		Use:   "validate SOURCE CANDIDATE",
		Short: "Judge a converted checkpoint, ours or another tool's, against its source",
		Args:  arguments("SOURCE", "CANDIDATE"),
	}
	addFlags(command, request.Options())
	detach := addDetachFlag(command)
	command.RunE = func(command *cobra.Command, args []string) error {
		request.Source, request.Candidate = args[0], args[1]
		if err := finishFlags(command, request.Options()); err != nil {
			return err
		}
		if err := cmp.Or(makeAbsolute(true, &request.Source), makeAbsolute(true, &request.Candidate)); err != nil {
			return err
		}
		if err := request.Normalize(); err != nil {
			return err
		}
		submit := func(ctx context.Context, jobs *client.Client) (client.Ref, bool, error) {
			return jobs.Validate(ctx, request)
		}
		err := a.runJob(command.Context(), request.Device, *detach, submit)
		return source.ExplainFailure(err, request.Source, request.Candidate)
	}
	return command
}

func addDetachFlag(command *cobra.Command) *bool {
	return command.Flags().Bool("detach", false,
		"submit the job, print its id and return; needs requant serve or a cluster")
}
