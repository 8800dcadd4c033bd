package main

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

// under starts requant with a limit, given as the arguments of ulimit.
func (s *sandbox) under(limit string, args ...string) *process {
	s.t.Helper()
	script := "ulimit " + limit + ` && exec "$0" "$@"`
	return s.launch("sh", append([]string{"-c", script, must(os.Executable())(s.t)}, args...)...)
}

func TestJobThatCannotFitInMemoryIsRefused(t *testing.T) {
	s := newSandbox(t)
	s.env["GOMAXPROCS"] = "2" // each thread's stack counts towards the limit
	command := []string{"convert", sample, "out", "--to", "awq", "--seq-len", "512", "--calibration-samples", "64",
		"--tune", "1"}
	s.under("-d 400000", command...).exits(exitFailed).says("too little memory", "ulimit -d")
	absent(t, s.path("out"), workFolder(s.path("out")))
}

func TestRunningOutOfMemoryGivesOneLine(t *testing.T) {
	s := newSandbox(t)
	// The file is sparse, and replay reads all of it.
	huge := must(os.Create(s.path("history.json")))(t)
	check(t, huge.Truncate(4<<30))
	check(t, huge.Close())
	ended := s.under("-d 400000", "replay", huge.Name(), "--json").exits(exitFailed)
	if message := ended.stderr.String(); !strings.HasPrefix(message, "requant: out of memory") ||
		strings.Count(message, "\n") != 1 {
		t.Errorf("want one line: %.2000s", message)
	}
	if document := decode[struct{ Error string }](ended); !strings.Contains(document.Error, "ulimit -d") {
		t.Errorf("the document says %q", document.Error)
	}
}

func TestCommandUnderAMemoryLimitBehavesAsAnyOther(t *testing.T) {
	const roomy = "-d 16000000"
	s := newSandbox(t)
	hub := s.heldHub()
	s.under(roomy, "convert").exits(exitUsage).says("SOURCE and OUTPUT")
	command := conversion(hubModel, "out", "fp16")
	interrupted := s.under(roomy, command...)
	hub.holds(interrupted)
	interrupted.signal(syscall.SIGINT).exits(exitFailed).says("interrupted")
	killed := s.under(roomy, command...)
	hub.holds(killed)
	killed.kill() // it returns once every process that holds the output pipes has ended
	hub.release()
	s.under(roomy, command...).exits(0)
	if format := readReport(t, s.path("out")).Candidate.Format; format != "f16" {
		t.Errorf("the output is %s", format)
	}
}

func TestUnusableTempDirIsFoundBeforeTheWork(t *testing.T) {
	s := newSandbox(t)
	s.env["TMPDIR"] = s.path("missing")
	s.refuses(briefly("convert", sample, "out", "--to", "nf4"), "TMPDIR", s.path("missing"))
	absent(t, s.path("out"), workFolder(s.path("out")))
	s.run(0, conversion(sample, "out", "nf4")...)
	s.refuses(briefly("validate", sample, "out"), "TMPDIR")
	s.env["TMPDIR"] = s.mount("16k")
	s.refuses(briefly("validate", sample, "out"), "TMPDIR", "free")
}

func TestPathsThatAreNotUTF8AreNamedAndNeverAltered(t *testing.T) {
	const latin1, quoted = "caf\xe9", `caf\xe9`
	s := newSandbox(t)
	s.run(exitUsage, conversion(sample, latin1, "nf4")...).says(quoted, "UTF-8")

	source := s.copyOf(sample, "source")
	writeFile(t, filepath.Join(source, "LICENSE-"+latin1+".txt"), "terms")
	s.run(0, conversion(source, "converted", "nf4")...).says(quoted)
	if leftOut := readReport(t, s.path("converted")).LeftOut; len(leftOut) != 1 ||
		!strings.Contains(leftOut[0].Reason, "UTF-8") {
		t.Errorf("the report leaves out %v", leftOut)
	}

	odd := s.path(latin1)
	check(t, os.Mkdir(odd, 0o755))
	check(t, os.Symlink(odd, s.path("link")))
	s.refuses(conversion(sample, "link/out", "nf4"), quoted, "UTF-8")
	absent(t, s.path("caf\uFFFD"), s.path("out"))
	s.dir = odd
	s.run(exitUsage, conversion(sample, "out", "nf4")...).says(quoted, "UTF-8")
	if left := must(os.ReadDir(odd))(t); len(left) > 0 {
		t.Errorf("the refused jobs left %v", left)
	}
}
