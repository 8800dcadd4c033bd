//go:build cluster

package main

import (
	"net"
	"strconv"

	"go.temporal.io/server/common/testing/freeport"
)

// devServer is the real Temporal server of the stock temporal command, with its state in a file.
type devServer struct {
	*process
	sandbox *sandbox
	args    []string
}

// devServer starts one on loopback, and points the sandbox's variables at it. Settings are its dynamic config.
func (s *sandbox) devServer(settings ...string) *devServer {
	s.t.Helper()
	port := strconv.Itoa(freeport.MustGetFreePort())
	s.env["TEMPORAL_ADDRESS"] = net.JoinHostPort("127.0.0.1", port)
	server := &devServer{sandbox: s, args: []string{
		"server", "start-dev", "--headless", "--ip", "127.0.0.1", "--port", port, "--db-filename", s.path("temporal.db"),
		"--sqlite-pragma", "journal_mode=wal", "--sqlite-pragma", "synchronous=normal",
	}}
	for _, setting := range append(settings, "frontend.enableServerVersionCheck=false") {
		server.args = append(server.args, "--dynamic-config-value", setting)
	}
	server.start()
	return server
}

// start also starts it again after a kill.
func (d *devServer) start() {
	d.sandbox.t.Helper()
	d.process = d.sandbox.launch("temporal", d.args...).says("Temporal Server:")
}

// temporal runs the stock command, which must exit with a status.
func (s *sandbox) temporal(status int, args ...string) *process {
	s.t.Helper()
	return s.launch("temporal", args...).exits(status)
}

// historyJSON is what an operator gives to `requant replay`.
func (s *sandbox) historyJSON(id string, flags ...string) string {
	s.t.Helper()
	return s.temporal(0, append([]string{"workflow", "show", "--workflow-id", id, "--output", "json"},
		flags...)...).stdout.String()
}
