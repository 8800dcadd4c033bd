package main

import (
	"errors"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu"
	"github.com/requant-project/requant/worker"
)

var errFull, errPoisoned = errors.New("the card is full"), errors.New("an illegal memory access was encountered")

// fakeDriver has one card, which computes on the CPU.
type fakeDriver struct {
	fullFor  atomic.Int32
	poisoned atomic.Bool
}

type fakeCard struct{ tensor.Backend }

func (fakeCard) Name() string { return "cuda:0 (Fake)" }

func (*fakeDriver) Count() (int, error)          { return 1, nil }
func (*fakeDriver) Name(int) (string, error)     { return "Fake", nil }
func (*fakeDriver) IsOutOfMemory(err error) bool { return errors.Is(err, errFull) }

func (d *fakeDriver) Open(int) (tensor.Backend, error) {
	switch {
	case d.poisoned.Load():
		return nil, errPoisoned
	case d.fullFor.Add(-1) >= 0:
		return nil, errFull
	}
	return fakeCard{cpu.Default()}, nil
}

func TestPoisonedCardIsGivenUpAndAutoGoesOnWithoutIt(t *testing.T) {
	s := newSandbox(t)
	connection, driver := s.bareServer(), &fakeDriver{}
	running := must(worker.Start(connection,
		worker.Options{Device: "auto", Driver: driver, Logger: slog.New(slog.DiscardHandler)}))(t)
	t.Cleanup(running.Stop)
	monitor := httptest.NewServer(running.Monitor())
	defer monitor.Close()
	convert := func(output, wantDevice string, wantHealth int) {
		t.Helper()
		s.run(0, briefly("convert", sample, output, "--to", "nf4")...)
		if device := readReport(t, s.path(output)).Device; !strings.HasPrefix(device, wantDevice) {
			t.Errorf("the report of %s names the device %q, want %s", output, device, wantDevice)
		}
		if status, body := get(t, monitor.URL+"/healthz"); status != wantHealth {
			t.Errorf("the health after %s is %d: %s", output, status, body)
		}
	}
	driver.fullFor.Store(2) // the attempt, and the self-test after it
	convert("full", "cuda:0", http.StatusOK)
	s.run(exitFailed, briefly("convert", sample, "other", "--to", "nf4", "--device", "cuda:3")...).says("no cuda:3")

	driver.poisoned.Store(true)
	convert("poisoned", "cpu", http.StatusServiceUnavailable)
	if _, metrics := get(t, monitor.URL+"/metrics"); !strings.Contains(metrics, "requant_usable_cards 0") {
		t.Errorf("the metrics still count the card:\n%s", metrics)
	}
}

func TestJobThatInsistsOnACardSaysThatNoneIsThere(t *testing.T) {
	s := newSandbox(t)
	s.serve()
	s.start(briefly("convert", sample, "out", "--to", "nf4", "--device", "cuda")...).says("no GPU worker is polling")
	absent(t, s.path("out"))
}
