package job

import (
	"strings"
	"unicode/utf8"
)

// Requests, plans and results travel as JSON, which replaces bytes that are not UTF-8 with U+FFFD.
// A path with such bytes would arrive as another path, so it is refused before it is encoded.

// CheckPath refuses a path that JSON cannot carry.
func CheckPath(path string) error {
	if !utf8.ValidString(path) {
		return Refuse("the path %q is not valid UTF-8: rename it", path)
	}
	return nil
}

// requireUTF8 is CheckPath for a field of a request.
func requireUTF8(flag, value string) error {
	if !utf8.ValidString(value) {
		return usageErrorf(flag, "must be valid UTF-8, which %q is not", value)
	}
	return nil
}

// checkOutput also rejects U+FFFD, since another client's JSON encoder may already have replaced the bad bytes.
func checkOutput(output string) error {
	if err := required("output", output); err != nil {
		return err
	}
	if strings.ContainsRune(output, utf8.RuneError) {
		return usageErrorf("output", "must be valid UTF-8, and %+q has U+FFFD in place of bytes that were not", output)
	}
	return nil
}
