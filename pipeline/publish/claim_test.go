package publish

import (
	"context"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/plan"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/storage/storagetest"
)

func init() { beatInterval = 100 * time.Millisecond }

func onEachStore(t *testing.T, test func(*testing.T, *Destination)) {
	for name, root := range map[string]string{"disk": t.TempDir(), "bucket": storagetest.NewBucket().URL} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			d, err := Find(storage.Any{}, root+"/out")
			if err != nil {
				t.Fatal(err)
			}
			test(t, d)
		})
	}
}

func claimOf(run, server string) Claim {
	return Claim{Task: job.Task{Owner: job.Owner{Workflow: "job-" + run, Run: run},
		Request: job.Convert{Source: "source-" + run}}, Server: server}
}

func liveness(running bool) Liveness {
	return func(context.Context, Claim) (bool, error) { return running, nil }
}

func mustClaim(t *testing.T, d *Destination, claim Claim, alive Liveness) io.Closer {
	t.Helper()
	lock, err := d.Claim(t.Context(), claim, alive)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { lock.Close() })
	return lock
}

func wantRefusal(t *testing.T, err error, words string) {
	t.Helper()
	if !job.IsRefusal(err) || !strings.Contains(err.Error(), words) {
		t.Fatalf("got %v, want a refusal that says %q", err, words)
	}
}

func TestCommandHoldsItsClaimUntilItDies(t *testing.T) {
	onEachStore(t, func(t *testing.T, d *Destination) {
		first := mustClaim(t, d, claimOf("1", ""), nil)
		_, err := d.Claim(t.Context(), claimOf("2", "cluster"), liveness(false))
		wantRefusal(t, err, "converting source-1")
		first.Close()
		mustClaim(t, d, claimOf("2", ""), nil)
		wantRefusal(t, d.Publish(t.Context(), job.Draft{Task: claimOf("1", "").Task}), "no claim")
		if err := d.Release(t.Context(), claimOf("1", "").Owner, true); err != nil ||
			d.checkHeld(t.Context(), claimOf("2", "").Owner) != nil {
			t.Errorf("the first job released the second's claim: %v", err)
		}
	})
}

func TestClusterJobHoldsItsClaimWhileItRuns(t *testing.T) {
	onEachStore(t, func(t *testing.T, d *Destination) {
		mustClaim(t, d, claimOf("1", "cluster"), nil).Close()
		mustClaim(t, d, claimOf("1", "cluster"), liveness(true)).Close() // a retry
		_, err := d.Claim(t.Context(), claimOf("2", ""), liveness(true))
		wantRefusal(t, err, "claimed by job job-1")
		mustClaim(t, d, claimOf("2", ""), liveness(false))
	})
}

func TestOneOfManyRacersWins(t *testing.T) {
	onEachStore(t, func(t *testing.T, d *Destination) {
		var winners atomic.Int32
		var racers sync.WaitGroup
		for range 16 {
			racers.Go(func() {
				lock, err := d.Claim(t.Context(), claimOf(storage.UniqueName(), "cluster"), liveness(true))
				if err == nil {
					winners.Add(1)
					lock.Close()
				} else if !job.IsRefusal(err) {
					t.Error(err)
				}
			})
		}
		if racers.Wait(); winners.Load() != 1 {
			t.Errorf("%d jobs got the claim", winners.Load())
		}
	})
}

func TestStalledPlanningSparesTheWorkOfItsRetry(t *testing.T) {
	onEachStore(t, func(t *testing.T, d *Destination) {
		ctx, store, p := t.Context(), d.Work.Store, &plan.Plan{Version: plan.Version}
		begin := func(run string) error {
			_, err := d.Begin(ctx, p, claimOf(run, "").Owner)
			return err
		}
		mustClaim(t, d, claimOf("1", "cluster"), nil).Close()
		inFlight := d.Work.Units(p.Key()).Shard(0, storage.UniqueName())
		if err := errors.Join(begin("1"), storage.WriteFile(ctx, store, inFlight, []byte("half")), begin("1")); err != nil {
			t.Fatal(err)
		}
		if _, err := store.Stat(ctx, inFlight); err != nil {
			t.Errorf("a second attempt at planning deleted a shard in flight: %v", err)
		}
		mustClaim(t, d, claimOf("2", "cluster"), liveness(false))
		wantRefusal(t, begin("1"), "no claim")
		if err := begin("2"); err != nil {
			t.Fatal(err)
		}
		if _, err := store.Stat(ctx, inFlight); err == nil {
			t.Error("a new run kept an unfinished shard")
		}
		p.Overview.DiskBytes = storage.Unlimited + 1
		wantRefusal(t, begin("2"), "too little disk")
	})
}

func TestOverlapIsFoundThroughLinks(t *testing.T) {
	top := t.TempDir()
	at := func(name string) string { return filepath.Join(top, name) }
	if err := errors.Join(os.MkdirAll(at("models/source"), 0o777), os.Symlink("models/source", at("alias"))); err != nil {
		t.Fatal(err)
	}
	for output, overlaps := range map[string]bool{"models/source": true, "alias": true, "alias/new/out": true,
		"models": true, "models/source-nf4": false} {
		d, err := Find(storage.Disk{}, at(output))
		if err != nil {
			t.Fatal(err)
		}
		if err := d.KeepApart(at("models/source")); (err != nil) != overlaps {
			t.Errorf("%s: %v", output, err)
		}
	}
}
