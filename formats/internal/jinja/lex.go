package jinja

import (
	"regexp"
	"strconv"
	"strings"
)

type tokenKind int

const (
	dataToken    tokenKind = iota // the text between tags
	nameToken                     // keywords too
	literalToken                  // a string or a number
	symbolToken                   // an operator, a bracket or the edge of a tag
	endToken
)

type token struct {
	kind  tokenKind
	text  string
	value any // of a literal
	line  int
}

var (
	tagStart   = regexp.MustCompile(`\{[{%#][-+]?`)
	rawStart   = regexp.MustCompile(`^\s*raw\s*(?:-%\}\s*|%\})`)
	rawEnd     = regexp.MustCompile(`(\{%[-+]?)\s*endraw\s*([-+]?%\})`)
	commentEnd = regexp.MustCompile(`[-+]?#\}`)
	tagEnds    = map[string]*regexp.Regexp{"{{": regexp.MustCompile(`^-?\}\}`), "{%": regexp.MustCompile(`^[-+]?%\}`)}

	stringLiteral = regexp.MustCompile(`(?s)^(?:"(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')`)
	floatLiteral  = regexp.MustCompile(`^\d[\d_]*(?:(?:\.\d[\d_]*)?[eE][-+]?\d+|\.\d[\d_]*)`)
	intLiteral    = regexp.MustCompile(`^(?:0[xXoObB][\da-fA-F_]+|\d[\d_]*)`)
	identifier    = regexp.MustCompile(`^[\pL_][\pL\pN_]*`)
	operator      = regexp.MustCompile(`^(?:\*\*|//|[=!<>]=|[-+*/%~<>=.:|,()\[\]{}])`)

	newlines = strings.NewReplacer("\r\n", "\n", "\r", "\n")
)

type lexer struct {
	source string
	offset int
	line   *int
	tokens []token
}

// lex keeps line at the line that it has reached.
func lex(source string, line *int) []token {
	*line = 1
	l := &lexer{source: strings.TrimSuffix(newlines.Replace(source), "\n"), line: line}
	for {
		start := tagStart.FindStringIndex(l.rest())
		if start == nil {
			l.add(dataToken, l.rest(), nil)
			l.add(endToken, "the end of the template", nil)
			return l.tokens
		}
		opening := l.rest()[start[0]:start[1]]
		l.data(start[0], opening)
		l.take(len(opening))
		switch {
		case opening[1] == '#':
			l.comment()
		case opening[1] == '%' && rawStart.MatchString(l.rest()):
			l.raw()
		default:
			l.tag(opening[:2])
		}
	}
}

func (l *lexer) rest() string { return l.source[l.offset:] }

func (l *lexer) take(length int) string {
	text := l.rest()[:length]
	l.offset += length
	*l.line += strings.Count(text, "\n")
	return text
}

func (l *lexer) match(pattern *regexp.Regexp) string {
	return l.take(len(pattern.FindString(l.rest())))
}

func (l *lexer) skipSpace() { l.take(len(l.rest()) - len(strings.TrimLeftFunc(l.rest(), isSpace))) }

func (l *lexer) add(kind tokenKind, text string, value any) {
	l.tokens = append(l.tokens, token{kind: kind, text: text, value: value, line: *l.line})
}

// data takes the text before a tag's opening. A minus strips all the space before the tag. Without a sign,
// a statement or a comment that starts its line loses its indentation.
func (l *lexer) data(length int, opening string) {
	startsLine := l.offset == 0 || l.source[l.offset-1] == '\n'
	text := l.take(length)
	lastLine := strings.LastIndexByte(text, '\n') + 1
	switch {
	case strings.HasSuffix(opening, "-"):
		text = strings.TrimRightFunc(text, isSpace)
	case opening != "{%" && opening != "{#":
	case (lastLine > 0 || startsLine) && strings.TrimFunc(text[lastLine:], isSpace) == "":
		text = text[:lastLine]
	}
	l.add(dataToken, text, nil)
}

// trimAfter strips all the space after a closing with a minus, and one newline after a statement or a comment.
func (l *lexer) trimAfter(closing string) {
	if closing[0] == '-' {
		l.skipSpace()
	} else if (closing == "%}" || closing == "#}") && strings.HasPrefix(l.rest(), "\n") {
		l.take(1)
	}
}

func (l *lexer) comment() {
	end := commentEnd.FindStringIndex(l.rest())
	if end == nil {
		panic(failf("a comment is not closed"))
	}
	l.trimAfter(l.take(end[1])[end[0]:])
}

func (l *lexer) raw() {
	l.match(rawStart)
	rest := l.rest()
	end := rawEnd.FindStringSubmatchIndex(rest)
	if end == nil {
		panic(failf("a raw block is not closed"))
	}
	l.data(end[0], rest[end[2]:end[3]])
	l.take(end[1] - end[0])
	l.trimAfter(rest[end[4]:end[5]])
}

func (l *lexer) tag(opening string) {
	l.add(symbolToken, opening, nil)
	for braces := 0; ; {
		l.skipSpace()
		// Inside a dict, }} closes two braces and not the tag.
		if closing := tagEnds[opening].FindString(l.rest()); closing != "" && braces == 0 {
			l.add(symbolToken, strings.TrimLeft(l.take(len(closing)), "-+"), nil)
			l.trimAfter(closing)
			return
		}
		switch l.word() {
		case "{":
			braces++
		case "}":
			braces--
		}
	}
}

func (l *lexer) word() (text string) {
	isIndex := l.source[l.offset-1] == '.' // as in pairs.0.1
	var value any
	var err error
	kind := literalToken
	if text = l.match(identifier); text != "" {
		kind = nameToken
	} else if text = l.match(operator); text != "" {
		kind = symbolToken
	} else if text = l.match(stringLiteral); text != "" {
		value = unescape(text[1 : len(text)-1])
	} else if !isIndex && floatLiteral.MatchString(l.rest()) {
		text = l.match(floatLiteral)
		value, err = strconv.ParseFloat(text, 64)
	} else {
		var number int64
		text = l.match(intLiteral)
		number, err = strconv.ParseInt(text, 0, 64)
		value = int(number)
	}
	if err != nil {
		panic(failf("a tag is not closed, or has the unexpected text %.20q", text+l.rest()))
	}
	l.add(kind, text, value)
	return text
}

// unescape reads the body of a string literal as Python does: an unknown escape keeps its backslash.
func unescape(body string) string {
	var text strings.Builder
	for {
		before, after, found := strings.Cut(body, `\`)
		text.WriteString(before)
		if !found {
			return text.String()
		}
		if after[0] == '\n' { // a line that is continued
			body = after[1:]
			continue
		}
		quote := byte('"')
		if after[0] == '\'' {
			quote = '\''
		}
		character, _, rest, err := strconv.UnquoteChar(body[len(before):], quote)
		if err != nil {
			character, rest = '\\', after
		}
		text.WriteRune(character)
		body = rest
	}
}
