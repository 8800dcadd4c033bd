package chat

import (
	"cmp"
	"errors"
	"slices"
	"strings"
	"unicode"

	"github.com/nikolalohinski/gonja/v2/builtins"
	"github.com/nikolalohinski/gonja/v2/exec"

	"github.com/requant-project/requant/formats/internal/jsontext"
)

// This file replaces the built-ins whose results differ from Python's in ways that chat templates meet.

func pythonFilters() *exec.FilterSet {
	sortMap, _ := builtins.Filters.Get("dictsort")
	return exec.NewFilterSet(map[string]exec.FilterFunction{
		"dictsort": func(evaluator *exec.Evaluator, in *exec.Value, arguments *exec.VarArgs) *exec.Value {
			plain := map[string]any{}
			for _, entry := range collect(in, func(key, value *exec.Value) exec.Pair { return exec.Pair{Key: key, Value: value} }) {
				plain[entry.Key.String()] = entry.Value.Interface()
			}
			return sortMap(evaluator, exec.AsValue(plain), arguments)
		},
		"tojson": toJSON,
		"items": func(_ *exec.Evaluator, in *exec.Value, _ *exec.VarArgs) *exec.Value {
			return exec.AsValue(collect(in, item))
		},
	})
}

func pythonTests() *exec.TestSet {
	test := func(holds func(*exec.Value) bool) exec.TestFunction {
		return func(_ *exec.Context, in *exec.Value, _ *exec.VarArgs) (bool, error) { return holds(in), nil }
	}
	return exec.NewTestSet(map[string]exec.TestFunction{
		"false":    test(func(in *exec.Value) bool { return in.IsBool() && !in.Bool() }),
		"sequence": test(func(in *exec.Value) bool { return in.IsList() || in.IsString() || in.IsDict() }),
	})
}

func stringMethods() map[string]exec.Method[string] {
	limit := func(arguments *exec.VarArgs, position int) int {
		if len(arguments.Args) > position {
			return arguments.Args[position].Integer()
		}
		return arguments.GetKeywordArgument("maxsplit", -1).Integer()
	}
	methods := map[string]exec.Method[string]{
		"split": func(self string, _ *exec.Value, arguments *exec.VarArgs) (any, error) {
			if arguments.First().IsNil() {
				return strings.Fields(self), nil
			}
			if splits := limit(arguments, 1); splits >= 0 {
				return strings.SplitN(self, arguments.First().String(), splits+1), nil
			}
			return strings.Split(self, arguments.First().String()), nil
		},
		"replace": func(self string, _ *exec.Value, arguments *exec.VarArgs) (any, error) {
			if len(arguments.Args) < 2 {
				return nil, errors.New("replace takes two strings")
			}
			return strings.Replace(self, arguments.Args[0].String(), arguments.Args[1].String(), limit(arguments, 2)), nil
		},
	}
	for name, trim := range map[string]func(string, func(rune) bool) string{
		"strip": strings.TrimFunc, "lstrip": strings.TrimLeftFunc, "rstrip": strings.TrimRightFunc,
	} {
		methods[name] = func(self string, _ *exec.Value, arguments *exec.VarArgs) (any, error) {
			if set := arguments.First(); !set.IsNil() {
				return trim(self, func(character rune) bool { return strings.ContainsRune(set.String(), character) }), nil
			}
			return trim(self, unicode.IsSpace), nil
		}
	}
	// A method set cannot be changed, so the rest are taken over by name.
	for name := range strings.FieldsSeq(`capitalize casefold center count endswith find format isalnum isalpha isascii isdigit
		islower isnumeric isspace isupper join ljust lower partition removeprefix removesuffix rfind rjust rpartition rsplit
		splitlines startswith title upper zfill`) {
		methods[name], _ = builtins.Methods.Str.Get(name)
	}
	return methods
}

// pythonMethods keeps a dict's keys in their order, where gonja sorts them.
func pythonMethods() exec.Methods {
	listing := func(pick func(key, value *exec.Value) any) exec.Method[map[string]any] {
		return func(_ map[string]any, self *exec.Value, _ *exec.VarArgs) (any, error) {
			return collect(self, pick), nil
		}
	}
	methods := builtins.Methods
	methods.Str = exec.NewMethodSet(stringMethods())
	methods.Dict = exec.NewMethodSet(map[string]exec.Method[map[string]any]{
		"items":  listing(item),
		"keys":   listing(func(key, _ *exec.Value) any { return key.Interface() }),
		"values": listing(func(_, value *exec.Value) any { return value.Interface() }),
		"get": func(_ map[string]any, self *exec.Value, arguments *exec.VarArgs) (any, error) {
			value, found := self.GetItem(arguments.First().String())
			if !found && len(arguments.Args) > 1 {
				value = arguments.Args[1]
			}
			return value.Interface(), nil
		},
	})
	return methods
}

func item(key, value *exec.Value) any { return []any{key.Interface(), value.Interface()} }

// collect maps the entries of a dict, or the items of a list, which come as keys.
func collect[T any](in *exec.Value, pick func(key, value *exec.Value) T) []T {
	picked := []T{}
	in.Iterate(func(_, _ int, key, value *exec.Value) bool {
		picked = append(picked, pick(key, value))
		return true
	}, func() {})
	return picked
}

// jsonStyle holds the arguments of Python's json.dumps, which is what transformers makes of tojson.
type jsonStyle struct {
	indent, comma, colon string
	sortsKeys            bool
}

func toJSON(_ *exec.Evaluator, in *exec.Value, arguments *exec.VarArgs) *exec.Value {
	if in.IsError() {
		return in
	}
	style := jsonStyle{comma: ", ", colon: ": ", sortsKeys: arguments.GetKeywordArgument("sort_keys", false).IsTrue()}
	if indent := arguments.GetKeywordArgument("indent", 0).Integer(); indent > 0 {
		style.indent, style.comma = strings.Repeat(" ", indent), ","
	}
	if separators := arguments.GetKeywordArgument("separators", nil); separators.IsList() {
		style.comma, style.colon = separators.Index(0).String(), separators.Index(1).String()
	}
	return exec.AsValue(style.dump(in, "\n"))
}

func (s jsonStyle) dump(value *exec.Value, lineStart string) string {
	value = exec.ToValue(value.Val)
	if s.indent == "" {
		lineStart = ""
	}
	inner := lineStart + s.indent
	enclose := func(opening string, parts []string, closing string) string {
		if len(parts) == 0 {
			return opening + closing
		}
		return opening + inner + strings.Join(parts, s.comma+inner) + lineStart + closing
	}
	switch {
	case value.IsString():
		return string(jsontext.AppendQuoted(nil, value.String()))
	case value.IsList():
		return enclose("[", collect(value, func(element, _ *exec.Value) string { return s.dump(element, inner) }), "]")
	case value.IsDict():
		entries := collect(value, func(key, entry *exec.Value) string {
			return s.dump(exec.AsValue(key.String()), "") + s.colon + s.dump(entry, inner)
		})
		if s.sortsKeys {
			slices.Sort(entries)
		}
		return enclose("{", entries, "}")
	}
	return cmp.Or(strings.ToLower(value.String()), "null")
}
