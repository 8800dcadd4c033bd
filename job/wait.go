package job

import "context"

type waitListenerKey struct{}

// WithWaitListener returns a context under which listen is told why work has paused, and "" when it resumes.
// listen may be called from several goroutines at once.
func WithWaitListener(ctx context.Context, listen func(reason string)) context.Context {
	return context.WithValue(ctx, waitListenerKey{}, listen)
}

// ReportWait tells the context's listener why work has paused, and reports whether there is one.
func ReportWait(ctx context.Context, reason string) (hasListener bool) {
	listen, hasListener := ctx.Value(waitListenerKey{}).(func(string))
	if hasListener {
		listen(reason)
	}
	return hasListener
}
