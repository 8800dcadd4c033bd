package worker

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net/http"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"go.temporal.io/api/serviceerror"
	"go.temporal.io/api/workflowservice/v1"
	"go.temporal.io/sdk/activity"
	"go.temporal.io/sdk/interceptor"
)

type metrics struct {
	registry *prometheus.Registry
	running  *prometheus.GaugeVec
	seconds  *prometheus.HistogramVec
}

func newMetrics(gpus *gpuPool) *metrics {
	registry := prometheus.NewRegistry()
	registry.MustRegister(collectors.NewGoCollector(),
		collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}))
	factory := promauto.With(registry)
	usable := prometheus.GaugeOpts{Name: "requant_usable_cards", Help: "GPUs on which this worker takes work."}
	factory.NewGaugeFunc(usable, func() float64 {
		if gpus.isBroken() {
			return 0
		}
		return float64(gpus.count())
	})
	return &metrics{
		registry: registry,
		running: factory.NewGaugeVec(prometheus.GaugeOpts{
			Name: "requant_activities_running", Help: "Activities in progress.",
		}, []string{"activity"}),
		seconds: factory.NewHistogramVec(prometheus.HistogramOpts{
			Name: "requant_activity_seconds", Help: "Attempts that have ended, by how long they took.",
			Buckets: prometheus.ExponentialBuckets(0.05, 4, 9),
		}, []string{"activity", "outcome"}),
	}
}

// observer counts and logs every attempt of an activity.
type observer struct {
	interceptor.WorkerInterceptorBase
	metrics *metrics
	logger  *slog.Logger
}

func (o *observer) InterceptActivity(
	_ context.Context, next interceptor.ActivityInboundInterceptor,
) interceptor.ActivityInboundInterceptor {
	return &observedActivity{interceptor.ActivityInboundInterceptorBase{Next: next}, o}
}

type observedActivity struct {
	interceptor.ActivityInboundInterceptorBase
	observer *observer
}

func (a *observedActivity) ExecuteActivity(ctx context.Context, input *interceptor.ExecuteActivityInput) (any, error) {
	info, start, metrics := activity.GetInfo(ctx), time.Now(), a.observer.metrics
	logger := a.observer.logger.With("job", info.WorkflowExecution.ID, "activity", info.ActivityType.Name,
		"id", info.ActivityID, "attempt", info.Attempt)
	logger.Debug("Activity started")
	running := metrics.running.WithLabelValues(info.ActivityType.Name)
	running.Inc()
	defer running.Dec()
	result, err := a.Next.ExecuteActivity(ctx, input)
	outcome := "done"
	if err != nil && ctx.Err() != nil {
		outcome = "interrupted"
	} else if err != nil {
		outcome = "failed"
	}
	metrics.seconds.WithLabelValues(info.ActivityType.Name, outcome).Observe(time.Since(start).Seconds())
	logger.Info("Activity ended", "outcome", outcome, "seconds", time.Since(start).Seconds())
	return result, err
}

// Monitor serves /metrics for Prometheus, and /healthz, which fails while the server
// cannot be reached, once a GPU has stopped working, and while the worker drains.
func (w *Worker) Monitor() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(w.metrics.registry, promhttp.HandlerOpts{}))
	mux.HandleFunc("GET /healthz", func(response http.ResponseWriter, request *http.Request) {
		if !w.reachesServer(request.Context()) {
			http.Error(response, "Temporal cannot be reached, or rejects this worker", http.StatusServiceUnavailable)
		} else if w.gpus.isBroken() {
			http.Error(response, "a GPU has stopped working: restart the worker", http.StatusServiceUnavailable)
		} else if w.draining.Load() {
			http.Error(response, "draining", http.StatusServiceUnavailable)
		} else {
			fmt.Fprintln(response, "ok")
		}
	})
	return mux
}

// reachesServer makes a call that every worker must be allowed to make. An API key that is
// scoped to a namespace may not be allowed gRPC's own health check.
func (w *Worker) reachesServer(ctx context.Context) bool {
	ctx, cancel := context.WithTimeout(ctx, 2*time.Second)
	defer cancel()
	request := &workflowservice.DescribeNamespaceRequest{Namespace: w.connection.Namespace}
	_, err := w.connection.WorkflowService().DescribeNamespace(ctx, request)
	// A server that throttles has answered, and restarting the worker would not help it.
	return err == nil || errors.As(err, new(*serviceerror.ResourceExhausted))
}
