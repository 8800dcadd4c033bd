package main

import (
	"bytes"
	"fmt"
	"io"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/yuin/goldmark"
	"github.com/yuin/goldmark/ast"
	"github.com/yuin/goldmark/text"
	"mvdan.cc/sh/v3/expand"
	"mvdan.cc/sh/v3/syntax"
)

const repository = "../.."

// page is what the tests check of a Markdown file.
type page struct {
	// name is the path from the repository's root.
	name    string
	anchors map[string]bool
	links   []string
	// calls are the commands in shell blocks, and mentions those in running text, which may be fragments.
	calls, mentions []call
}

// call is one simple command, without sudo or its redirections.
type call struct {
	place     string
	variables []string
	words     []string
}

func (c call) String() string { return c.place + ": " + strings.Join(c.words, " ") }

var (
	ourProgram = regexp.MustCompile(`^(\S*/)?requant$`)
	// ourCommand tells shell from a diagram or a message, where no language is named.
	ourCommand  = regexp.MustCompile(`(?m)^(\$ )?(\w+=\S* |sudo )*(make|(\S*/)?requant) `)
	promptLine  = regexp.MustCompile(`(?m)^\$ (.*\\\n)*.*\n|^.*\n`)
	notInAnchor = regexp.MustCompile(`[^\pL\pN _-]`)
)

// readManual also returns the examples in the program's help, as pages.
func readManual(t *testing.T) (pages []*page) {
	root := (&app{}).rootCommand()
	for _, command := range append(slices.Clone(root.Commands()), root) {
		help := &page{name: command.CommandPath() + " --help"}
		help.calls = help.parseShell(t, command.Example, 1)
		pages = append(pages, help)
	}
	for _, path := range globAll(t, "README.md", "CHANGELOG.md", "docs/*.md", "*/README.md") {
		pages = append(pages, readPage(t, path))
	}
	return pages
}

func globAll(t *testing.T, patterns ...string) (paths []string) {
	for _, pattern := range patterns {
		paths = append(paths, must(filepath.Glob(filepath.Join(repository, pattern)))(t)...)
	}
	return paths
}

func readPage(t *testing.T, path string) *page {
	p := &page{name: must(filepath.Rel(repository, path))(t), anchors: map[string]bool{}}
	source := []byte(readFile(t, path))
	check(t, ast.Walk(goldmark.DefaultParser().Parse(text.NewReader(source)),
		func(node ast.Node, entering bool) (ast.WalkStatus, error) {
			if !entering {
				return ast.WalkContinue, nil
			}
			switch node := node.(type) {
			case *ast.Heading:
				p.addAnchor(string(node.Text(source)))
			case *ast.Link:
				p.links = append(p.links, string(node.Destination))
			case *ast.Image:
				p.links = append(p.links, string(node.Destination))
			case *ast.CodeSpan:
				if span := strings.ReplaceAll(string(node.Text(source)), "\n", " "); ourCommand.MatchString(span) {
					p.mentions = append(p.mentions, p.parseShell(t, span, lineAt(source, node.FirstChild().(*ast.Text).Segment))...)
				}
			case *ast.CodeBlock:
				p.addBlock(t, source, node, "")
			case *ast.FencedCodeBlock:
				p.addBlock(t, source, node, string(node.Language(source)))
			}
			return ast.WalkContinue, nil
		}))
	return p
}

func lineAt(source []byte, segment text.Segment) int {
	return 1 + bytes.Count(source[:segment.Start], []byte("\n"))
}

// addAnchor names a heading as GitHub does.
func (p *page) addAnchor(heading string) {
	plain := strings.ReplaceAll(notInAnchor.ReplaceAllString(strings.ToLower(heading), ""), " ", "-")
	anchor := plain
	for repeat := 1; p.anchors[anchor]; repeat++ {
		anchor = fmt.Sprintf("%s-%d", plain, repeat)
	}
	p.anchors[anchor] = true
}

func (p *page) addBlock(t *testing.T, source []byte, block ast.Node, language string) {
	var script string
	lines := block.Lines().Sliced(0, block.Lines().Len())
	for _, line := range lines {
		script += string(line.Value(source))
	}
	isShell := language == "sh" || language == "bash" || language == "shell" || language == "console"
	if script == "" || !isShell && (language != "" || !ourCommand.MatchString(script)) {
		return
	}
	if strings.HasPrefix(script, "$ ") {
		script = withoutOutput(script)
	}
	p.calls = append(p.calls, p.parseShell(t, script, lineAt(source, lines[0]))...)
}

// withoutOutput blanks the lines of a terminal session that were not typed.
func withoutOutput(session string) string {
	return promptLine.ReplaceAllStringFunc(session, func(line string) string {
		if typed, found := strings.CutPrefix(line, "$ "); found {
			return typed
		}
		return "\n"
	})
}

// parseShell finds the commands of a script, and runs nothing. A variable stands for its own name.
func (p *page) parseShell(t *testing.T, script string, firstLine int) (calls []call) {
	file, err := syntax.NewParser().Parse(strings.NewReader(script), "")
	if err != nil {
		t.Errorf("%s:%d: %v. Mend the shell syntax, or fence the block as text", p.name, firstLine, err)
		return nil
	}
	expansion := &expand.Config{
		Env:      expand.FuncEnviron(func(name string) string { return name }),
		CmdSubst: func(io.Writer, *syntax.CmdSubst) error { return nil },
	}
	syntax.Walk(file, func(node syntax.Node) bool {
		command, isCommand := node.(*syntax.CallExpr)
		if !isCommand {
			return true
		}
		found := call{place: fmt.Sprintf("%s:%d", p.name, firstLine+int(node.Pos().Line())-1)}
		for _, assignment := range command.Assigns {
			found.variables = append(found.variables, assignment.Name.Value)
		}
		for _, word := range command.Args {
			if value := must(expand.Literal(expansion, word))(t); value != "sudo" {
				found.words = append(found.words, value)
			}
		}
		if len(found.words) > 0 {
			calls = append(calls, found)
		}
		return true
	})
	return calls
}
