package main

import (
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/source"
	"github.com/requant-project/requant/storage"
)

// addFlags gives each option a flag that writes to its field. After parsing, call finishFlags.
// A flag that is not given leaves its field empty, and the request's Normalize fills in the default.
func addFlags(command *cobra.Command, options []job.Option) {
	flags := command.Flags()
	for _, option := range options {
		name, usage := option.Flag, flagUsage(option)
		switch field := option.Field.(type) {
		case *string:
			flags.StringVar(field, name, "", usage)
		case *int:
			flags.IntVar(field, name, 0, usage)
		case *bool:
			flags.BoolVar(field, name, false, usage)
		case *[]string:
			flags.StringArrayVar(field, name, nil, usage)
		case *job.ByteSize:
			flags.Var(field, name, usage)
			flags.Lookup(name).DefValue = "0" // or else the help would add "(default 0 B)"
		case **bool:
			*field = flags.Bool(name, false, usage)
		case **float64:
			*field = flags.Float64(name, 0, usage)
		}
		if values := slices.Concat(option.Choices, option.Examples); len(values) > 0 {
			complete(command, name, values...)
		}
	}
}

func flagUsage(option job.Option) string {
	usage := strings.ReplaceAll(option.Usage(), "`", "")
	if option.Argument != "" { // pflag names a flag's value by the word in backquotes
		usage = strings.Replace(usage, option.Argument, "`"+option.Argument+"`", 1)
	}
	if text := option.DefaultText(); text != "" {
		usage += " (default: " + strings.ReplaceAll(text, "`", "") + ")"
	}
	return usage
}

// finishFlags empties the optional fields whose flags were not given, and makes paths absolute.
func finishFlags(command *cobra.Command, options []job.Option) error {
	for _, option := range options {
		isGiven := command.Flags().Changed(option.Flag)
		switch field := option.Field.(type) {
		case **bool:
			if !isGiven {
				*field = nil
			}
		case **float64:
			if !isGiven {
				*field = nil
			}
		case *int:
			if isGiven && option.Positive && *field == 0 { // in a request, zero would mean the default
				return &job.UsageError{Flag: option.Flag, Problem: "must be more than zero"}
			}
		case *string:
			if option.IsPath {
				if err := makeAbsolute(option.MayBeHub, field); err != nil {
					return err
				}
			}
		}
	}
	return nil
}

// finishConvertFlags is finishFlags for a conversion.
func finishConvertFlags(command *cobra.Command, request *job.Convert) error {
	if err := finishFlags(command, request.Options()); err != nil {
		return err
	}
	if command.Flags().Changed("calibrated") && !request.Calibrated && request.ImpliesCalibrated() {
		const problem = "cannot be false with --calibration, --calibration-samples or --tune"
		return &job.UsageError{Flag: "calibrated", Problem: problem}
	}
	return nil
}

func complete(command *cobra.Command, flag string, values ...string) {
	completion := cobra.FixedCompletions(values, cobra.ShellCompDirectiveNoFileComp)
	cobra.CheckErr(command.RegisterFlagCompletionFunc(flag, completion))
}

// makeAbsolute rewrites a path in place, since a worker has another working directory.
func makeAbsolute(mayBeHub bool, path *string) (err error) {
	switch {
	case *path == "":
	case mayBeHub:
		*path, err = source.Absolute(*path)
	default:
		*path, err = storage.Absolute(*path)
	}
	return err
}
