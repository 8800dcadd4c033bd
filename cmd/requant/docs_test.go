package main

import (
	"cmp"
	"maps"
	"net/url"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/job"
)

func TestReferenceHasEveryCommandAndFlag(t *testing.T) {
	reference := readFile(t, "../../docs/commands.md")
	for _, command := range (&app{}).rootCommand().Commands() {
		flags := regexp.MustCompile(`--[a-z-]+`).FindAllString(command.Flags().FlagUsages(), -1)
		for _, name := range append(flags, command.Name()) {
			if !strings.Contains(reference, "`"+name) {
				t.Errorf("docs/commands.md lacks %s of %s", name, command.Name())
			}
		}
	}
}

func TestManualLinksResolve(t *testing.T) {
	pages, anchors, inReadme := readManual(t), map[string]map[string]bool{}, map[string]bool{}
	for _, p := range pages {
		anchors[p.name] = p.anchors
	}
	for _, p := range pages {
		for _, link := range p.links {
			address, target := must(url.Parse(link))(t), p.name
			if address.IsAbs() {
				continue
			}
			if address.Path != "" {
				target = filepath.Join(filepath.Dir(p.name), address.Path)
			}
			if p.name == "README.md" {
				inReadme[target] = true
			}
			if !exists(filepath.Join(repository, target)) {
				t.Errorf("%s links to %s, but there is no %s", p.name, link, target)
			} else if address.Fragment != "" && !anchors[target][address.Fragment] {
				t.Errorf("%s links to %s, but the anchors of %s are %v", p.name, link, target, slices.Sorted(maps.Keys(anchors[target])))
			}
		}
	}
	for _, p := range pages {
		if filepath.Dir(p.name) == "docs" && !inReadme[p.name] {
			t.Errorf("README.md does not link to %s: add it to the table of pages", p.name)
		}
	}
}

// allCalls returns the commands of the whole manual, in blocks and in running text.
func allCalls(t *testing.T) (calls []call) {
	for _, p := range readManual(t) {
		calls = slices.Concat(calls, p.calls, p.mentions)
	}
	return calls
}

func TestManualNamesRealMakeTargets(t *testing.T) {
	var rules string
	for _, path := range globAll(t, "Makefile", "*.mk", "*/*.mk") {
		rules += "\n" + readFile(t, path)
	}
	for _, c := range allCalls(t) {
		if c.words[0] != "make" {
			continue
		}
		for _, word := range c.words[1:] {
			if variable, _, sets := strings.Cut(word, "="); sets && !strings.Contains(rules, "$("+variable+")") && !strings.Contains(rules, "$$"+variable) {
				t.Errorf("%v: no makefile reads the variable %s", c, variable)
			} else if !sets && !strings.HasPrefix(word, "-") && !strings.Contains(rules, "\n"+word+":") {
				t.Errorf("%v: there is no target %s; `make help` lists them", c, word)
			}
		}
	}
}

func TestManualNamesRealCommandsAndFlags(t *testing.T) {
	for _, c := range allCalls(t) {
		if !ourProgram.MatchString(c.words[0]) {
			continue
		}
		command, rest := findCommand(t, c)
		for _, word := range rest {
			name, _, _ := strings.Cut(word, "=")
			if flag, isFlag := strings.CutPrefix(name, "--"); isFlag && command.Flag(flag) == nil {
				t.Errorf("%v: %s has no flag %s", c, command.CommandPath(), name)
			}
		}
	}
}

// Requests that the manual gives to temporal or curl.
func TestManualRequestsAreValid(t *testing.T) {
	for _, c := range allCalls(t) {
		for _, word := range c.words {
			if !strings.HasPrefix(word, "{") || !strings.Contains(word, `"source"`) {
				continue
			}
			var request interface{ Normalize() error } = &job.Convert{}
			if strings.Contains(word, `"candidate"`) {
				request = &job.Validate{}
			}
			if err := cmp.Or(job.Decode([]byte(word), request), request.Normalize()); err != nil {
				t.Errorf("%v: %v", c, err)
			}
		}
	}
}
