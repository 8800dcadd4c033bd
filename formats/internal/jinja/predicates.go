package jinja

// typeTests are the tests, as in "x is string", that take no argument.
var typeTests = map[string]func(any) bool{
	"undefined": is[undefined], "boolean": is[bool], "integer": is[int], "float": is[float64], "mapping": is[*Dict],
	"callable": is[Function], "escaped": is[markup], "string": isString, "number": isNumber,

	"defined":  func(value any) bool { return !is[undefined](value) },
	"none":     func(value any) bool { return value == nil },
	"true":     func(value any) bool { return is[bool](value) && isTrue(value) },
	"false":    func(value any) bool { return is[bool](value) && !isTrue(value) },
	"odd":      func(value any) bool { return equal(operate("%", value, 2), 1) },
	"even":     func(value any) bool { return equal(operate("%", value, 2), 0) },
	"lower":    func(value any) bool { return isTrue(stringMethods["islower"](str(value), Arguments{})) },
	"upper":    func(value any) bool { return isTrue(stringMethods["isupper"](str(value), Arguments{})) },
	"sequence": func(value any) bool { return isSequence(value) || is[*Dict](value) || is[undefined](value) },
	"iterable": func(value any) bool {
		_, isIterable := elements(value)
		return isIterable
	},
}

// comparisonTests gives the operator that each name stands for.
var comparisonTests = map[string]string{
	"==": "==", "eq": "==", "equalto": "==", "!=": "!=", "ne": "!=", "in": "in",
	"<": "<", "lt": "<", "lessthan": "<", "<=": "<=", "le": "<=",
	">": ">", "gt": ">", "greaterthan": ">", ">=": ">=", "ge": ">=",
}

func applyTest(name string, value any, a Arguments) bool {
	if test := typeTests[name]; test != nil {
		return test(value)
	}
	other := a.need(0, "other")
	switch {
	case comparisonTests[name] != "":
		return applyComparison(comparisonTests[name], value, other)
	case name == "divisibleby":
		return equal(operate("%", value, other), 0)
	case name == "sameas" && is[*Dict](value):
		return value == other
	case name == "sameas":
		return repr(value) == repr(other)
	}
	panic(unsupported("the test %q", name))
}
