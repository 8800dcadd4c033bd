package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/kballard/go-shellquote"
	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// arguments requires exactly the named arguments.
func arguments(names ...string) cobra.PositionalArgs {
	return func(command *cobra.Command, args []string) error {
		if len(args) == len(names) {
			return nil
		}
		got := cmp.Or(shellquote.Join(args...), "nothing")
		if slices.Contains(args, "true") || slices.Contains(args, "false") {
			got += "; a switch takes its value after an equals sign, as in --double-quant=false"
		}
		return fmt.Errorf("%s takes %s, but got %s", command.Name(), strings.Join(names, " and "), got)
	}
}

// dashesForUnderscores lets a flag be spelled as its key in a JSON request is.
func dashesForUnderscores(_ *pflag.FlagSet, name string) pflag.NormalizedName {
	return pflag.NormalizedName(strings.ReplaceAll(name, "_", "-"))
}

var valuesOfType = map[string]string{
	"int": "a whole number", "float64": "a number", "bool": "true or false",
	"duration": "a time such as 30s or 5m", "size": "a size such as 2GB or 512MiB",
}

// explainFlag rewrites pflag's parse errors, and suggests a flag for one that does not exist.
func explainFlag(command *cobra.Command, err error) error {
	if invalid, found := errors.AsType[*pflag.InvalidValueError](err); found {
		flag := invalid.GetFlag()
		expected := cmp.Or(valuesOfType[flag.Value.Type()], flag.Value.Type())
		return fmt.Errorf("--%s must be %s, not %q", flag.Name, expected, invalid.GetValue())
	}
	unknown, found := errors.AsType[*pflag.NotExistError](err)
	if !found {
		return err
	}
	typed := "--" + unknown.GetSpecifiedName()
	if letters := unknown.GetSpecifiedShortnames(); letters != "" {
		typed = "-" + letters
	}
	message := "there is no flag " + typed
	if similar := similarFlags(command, strings.TrimLeft(typed, "-")); len(similar) > 0 {
		message += "; did you mean --" + strings.Join(similar, " or --") + "?"
	}
	return errors.New(message)
}

// flagSynonyms holds, for some flags, what other tools call them.
var flagSynonyms = map[string][]string{
	"to": {"format", "dtype"}, "overwrite": {"force"}, "skip": {"ignore"}, "listen": {"port", "host"},
}

// similarFlags borrows cobra's search for similar commands.
func similarFlags(command *cobra.Command, typed string) []string {
	if len(typed) < 2 {
		return nil // -o is not short for --overwrite
	}
	flags := &cobra.Command{SuggestionsMinimumDistance: min(2, len(typed)/3)}
	command.Flags().VisitAll(func(flag *pflag.Flag) {
		run := func(*cobra.Command, []string) {} // cobra suggests only commands that can run
		flags.AddCommand(&cobra.Command{Use: flag.Name, SuggestFor: flagSynonyms[flag.Name], Run: run})
	})
	return flags.SuggestionsFor(typed)
}
