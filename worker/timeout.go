package worker

import (
	"time"

	"go.temporal.io/sdk/interceptor"
	"go.temporal.io/sdk/workflow"
)

// heartbeatTimeout sets the heartbeat timeout of the activities that this worker's workflows schedule. Zero means none.
// Replay does not compare timeouts, so workers with different values can share a job.
type heartbeatTimeout struct {
	interceptor.WorkerInterceptorBase
	timeout time.Duration
}

func (h *heartbeatTimeout) InterceptWorkflow(
	_ workflow.Context, next interceptor.WorkflowInboundInterceptor,
) interceptor.WorkflowInboundInterceptor {
	return &timeoutInbound{interceptor.WorkflowInboundInterceptorBase{Next: next}, h.timeout}
}

type timeoutInbound struct {
	interceptor.WorkflowInboundInterceptorBase
	timeout time.Duration
}

func (i *timeoutInbound) Init(next interceptor.WorkflowOutboundInterceptor) error {
	return i.Next.Init(&timeoutOutbound{interceptor.WorkflowOutboundInterceptorBase{Next: next}, i.timeout})
}

type timeoutOutbound struct {
	interceptor.WorkflowOutboundInterceptorBase
	timeout time.Duration
}

func (o *timeoutOutbound) ExecuteActivity(ctx workflow.Context, activity string, args ...any) workflow.Future {
	return o.Next.ExecuteActivity(workflow.WithHeartbeatTimeout(ctx, o.timeout), activity, args...)
}
