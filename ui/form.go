package ui

import (
	"slices"
	"strings"

	"github.com/requant-project/requant/job"
)

// field is a control of the form for a new job. Its key is the request's.
type field struct {
	Key, Label, Help string
	// Type is text, number, lines or checkbox. A field with Choices is a drop-down list.
	Type    string
	Choices []string
	// Default is shown in an empty control. A checkbox is ticked if it has one.
	Default string
	// For lists the targets, or the kinds of job, that take the option. Empty means all.
	For                                 string
	NeedsCalibration, StartsCalibration bool
}

type form struct {
	Formats                  []job.Target
	Source                   field
	Places, Encoding, Checks []field
}

func newForm() form {
	var request job.Convert
	formats := slices.Clone(job.TargetTable)
	slices.SortStableFunc(formats, func(a, b job.Target) int { return a.Bits - b.Bits })
	source, output := request.Arguments()[:1], request.Arguments()[1:]
	candidate := new(job.Validate).Arguments()[1:]
	return form{
		Formats: formats,
		Source:  fieldsOf(source, "")[0],
		Places: slices.Concat(
			fieldsOf(output, "convert"), fieldsOf(candidate, "validate"), fieldsOf(request.OutputOptions(), "convert")),
		Encoding: fieldsOf(slices.Concat(request.Encoding.Options(), request.FileChoice.Options()), "convert"),
		Checks:   fieldsOf(request.Checks.Options(), ""),
	}
}

// fieldsOf makes the controls for some options of one kind of job, or of both if kind is empty.
func fieldsOf(options []job.Option, kind string) (fields []field) {
	for _, option := range options {
		if option.Flag == "to" { // the page draws it from form.Formats
			continue
		}
		help := strings.ReplaceAll(option.Help, "`", "")
		f := field{
			Key: option.Key(), Label: option.Label, Help: strings.ToUpper(help[:1]) + help[1:] + ".",
			Type: "text", Choices: option.Choices, Default: option.DefaultText(), For: kind,
			NeedsCalibration: option.NeedsCalibration, StartsCalibration: option.StartsCalibration,
		}
		if len(option.For) > 0 {
			f.For = strings.Join(option.For, " ")
		}
		switch option.Field.(type) {
		case *bool, **bool:
			f.Type = "checkbox"
		case *int, **float64:
			f.Type = "number"
		case *[]string:
			f.Type = "lines"
			f.Help += " Give one on each line."
		}
		if len(f.Choices) > 0 && option.Default == nil && !option.Required {
			f.Default = "automatic"
		}
		fields = append(fields, f)
	}
	return fields
}
