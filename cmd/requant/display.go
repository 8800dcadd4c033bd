package main

import (
	"context"
	"fmt"
	"io"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/vbauerster/mpb/v8"
	"github.com/vbauerster/mpb/v8/decor"
	"golang.org/x/term"

	"github.com/requant-project/requant/client"
	"github.com/requant-project/requant/job"
)

var phaseLabels = map[job.Phase]string{
	job.PhasePlan: "Downloading", job.PhaseConvert: "Converting", job.PhaseBackward: "Backward pass",
	job.PhaseSearch: "Searching", job.PhaseWeights: "Comparing weights", job.PhaseForward: "Forward pass",
	job.PhaseGradient: "Gradient check",
}

// With no terminal, a phase gets a line once it has a rate to show, and more at intervals.
const firstLineDelay, lineInterval = time.Second, 10 * time.Second

// display shows a job's progress: as bars on a terminal, and otherwise as plain lines.
type display struct {
	out     io.Writer
	bars    *mpb.Progress
	printed map[string]bool
	// private is set if the server and the worker are in this process, and so cannot be missing.
	private bool

	phase    job.Phase
	bar      *mpb.Bar
	meter    rateMeter
	caption  atomic.Value
	nextLine time.Time
}

func newDisplay(out *os.File) *display {
	d := &display{out: out, printed: map[string]bool{}}
	// A terminal that reports no size, as in some containers, gets lines: mpb would draw nothing on it.
	if _, rows, err := term.GetSize(int(out.Fd())); err == nil && rows > 1 && os.Getenv("TERM") != "dumb" {
		d.bars = mpb.New(mpb.WithOutput(out), mpb.WithWidth(30))
		d.out = d.bars
	}
	return d
}

// interval is the time between updates of the display.
func (d *display) interval() time.Duration {
	if d.bars != nil {
		return 500 * time.Millisecond
	}
	return firstLineDelay
}

func (d *display) show(snapshot *client.Snapshot) {
	d.showPlan(snapshot.Plan, snapshot.Device)
	d.printOnce(snapshot.Chosen)
	d.showWait(snapshot.Waiting)
	if snapshot.IsStepWaiting {
		d.printOnce(waitLine(snapshot.Waiting))
	}
	for _, retry := range snapshot.Retries {
		d.printOnce(fmt.Sprintf("Trying %s again (attempt %d): %s.", retry.Step, retry.Attempt, retry.Cause))
	}
	label := phaseLabels[snapshot.Phase]
	inBytes := snapshot.Phase == job.PhasePlan || snapshot.Phase == job.PhaseConvert
	if snapshot.Phase == job.PhaseConvert && snapshot.Calibrates() {
		label, inBytes = "Calibrating", false
	}
	if label == "" || snapshot.Total == 0 {
		return
	}
	if snapshot.Phase != d.phase {
		d.begin(snapshot.Phase, label)
	}
	share := float64(snapshot.Done) / float64(snapshot.Total)
	caption := d.meter.describe(time.Now(), snapshot.Done, snapshot.Total, inBytes)
	if d.bar != nil {
		d.caption.Store(caption)
		d.bar.SetCurrent(min(int64(share*barSteps), barSteps-1))
	} else if time.Now().After(d.nextLine) {
		d.nextLine = time.Now().Add(lineInterval)
		fmt.Fprintf(d.out, "%s: %.0f%%%s\n", label, 100*share, caption)
	}
}

func (d *display) showWait(reason string) {
	if reason != "" && !d.private {
		d.printOnce(waitLine(reason))
	}
}

func waitLine(reason string) string { return "Waiting: " + reason + "." }

// printWaits prints each reason once, for a command that waits on the Hub itself rather than in a job.
func printWaits(ctx context.Context) context.Context {
	var printed sync.Map
	return job.WithWaitListener(ctx, func(reason string) {
		if _, wasPrinted := printed.LoadOrStore(reason, true); reason != "" && !wasPrinted {
			fmt.Fprintln(os.Stderr, waitLine(reason))
		}
	})
}

func (d *display) showPlan(plan *job.Overview, device *job.Device) {
	if plan != nil {
		d.printOnce(describePlan(*plan, *device))
	}
	if device != nil {
		d.printOnce(device.Hint)
	}
}

const barSteps = 1000

func (d *display) begin(phase job.Phase, label string) {
	d.finishBar(true)
	d.phase, d.meter = phase, rateMeter{}
	d.nextLine = time.Now().Add(firstLineDelay)
	if d.bars != nil {
		d.caption.Store("")
		caption := decor.Any(func(decor.Statistics) string { return d.caption.Load().(string) })
		name := decor.Name(label, decor.WC{W: 18, C: decor.DindentRight})
		d.bar = d.bars.AddBar(barSteps, mpb.PrependDecorators(name),
			mpb.AppendDecorators(decor.NewPercentage("%d"), decor.OnComplete(caption, "")))
	}
}

func (d *display) finishBar(completed bool) {
	switch {
	case d.bar == nil:
	case completed:
		d.bar.SetCurrent(barSteps)
	default:
		d.bar.Abort(false)
	}
}

func (d *display) printOnce(line string) {
	if line != "" && !d.printed[line] {
		d.printed[line] = true
		fmt.Fprintln(d.out, printable(line))
	}
}

func (d *display) close(completed bool) {
	if d.bars != nil {
		d.finishBar(completed)
		d.bars.Wait()
	}
}

// rateMeter measures the last half minute only, so the shards that a resumed job reuses do not inflate the rate.
type rateMeter struct{ samples []progressSample }

type progressSample struct {
	at   time.Time
	done int64
}

func (m *rateMeter) describe(now time.Time, done, total int64, inBytes bool) string {
	// Progress drops after a retry, and the measurement then starts again.
	if len(m.samples) > 0 && done < m.samples[len(m.samples)-1].done {
		m.samples = nil
	}
	m.samples = append(m.samples, progressSample{now, done})
	for len(m.samples) > 2 && now.Sub(m.samples[1].at) > 30*time.Second && m.samples[1].done < done {
		m.samples = m.samples[1:]
	}
	first := m.samples[0]
	if done <= first.done {
		return ""
	}
	rate := float64(done-first.done) / now.Sub(first.at).Seconds()
	left := ", " + formatSeconds(float64(total-done)/rate) + " left"
	if inBytes {
		return fmt.Sprintf(", %v/s%s", job.ByteSize(rate), left)
	}
	return left
}
