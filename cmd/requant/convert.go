package main

import (
	"slices"

	"github.com/spf13/cobra"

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
	return a.submitting(command, &request)
}

func (a *app) validateCommand() *cobra.Command {
	var request job.Validate
	command := &cobra.Command{
		Use:   "validate SOURCE CANDIDATE",
		Short: "Judge a converted checkpoint, ours or another tool's, against its source",
		Args:  arguments("SOURCE", "CANDIDATE"),
	}
	return a.submitting(command, &request)
}

// submitting makes a command fill in a request from its arguments and flags, and run it.
func (a *app) submitting(command *cobra.Command, request job.Request) *cobra.Command {
	addFlags(command, request.Options())
	detach := command.Flags().Bool("detach", false,
		"submit the job, print its id and return; needs requant serve or a cluster")
	command.RunE = func(command *cobra.Command, args []string) error {
		for i, argument := range request.Arguments() {
			*argument.Field.(*string) = args[i]
		}
		options := slices.Concat(request.Arguments(), request.Options())
		if err := finishFlags(command, request, options); err != nil {
			return err
		}
		if err := request.Normalize(); err != nil {
			return err
		}
		var hubNames []string
		for _, option := range options {
			if option.MayBeHub {
				hubNames = append(hubNames, *option.Field.(*string))
			}
		}
		return source.ExplainFailure(a.runJob(command.Context(), request, *detach), hubNames...)
	}
	return command
}
