// Package worker runs requant's workflows and activities on a Temporal server: it
// connects, chooses devices, and sizes its slots to the machine.
package worker

import (
	"cmp"
	"fmt"
	"log/slog"
	"os"
	"runtime"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"go.temporal.io/sdk/interceptor"
	sdk "go.temporal.io/sdk/worker"

	"github.com/requant-project/requant/activities"
	"github.com/requant-project/requant/internal/build"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/workflows"
)

// Options configures a worker.
type Options struct {
	// Device is auto for every GPU, cpu for none, cuda for every GPU and at least one, or cuda:N.
	Device string
	// Driver defaults to that of this build.
	Driver GPUDriver
	// Store defaults to every kind that requant has.
	Store storage.Store
	Roots *storage.Roots
	// Slots is how many CPU activities run at once, beside one calibrated block. Zero follows the cores and the memory.
	Slots int
	// Drain is how long Stop lets running activities finish.
	Drain time.Duration
	// HeartbeatTimeout defaults to workflows.HeartbeatTimeout. Activities derive the pace of their heartbeats from it.
	HeartbeatTimeout time.Duration
	// Private says that the server ends with this process.
	Private bool
	Logger  *slog.Logger
}

// Worker is a running worker.
type Worker struct {
	// Devices describes the CPU, and each GPU in use.
	Devices []string
	// Hint names the GPUs that cannot be used, and says why.
	Hint  string
	Slots int
	// Failed delivers the error after which the worker stops polling, as when its namespace is deleted.
	Failed chan error

	connection *Connection
	host       *activities.Host
	gpus       *gpuPool
	metrics    *metrics
	cpuPollers []sdk.Worker
	gpuPollers []sdk.Worker
	stopGPU    func()
	draining   atomic.Bool
}

// Start polls the CPU queues and, with GPUs, the GPU queues.
func Start(connection *Connection, options Options) (*Worker, error) {
	// Otherwise the SDK hashes the whole executable, which takes longer than a small job.
	sdk.SetBinaryChecksum(build.Version())
	gpus := findGPUs(cmp.Or[GPUDriver](options.Driver, hostDriver{}), options.Device)
	gpus.openAll(!options.Private) // a worker that stays may see a full GPU become free
	if err := gpus.insist(options.Device); err != nil {
		return nil, err
	}
	if options.Store == nil {
		options.Store = storage.Any{}
	}
	if options.Slots == 0 {
		options.Slots = defaultSlots(runtime.GOMAXPROCS(0), memoryLimit())
	}
	options.HeartbeatTimeout = cmp.Or(options.HeartbeatTimeout, workflows.HeartbeatTimeout)
	if options.Private {
		// This worker dies only with its server. Silence means that the process is suspended,
		// and a retry would lose work.
		options.HeartbeatTimeout = 0
	}
	processor := newProcessor(gpus)
	w := &Worker{
		Devices: append([]string{processor.name}, gpus.names()...), Hint: gpus.hint(options.Device),
		Slots: options.Slots, Failed: make(chan error, 1),
		connection: connection, gpus: gpus, metrics: newMetrics(gpus),
		host: &activities.Host{
			Store: options.Store, Roots: options.Roots, Cluster: cluster{connection, options.Private, gpus.count() > 0},
		},
	}
	w.stopGPU = sync.OnceFunc(func() { stopAll(w.gpuPollers) })
	gpus.onBroken = func(err error) {
		options.Logger.Error("A GPU has stopped working, so this worker takes no more GPU work until it is restarted",
			"error", err)
		// A private worker that was told to use a GPU keeps polling, so that its job fails: no other worker will come.
		if !options.Private || options.Device == job.DefaultDevice {
			go w.stopGPU()
		}
	}
	general := w.poller(job.Queue, options.Slots, processor, options)
	workflows.Register(general)
	w.cpuPollers = []sdk.Worker{general, w.poller(job.BlockQueue, 1, processor, options)}
	if gpus.count() > 0 {
		w.gpuPollers = []sdk.Worker{
			w.poller(job.GPUQueue, 1, gpus, options), // an activity takes all the GPUs
			w.poller(job.GPUProbeQueue, 2, gpus, options),
		}
	}
	for _, poller := range slices.Concat(w.cpuPollers, w.gpuPollers) {
		if err := poller.Start(); err != nil {
			w.Stop()
			return nil, fmt.Errorf("starting the worker: %w", err)
		}
	}
	return w, nil
}

func (w *Worker) poller(queue string, slots int, devices activities.Devices, options Options) sdk.Worker {
	hostname, _ := os.Hostname() // without one, the process id still names the worker
	interceptors := []interceptor.WorkerInterceptor{
		&observer{metrics: w.metrics, logger: options.Logger}, &heartbeatTimeout{timeout: options.HeartbeatTimeout},
	}
	poller := sdk.New(w.connection.Client, queue, sdk.Options{
		Identity:                           job.WorkerIdentity(fmt.Sprintf("%d@%s", os.Getpid(), hostname), w.Devices),
		MaxConcurrentActivityExecutionSize: slots,
		DisableWorkflowWorker:              queue != job.Queue,
		WorkerStopTimeout:                  options.Drain,
		// Activities pace their own heartbeats, which carry progress out and cancellation in.
		MaxHeartbeatThrottleInterval: 500 * time.Millisecond,
		// How long a workflow task waits for the worker that has the workflow cached, which may be dead.
		StickyScheduleToStartTimeout: time.Second,
		// Activities keep every core busy, so a workflow may wait for one.
		DeadlockDetectionTimeout: 8 * time.Second,
		Interceptors:             interceptors,
		OnFatalError: func(err error) {
			select {
			case w.Failed <- err:
			default:
			}
		},
	})
	poller.RegisterActivity(w.host.On(devices))
	return poller
}

// Stop takes no more work, and waits up to Options.Drain for what is running. The rest moves to other workers.
func (w *Worker) Stop() {
	w.draining.Store(true)
	var stopping sync.WaitGroup
	stopping.Go(w.stopGPU)
	stopAll(w.cpuPollers)
	stopping.Wait()
	w.gpus.close()
	w.host.Close()
}

func stopAll(pollers []sdk.Worker) {
	var stopping sync.WaitGroup
	for _, poller := range pollers {
		stopping.Go(poller.Stop)
	}
	stopping.Wait()
}
