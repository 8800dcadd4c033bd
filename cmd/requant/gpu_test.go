package main

import (
	"errors"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu"
	"github.com/requant-project/requant/worker"
)

var errFull, errPoisoned = errors.New("the card is full"), errors.New("an illegal memory access was encountered")

// fakeDriver has one card, which computes on the CPU.
type fakeDriver struct {
	fullFor  atomic.Int32
	poisoned atomic.Bool
	// opened and closed count contexts.
	opened, closed, trims atomic.Int32
}

type fakeCard struct {
	tensor.Backend
	fault error
}

func (c fakeCard) Close() error { return errors.Join(c.fault, c.Backend.Close()) }

func (fakeCard) Name() string { return "cuda:0 (Fake)" }

func (*fakeDriver) Count() (int, error)          { return 1, nil }
func (*fakeDriver) Name(int) (string, error)     { return "Fake", nil }
func (*fakeDriver) Check(int) error              { return nil }
func (*fakeDriver) IsOutOfMemory(err error) bool { return errors.Is(err, errFull) }

func (d *fakeDriver) fault() error {
	switch {
	case d.poisoned.Load():
		return errPoisoned
	case d.fullFor.Add(-1) >= 0:
		return errFull
	}
	return nil
}

func (d *fakeDriver) Open(int) (worker.GPUContext, error) {
	if err := d.fault(); err != nil {
		return nil, err
	}
	d.opened.Add(1)
	return fakeContext{d}, nil
}

type fakeContext struct{ *fakeDriver }

func (c fakeContext) Backend() tensor.Backend { return fakeCard{cpu.Default(), c.fault()} }

func (c fakeContext) Trim() error {
	c.trims.Add(1)
	return nil
}

func (c fakeContext) Close() error {
	c.closed.Add(1)
	return nil
}

func (s *sandbox) workerOn(driver worker.GPUDriver) *worker.Worker {
	running := must(worker.Start(s.bareServer(),
		worker.Options{Device: "auto", Driver: driver, Logger: slog.New(slog.DiscardHandler)}))(s.t)
	s.t.Cleanup(running.Stop)
	return running
}

func TestCalibrationMakesOneContextAndAnIdleCardGetsItsMemoryBack(t *testing.T) {
	s, driver := newSandbox(t), &fakeDriver{}
	running := s.workerOn(driver)
	s.run(0, briefly("convert", sample, "out", "--to", "awq", "--calibration-samples", "2")...).says("on cuda:0")
	for start := time.Now(); driver.trims.Load() == 0; time.Sleep(50 * time.Millisecond) {
		if time.Since(start) > deadline {
			t.Fatal("the idle card was never trimmed")
		}
	}
	if opened, closed := driver.opened.Load(), driver.closed.Load(); opened != 1 || closed != 0 {
		t.Errorf("%d contexts were made and %d closed, want one that stays open", opened, closed)
	}
	running.Stop()
	if closed := driver.closed.Load(); closed != 1 {
		t.Errorf("the worker has stopped, and closed %d contexts", closed)
	}
}

func TestPoisonedCardIsGivenUpAndAutoGoesOnWithoutIt(t *testing.T) {
	s, driver := newSandbox(t), &fakeDriver{}
	driver.fullFor.Store(3) // at the start, for the first attempt, and for the self-test after it
	running := s.workerOn(driver)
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
	convert("full", "cuda:0", http.StatusOK)
	s.run(exitFailed, briefly("convert", sample, "other", "--to", "nf4", "--device", "cuda:3")...).says("no cuda:3")

	driver.poisoned.Store(true)
	convert("poisoned", "cpu", http.StatusServiceUnavailable)
	if notes := readReport(t, s.path("poisoned")).Notes; !strings.Contains(strings.Join(notes, " "), errPoisoned.Error()) {
		t.Errorf("the report does not say why the job left the card: %q", notes)
	}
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
