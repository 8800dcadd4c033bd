package activities

import (
	"context"
	"testing"
	"testing/synctest"

	"github.com/requant-project/requant/pipeline/work"
)

func TestCachedJobReadsUntilEveryUserIsCancelled(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var cache jobCache
		defer cache.closeIdle()
		var reads context.Context
		use := func() (cancel, release func()) {
			ctx, cancel := context.WithCancel(t.Context())
			_, release, _ = cache.open(ctx, "key", func(ctx context.Context) (*work.Job, error) {
				reads = ctx
				return nil, nil
			})
			return cancel, release
		}
		expect := func(when string, wantEnded bool) {
			synctest.Wait()
			if ended := reads.Err() != nil; ended != wantEnded {
				t.Errorf("%s: reads ended = %v", when, ended)
			}
		}
		cancel, release := use()
		release()
		cancel()
		expect("after the first activity returned", false)

		cancelFirst, releaseFirst := use()
		cancelSecond, releaseSecond := use()
		cancelFirst()
		expect("with one of two activities cancelled", false)
		cancelSecond()
		expect("with both cancelled", true)

		_, releaseRetry := use()
		expect("in the retry", false)
		releaseFirst()
		releaseSecond()
		releaseRetry()
	})
}
