package main

import (
	"encoding/json"
	"log/slog"
	"os"
	"strings"
	"unicode"
)

// print writes a command's result: the document with --json, and otherwise whatever text writes.
func (a *app) print(document any, text func()) error {
	if a.json {
		return a.printJSON(document)
	}
	text()
	return nil
}

func (a *app) printJSON(document any) error {
	a.printed = true
	encoder := json.NewEncoder(os.Stdout)
	encoder.SetIndent("", "  ")
	encoder.SetEscapeHTML(false)
	return encoder.Encode(document)
}

// logger writes to stderr from a level on, or everything with --verbose.
func (a *app) logger(level slog.Level) *slog.Logger {
	if a.verbose {
		level = slog.LevelDebug
	}
	options := &slog.HandlerOptions{Level: level}
	if a.json {
		return slog.New(slog.NewJSONHandler(os.Stderr, options))
	}
	return slog.New(slog.NewTextHandler(os.Stderr, options))
}

// silent is above every level. A command that follows a job prints its failures itself, and needs no log.
const silent = slog.LevelError + 1

// printable keeps names from a checkpoint from acting as terminal controls.
func printable(text string) string {
	return strings.Map(func(r rune) rune {
		if unicode.IsControl(r) && r != '\n' && r != '\t' {
			return unicode.ReplacementChar
		}
		return r
	}, text)
}
