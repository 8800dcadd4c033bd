package main

import (
	"cmp"
	"crypto/rand"
	"fmt"
	"net"
	"net/url"
	"os"
	"strconv"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/ui"
	"github.com/requant-project/requant/worker"
)

const (
	defaultListen  = "127.0.0.1:8642"
	minTokenLength = 16
)

// webUI is the UI's options and its socket, which is taken first so that a wrong --listen fails at once.
type webUI struct {
	ui.Options
	listener net.Listener
	// address is the URL to open, with the token in it.
	address string
}

func (w *webUI) listen(address string) error {
	w.Token = cmp.Or(os.Getenv("REQUANT_TOKEN"), rand.Text())
	if len(w.Token) < minTokenLength || url.QueryEscape(w.Token) != w.Token {
		return fmt.Errorf("REQUANT_TOKEN must be %d or more letters, digits, dashes and underscores", minTokenLength)
	}
	host, _, err := net.SplitHostPort(cmp.Or(address, defaultListen))
	if err != nil {
		problem := fmt.Sprintf("must be HOST:PORT, such as %s, not %q", defaultListen, address)
		return &job.UsageError{Flag: "listen", Problem: problem}
	}
	w.listener, err = net.Listen("tcp", cmp.Or(address, defaultListen))
	if err != nil && address == "" {
		w.listener, err = net.Listen("tcp", net.JoinHostPort(host, "0"))
	}
	if err != nil {
		return fmt.Errorf("serving the UI: %w", err)
	}
	bound := w.listener.Addr().(*net.TCPAddr)
	if bound.IP.IsUnspecified() {
		name, _ := os.Hostname() // without one, the UI still answers to its addresses
		w.Hosts = append(w.Hosts, name)
		host = "localhost"
	}
	w.Hosts = append(w.Hosts, host)
	w.address = "http://" + net.JoinHostPort(host, strconv.Itoa(bound.Port)) + "/?token=" + w.Token
	return nil
}

// start serves until the listener closes.
func (w *webUI) start(connection *worker.Connection) {
	w.Jobs = jobsOn(connection)
	serveHTTP(w.listener, ui.New(w.Options))
}
