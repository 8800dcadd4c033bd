package jinja

import (
	"cmp"
	"fmt"
	"regexp"
	"strconv"
	"strings"
)

// formatSpec is what Python's two kinds of formatting have in common.
type formatSpec struct {
	fill, alignment, sign, prefix, width, precision, kind string
	groupsDigits                                          bool
}

func (f formatSpec) apply(value any) string {
	var body string
	verb := "%" + strings.Trim(f.sign, "-") + f.prefix
	switch f.kind {
	case "s":
		body = fmt.Sprintf("%"+f.precision+"s", str(value))
	case "c":
		if body = str(value); !isString(value) {
			body = string(rune(integer(value)))
		}
	case "d", "x", "X", "o", "b":
		body = fmt.Sprintf(verb+f.precision+f.kind, integer(value))
	case "f", "e", "E", "g", "G":
		body = fmt.Sprintf(verb+cmp.Or(f.precision, ".6")+f.kind, float(value))
	case "%":
		body = fmt.Sprintf(verb+cmp.Or(f.precision, ".6")+"f%%", 100*float(value))
	default:
		panic(unsupported("the format type %q", f.kind))
	}
	for f.groupsDigits && ungrouped.MatchString(body) {
		body = ungrouped.ReplaceAllString(body, "$1,$2")
	}
	width, _ := strconv.Atoi(f.width) // 0 if there is none
	return pad(body, f.alignment[0], cmp.Or(f.fill, " "), width)
}

var ungrouped = regexp.MustCompile(`^([-+ ]?\d+)(\d{3})`)

// pad aligns s to the left (<), to the right (>), in the middle (^), or to the right of its sign (=).
func pad(s string, alignment byte, fill string, width int) string {
	missing := max(0, width-characterCount(s))
	switch {
	case alignment == '<':
		return s + strings.Repeat(fill, missing)
	case alignment == '^':
		return strings.Repeat(fill, missing/2) + s + strings.Repeat(fill, missing-missing/2)
	case alignment == '=' && strings.IndexAny(s, "+-") == 0:
		return s[:1] + strings.Repeat(fill, missing) + s[1:]
	}
	return strings.Repeat(fill, missing) + s
}

var percentField = regexp.MustCompile(`(?s)%(?:\(([^)]*)\))?([-+ #0]*)(\d*)(\.\d*)?(.?)`)

// percentFormat is Python's format % operand.
func percentFormat(format string, operand any) string {
	values, isTuple := operand.(tuple)
	if !isTuple {
		values = tuple{operand}
	}
	result := percentField.ReplaceAllStringFunc(format, func(field string) string {
		parts := percentField.FindStringSubmatch(field)
		key, flags := parts[1], parts[2]
		spec := formatSpec{alignment: ">", width: parts[3], precision: parts[4], kind: parts[5]}
		var value any
		switch {
		case spec.kind == "%":
			return "%"
		case key != "":
			value = item(as[*Dict](operand, "a dict"), key)
		case len(values) == 0:
			panic(failf("the format %.40q has too few arguments", format))
		default:
			value, values = values[0], values[1:]
		}
		return spec.applyPercentFlags(flags, value)
	})
	if len(values) > 0 && !is[*Dict](operand) {
		panic(failf("the format %.40q has too many arguments", format))
	}
	return result
}

func (f formatSpec) applyPercentFlags(flags string, value any) string {
	switch f.kind {
	case "r":
		value, f.kind = repr(value), "s"
	case "d", "i":
		f.kind = "d"
		if fraction, isFloat := value.(float64); isFloat {
			value = int(fraction)
		}
	}
	if strings.Contains(flags, "-") {
		f.alignment = "<"
	} else if strings.Contains(flags, "0") && f.kind != "s" {
		f.alignment, f.fill = "=", "0"
	}
	f.prefix = strings.NewReplacer("-", "", "0", "").Replace(flags) // Go reads +, # and the space as Python does
	return f.apply(value)
}

var (
	braceField = regexp.MustCompile(`\{\{|\}\}|\{(\w*)([^{}!:]*)(?:!([rs]))?(?::([^{}]*))?\}`)
	fieldStep  = regexp.MustCompile(`\w+`)
	braceSpec  = regexp.MustCompile(`^(?:(.)?([<>^=]))?([-+ ]?)(#?)(0?)(\d*)(,?)(\.\d+)?(.?)$`)
)

// braceFormat is Python's str.format.
func braceFormat(format string, a Arguments) any {
	next := 0
	return braceField.ReplaceAllStringFunc(format, func(field string) string {
		if field == "{{" || field == "}}" {
			return field[:1]
		}
		parts := braceField.FindStringSubmatch(field)
		name, path, conversion, spec := parts[1], parts[2], parts[3], parts[4]
		if name == "" {
			name = strconv.Itoa(next)
			next++
		}
		value, isGiven := a.named.Get(name)
		if position, err := strconv.Atoi(name); err == nil && position < len(a.positional) {
			value, isGiven = a.positional[position], true
		}
		if !isGiven {
			panic(failf("the format %.40q has no argument %s", format, name))
		}
		value = follow(value, fieldStep.FindAllString(path, -1))
		switch conversion {
		case "r":
			value = repr(value)
		case "s":
			value = str(value)
		}
		return applyBraceSpec(spec, value)
	})
}

func applyBraceSpec(spec string, value any) string {
	parts := braceSpec.FindStringSubmatch(spec)
	if parts == nil {
		panic(unsupported("the format specification %.40q", spec))
	}
	f := formatSpec{
		fill: parts[1], alignment: parts[2], sign: parts[3], prefix: parts[4],
		width: parts[6], groupsDigits: parts[7] != "", precision: parts[8], kind: parts[9],
	}
	if parts[5] == "0" {
		f.fill, f.alignment = cmp.Or(f.fill, "0"), cmp.Or(f.alignment, "=")
	}
	if isNumber(value) {
		f.alignment = cmp.Or(f.alignment, ">")
	}
	if is[int](value) {
		f.kind = cmp.Or(f.kind, "d")
	} else if is[float64](value) && f.precision != "" {
		f.kind = cmp.Or(f.kind, "g")
	}
	f.alignment, f.kind = cmp.Or(f.alignment, "<"), cmp.Or(f.kind, "s")
	return f.apply(value)
}

// follow looks up one key after another. A key of digits is an index.
func follow(value any, keys []string) any {
	for _, key := range keys {
		if index, err := strconv.Atoi(key); err == nil {
			value = item(value, index)
		} else {
			value = item(value, key)
		}
	}
	return value
}
