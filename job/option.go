package job

import (
	"fmt"
	"math"
	"reflect"
	"slices"
	"strings"

	"github.com/dustin/go-humanize/english"
)

// Option is a row of the table in options.go.
type Option struct {
	// Flag is the name on the command line. The JSON key has underscores for its dashes.
	Flag string
	// Field points into the request, at a string, int, bool, ByteSize, []string, *bool or *float64.
	Field any
	// Label names the option in the web form.
	Label string
	// Help is one phrase, with code in backquotes. Argument is a word of it that names the flag's value.
	Help, Argument string
	// Docs links to the page of the manual that says more.
	Docs string

	// For lists the targets that take the option. Empty means all.
	For []string
	// An option that NeedsCalibration applies only when one that StartsCalibration is on.
	NeedsCalibration, StartsCalibration bool
	// IsPath marks a file or folder. With MayBeHub it can also be a repository on the Hub.
	IsPath, MayBeHub bool

	// Required refuses a request that leaves the option out, if its target takes it.
	Required bool
	// Default is filled in by Normalize. DefaultHelp describes a default that is chosen later, or none.
	Default     any
	DefaultHelp string

	// Choices lists every allowed value. Examples only feed shell completion.
	Choices, Examples []string
	// No number may be negative. Positive refuses zero too, and Min and Max apply when Max is set.
	Positive bool
	Min, Max int
	// checkText checks a string, or each string of a list.
	checkText func(flag, value string) error
}

// Key returns the option's key in a JSON request.
func (o Option) Key() string { return strings.ReplaceAll(o.Flag, "-", "_") }

// DefaultText describes the default, or is empty if there is nothing to say.
func (o Option) DefaultText() string {
	if o.Default == nil {
		return o.DefaultHelp
	}
	return fmt.Sprint(o.Default)
}

// Usage is Help with the targets that take the option, and its choices.
func (o Option) Usage() string {
	usage := o.Help
	if len(o.For) > 0 {
		usage = "for " + english.WordSeries(asCode(o.For), "and") + ": " + usage
	}
	if len(o.Choices) > 0 {
		usage += "; " + english.WordSeries(asCode(o.Choices), "or")
	}
	if _, isList := o.Field.(*[]string); isList {
		usage += " (repeatable)"
	}
	return usage
}

func asCode(words []string) (quoted []string) {
	for _, word := range words {
		quoted = append(quoted, "`"+word+"`")
	}
	return quoted
}

// IsDefault reports whether the request leaves the option out, or gives its default.
func (o Option) IsDefault() bool { return o.Value() == nil || o.Value() == o.Default }

// Value returns what the field holds, or nil if the request leaves the option out.
func (o Option) Value() any {
	field := reflect.ValueOf(o.Field).Elem()
	if field.IsZero() {
		return nil
	}
	return reflect.Indirect(field).Interface()
}

func (o Option) setDefault() {
	switch value := o.Default.(type) {
	case nil:
	case bool: // only a *bool can tell false from left out
		*o.Field.(**bool) = &value
	default:
		reflect.ValueOf(o.Field).Elem().Set(reflect.ValueOf(value))
	}
}

// normalizeOptions fills in the defaults for a target, and checks each option on its own.
func normalizeOptions(options []Option, target string) error {
	for _, option := range options {
		applies := len(option.For) == 0 || slices.Contains(option.For, target)
		if text, isText := option.Field.(*string); isText {
			matches := func(choice string) bool { return strings.EqualFold(choice, *text) }
			if i := slices.IndexFunc(option.Choices, matches); i >= 0 {
				*text = option.Choices[i]
			}
		}
		switch value := option.Value(); {
		case value == nil && applies && option.Required:
			return usageErrorf(option.Flag, "is required: one of %s", strings.Join(option.Choices, ", "))
		case value == nil:
			if applies && !option.NeedsCalibration {
				option.setDefault()
			}
		case !applies:
			return usageErrorf(option.Flag, "applies to %s only", english.WordSeries(option.For, "and"))
		default:
			if err := option.check(value); err != nil {
				return err
			}
		}
	}
	return nil
}

func (o Option) check(value any) error {
	if text := fmt.Sprint(value); len(o.Choices) > 0 && !slices.Contains(o.Choices, text) {
		return usageErrorf(o.Flag, "must be one of %s, not %q", strings.Join(o.Choices, ", "), text)
	}
	switch value := value.(type) {
	case int:
		return o.checkNumber(float64(value))
	case ByteSize:
		return o.checkNumber(float64(value))
	case float64:
		return o.checkNumber(value)
	case string:
		return o.checkStrings(value)
	case []string:
		return o.checkStrings(value...)
	}
	return nil
}

func (o Option) checkNumber(value float64) error {
	switch {
	case math.IsNaN(value) || math.IsInf(value, 0):
		return usageErrorf(o.Flag, "must be a finite number")
	case o.Max > 0 && (value < float64(o.Min) || value > float64(o.Max)):
		return usageErrorf(o.Flag, "must be between %d and %d", o.Min, o.Max)
	case o.Positive && value <= 0:
		return usageErrorf(o.Flag, "must be more than zero")
	case value < 0:
		return usageErrorf(o.Flag, "must be zero or more")
	}
	return nil
}

func (o Option) checkStrings(values ...string) error {
	for _, value := range values {
		err := requireUTF8(o.Flag, value)
		if err == nil && o.checkText != nil {
			err = o.checkText(o.Flag, value)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
