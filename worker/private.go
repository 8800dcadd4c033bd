package worker

import (
	"go.temporal.io/sdk/interceptor"
	"go.temporal.io/sdk/workflow"
)

// neverLost takes the heartbeat timeout off activities, for a worker that can die only with its
// server. There, silence means that the process is suspended or starved, and a retry would lose work.
type neverLost struct {
	interceptor.WorkerInterceptorBase
}

func (*neverLost) InterceptWorkflow(_ workflow.Context, next interceptor.WorkflowInboundInterceptor) interceptor.WorkflowInboundInterceptor {
	return &neverLostInbound{interceptor.WorkflowInboundInterceptorBase{Next: next}}
}

type neverLostInbound struct {
	interceptor.WorkflowInboundInterceptorBase
}

func (i *neverLostInbound) Init(next interceptor.WorkflowOutboundInterceptor) error {
	return i.Next.Init(&neverLostOutbound{interceptor.WorkflowOutboundInterceptorBase{Next: next}})
}

type neverLostOutbound struct {
	interceptor.WorkflowOutboundInterceptorBase
}

func (o *neverLostOutbound) ExecuteActivity(ctx workflow.Context, activity string, args ...any) workflow.Future {
	return o.Next.ExecuteActivity(workflow.WithHeartbeatTimeout(ctx, 0), activity, args...)
}
