package main

import (
	"regexp"
	"strings"
	"testing"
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
