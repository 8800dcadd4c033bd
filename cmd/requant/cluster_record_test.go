//go:build cluster

package main

import (
	"encoding/base64"
	"encoding/json"
	"flag"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/requant-project/requant/client"
	"github.com/requant-project/requant/job"
)

var record = flag.String("record", "", "the `folder` in which to save the histories that it lacks")

func TestRecordHistories(t *testing.T) {
	if *record == "" {
		t.Skip("`make record-histories` runs this")
	}
	s := newSandbox(t)
	hub, source := s.heldHub(), s.copyOf(sample, "tiny-llama-fp8")
	server := s.devServer()
	working := s.worker()
	finish := func(name string, status int, id string) {
		s.run(status, "status", id, "--wait")
		s.saveHistory(name, client.Ref{ID: id})
	}
	for _, target := range job.Targets {
		command := briefly("convert", source, target, "--to", target)
		switch target {
		case job.ToNF4:
			command = append(command, "--max-shard-size", "1MB")
		case job.ToAWQ:
			command = append(command, "--calibration-samples", "4")
		case job.ToF16, job.ToF32:
			command = conversion(source, target, target)
		case job.ToGGUF:
			command = append(command, "--type", job.TypeBF16)
		case job.ToFP8:
			command[1] = job.ToBF16
		}
		finish(target, 0, s.submit(command...))
	}
	finish("validate", 0, s.submit(briefly("validate", source, job.ToNF4)...))
	finish("gate", exitGate, s.submit(briefly("convert", source, "gate", "--to", "nf4", "--max-kl", "0")...))
	finish("target", 0, s.submit(s.missingOnce(source, "target", "nf4")...))

	id := s.submit(conversion(hubModel, "retry", "nf4")...)
	hub.holds(working)
	working.kill()
	hub.release()
	working = s.worker()
	finish("retry", 0, id)

	id = s.submit(conversion(s.plainSource("plain", 6, 1<<22), "cancel", "f32", oneTensorEach)...)
	freezeInMidUnit(working, s.path("cancel"))
	s.temporal(0, "workflow", "cancel", "--workflow-id", id)
	working.signal(syscall.SIGCONT)
	finish("cancel", exitFailed, id)

	server.kill()
	server.args = append(server.args, "--dynamic-config-value", "limit.historyCount.suggestContinueAsNew=30")
	server.start()
	first := decode[client.Ref](s.run(0,
		briefly("convert", source, "continued", "--to", "awq", "--calibration-samples", "4", "--detach", "--json")...))
	finish("continued-last", 0, first.ID)
	s.saveHistory("continued-first", first)
	finish("target-continued", 0, s.submit(s.missingOnce(source, "target-continued", "awq")...))
}

var payloadData = regexp.MustCompile(`"data":"([^"]*)"`)

// saveHistory writes one event to a line, without this machine's paths and name. It keeps
// a history that is already there, since jobs like that one may still be running.
func (s *sandbox) saveHistory(name string, ref client.Ref) {
	path := filepath.Join(*record, name+".json")
	if exists(path) {
		return
	}
	var history struct{ Events []json.RawMessage }
	check(s.t, json.Unmarshal([]byte(s.historyJSON(ref.ID, "--run-id", ref.Run)), &history))
	hostname := must(os.Hostname())(s.t)
	scrub := strings.NewReplacer(s.dir, "/data", "@"+hostname, "@host", `"`+hostname+":", `"host:`).Replace
	var lines []string
	for _, event := range history.Events {
		lines = append(lines, payloadData.ReplaceAllStringFunc(scrub(string(must(json.Marshal(event))(s.t))),
			func(field string) string {
				data := must(base64.StdEncoding.DecodeString(payloadData.FindStringSubmatch(field)[1]))(s.t)
				return `"data":"` + base64.StdEncoding.EncodeToString([]byte(scrub(string(data)))) + `"`
			}))
	}
	writeFile(s.t, path, "{\"events\":[\n"+strings.Join(lines, ",\n")+"\n]}\n")
}
