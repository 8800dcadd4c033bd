package main

import (
	"reflect"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/source"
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

// finishFlags empties the optional fields whose flags were not given, and makes paths absolute, since a worker has
// another working directory.
func finishFlags(command *cobra.Command, request job.Request, options []job.Option) error {
	for _, option := range options {
		isGiven := command.Flags().Changed(option.Flag)
		switch field := option.Field.(type) {
		case **bool, **float64:
			if !isGiven {
				reflect.ValueOf(field).Elem().SetZero()
			}
		case *int:
			if isGiven && option.Positive && *field == 0 { // in a request, zero would mean the default
				return &job.UsageError{Flag: option.Flag, Problem: "must be more than zero"}
			}
		case *string:
			if err := source.MakeAbsolute(option); err != nil {
				return err
			}
		}
	}
	convert, isConvert := request.(*job.Convert)
	if isConvert && command.Flags().Changed("calibrated") && !convert.Calibrated && convert.ImpliesCalibrated() {
		const problem = "cannot be false with --calibration, --calibration-samples or --tune"
		return &job.UsageError{Flag: "calibrated", Problem: problem}
	}
	return nil
}

func complete(command *cobra.Command, flag string, values ...string) {
	completion := cobra.FixedCompletions(values, cobra.ShellCompDirectiveNoFileComp)
	cobra.CheckErr(command.RegisterFlagCompletionFunc(flag, completion))
}
