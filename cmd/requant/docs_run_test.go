package main

import (
	"fmt"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/spf13/cobra"
	"github.com/spf13/pflag"
)

// standIns replace the values of flags that would take long, suit only another model,
// or need a file, a card or a port. Paths are relative to the sandbox.
var standIns = map[string]string{
	"samples": "1", "seq-len": "32", "calibration-samples": "4", "tune": "2",
	"max-kl": "10", "target-kl": "10", "target-size": "3MB", "skip": "layers.0",
	"text": "text.txt", "calibration": "text.txt", "allow": ".",
	"device": "cpu", "listen": "127.0.0.1:0", "metrics": "127.0.0.1:0",
}

var hubName = regexp.MustCompile(`^\w[\w.-]*/[\w.@-]+$`)

// example is a command of the manual, with stand-ins for all that a test lacks.
type example struct {
	args []string
	// onCluster is set for a command that is given TEMPORAL_ADDRESS.
	onCluster bool
}

func findCommand(t *testing.T, c call) (command *cobra.Command, rest []string) {
	root := (&app{}).rootCommand()
	root.InitDefaultCompletionCmd()
	root.InitDefaultHelpCmd()
	command, rest, err := root.Find(c.words[1:])
	if err != nil {
		t.Fatalf("%v: %v", c, err)
	}
	command.InitDefaultHelpFlag()
	command.InitDefaultVersionFlag()
	return command, rest
}

func newExample(t *testing.T, c call) example {
	command, rest := findCommand(t, c)
	if err := command.ParseFlags(rest); err != nil {
		t.Fatalf("%v: %v. In a shell block, give a real value for any flag that takes a number or a choice", c, err)
	}
	e := example{args: strings.Fields(command.CommandPath())[1:], onCluster: slices.Contains(c.variables, "TEMPORAL_ADDRESS")}
	roles := strings.Fields(command.Use)[1:]
	for i, written := range command.Flags().Args() {
		switch {
		case command.Name() == "doctor":
			e.args = append(e.args, ".")
		case i < len(roles):
			e.args = append(e.args, standInFor(roles[i], written))
		default:
			e.args = append(e.args, written)
		}
	}
	command.Flags().VisitAll(func(flag *pflag.Flag) {
		standIn, replaced := standIns[flag.Name]
		list, repeatable := flag.Value.(pflag.SliceValue)
		switch {
		case replaced && flag.Changed, flag.Name == "samples", flag.Name == "seq-len":
			e.args = append(e.args, "--"+flag.Name+"="+standIn)
		case repeatable:
			for _, value := range list.GetSlice() {
				e.args = append(e.args, "--"+flag.Name+"="+value)
			}
		case flag.Changed:
			e.args = append(e.args, "--"+flag.Name+"="+flag.Value.String())
		}
	})
	return e
}

// standInFor replaces an argument, by its name in the command's usage.
func standInFor(role, written string) string {
	switch {
	case role == "SOURCE" && hubName.MatchString(written):
		return hubModel
	case role == "SOURCE":
		return sample
	case role == "OUTPUT", role == "CANDIDATE", role == "ID", role == "HISTORY.json":
		return role
	}
	return written
}

// has reports whether any of the words is among the arguments.
func (e example) has(words ...string) bool {
	return slices.ContainsFunc(words, func(word string) bool { return slices.Contains(e.args, word) })
}

func (e example) onlyHelps() bool { return e.has("help", "--help=true") }

// checkAsWritten has a request checked with no stand-ins. Detached, it then stops for want of a server.
func checkAsWritten(s *sandbox, written []string) {
	args := append(slices.Clone(written), "--detach")
	if at := slices.Index(args, "plan"); at >= 0 {
		args[at] = "convert"
		args = append(args, "OUTPUT")
	}
	s.run(exitFailed, args...).says(errNoServer.Error())
}

// run sets the stage for the example, which must then succeed.
func (e example) run(s *sandbox) {
	hub, args := s.heldHub(), slices.Clone(e.args)
	writeFile(s.t, s.path("text.txt"), readFile(s.t, filepath.Join(repository, "formats/corpus/passage.txt")))
	if !e.has("cancel") { // which needs a job that is still running
		hub.release()
	}
	if e.onCluster || e.has("jobs", "status", "cancel", "delete", "worker", "--detach=true") {
		s.serve()
	}
	for i, arg := range args {
		switch arg {
		case "CANDIDATE":
			s.run(0, conversion(sample, arg, "nf4")...)
		case "ID":
			args[i] = s.submit(conversion(hubModel, "OUTPUT", "nf4")...)
			if e.has("delete") { // which needs a job that has ended
				s.run(0, "status", args[i], "--wait")
			}
		case "HISTORY.json":
			writeFile(s.t, s.path(arg), readFile(s.t, filepath.Join(repository, "workflows/testdata/nf4.json")))
		}
	}
	switch {
	case e.onlyHelps():
		s.run(0, args...)
	case e.has("serve"):
		s.start(append(args, "--listen="+standIns["listen"])...).says("?token=").signal(syscall.SIGTERM).exits(0)
	case e.has("worker"):
		s.start(args...).says("Worker started").signal(syscall.SIGTERM).exits(0)
	case e.has("--detach=true"):
		s.run(0, "status", s.submit(args...), "--wait")
	default:
		s.run(0, args...)
	}
}

// Every requant command in a shell block runs, on the sample. Those that are then the same run once.
func TestManualCommandsRun(t *testing.T) {
	t.Parallel()
	seen := map[string]bool{}
	for _, p := range readManual(t) {
		for _, c := range p.calls {
			if !ourProgram.MatchString(c.words[0]) {
				continue
			}
			t.Run(c.place, func(t *testing.T) {
				e := newExample(t, c)
				key := fmt.Sprint(e)
				repeated := seen[key]
				seen[key] = true
				s := newSandbox(t)
				t.Logf("%v\nIf this fails only for want of a file or on so small a model, add to standIns.", c)
				if e.has("convert", "validate", "plan") && !e.onlyHelps() {
					checkAsWritten(s, c.words[1:])
				}
				if !repeated {
					e.run(s)
				}
			})
		}
	}
	if len(seen) == 0 {
		t.Error("found no command in the manual")
	}
}
