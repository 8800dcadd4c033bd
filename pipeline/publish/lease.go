package publish

import (
	"context"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"sync"
	"time"

	"github.com/requant-project/requant/storage"
)

// A command that holds an output in a bucket rewrites its claim as a heartbeat. After missedBeats it counts
// as dead, so one that was only slow loses its claim and cannot publish.
var beatInterval = 2 * time.Second

const missedBeats = 4

// lease is Claim for a store that has conditional writes and no locks.
func (d *Destination) lease(ctx context.Context, claim Claim, alive Liveness) (io.Closer, error) {
	stamp, err := d.claimStamp(ctx)
	if err != nil {
		return nil, err
	}
	holder, err := d.holder(ctx)
	if err != nil {
		return nil, err
	}
	if err := d.refuseIfRunning(ctx, holder, claim, alive); err != nil {
		return nil, err
	}
	if holder != nil && holder.Owner != claim.Owner && holder.Server == "" {
		if err := d.waitForExpiry(ctx, stamp); err != nil {
			return nil, err
		}
	}
	if err := d.swapClaim(ctx, stamp, claim); errors.Is(err, storage.ErrChanged) {
		// The write may have succeeded, and only its reply been lost.
		if held, err := d.isHeldBy(ctx, claim.Owner); held || err != nil {
			return nil, errors.Join(storage.ErrChanged, err)
		}
		return nil, d.refuseBusy(ctx)
	} else if err != nil {
		return nil, err
	}
	beating, stop := context.WithCancel(context.WithoutCancel(ctx))
	var beats sync.WaitGroup
	if claim.Server == "" {
		beats.Go(func() { d.beat(beating, claim) })
	}
	return closerFunc(func() {
		stop()
		beats.Wait() // a last beat would look like a live job to the next one
	}), nil
}

// claimStamp is empty if there is no claim.
func (d *Destination) claimStamp(ctx context.Context) (string, error) {
	entry, err := d.Work.Store.Stat(ctx, d.claimPath())
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	return entry.Stamp, err
}

func (d *Destination) swapClaim(ctx context.Context, stamp string, claim Claim) error {
	data, err := json.Marshal(claim)
	if err != nil {
		return err
	}
	return storage.Any{}.Swap(ctx, d.claimPath(), stamp, data)
}

// waitForExpiry returns once a claim has missed its heartbeats, and refuses if the claim is renewed.
func (d *Destination) waitForExpiry(ctx context.Context, stamp string) error {
	for range missedBeats {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(beatInterval):
		}
		if now, err := d.claimStamp(ctx); err != nil {
			return err
		} else if now != stamp {
			return d.refuseBusy(ctx)
		}
	}
	return nil
}

// beat renews a claim for as long as it is ours. After a fault, the next beat tries again.
func (d *Destination) beat(ctx context.Context, claim Claim) {
	for {
		select {
		case <-ctx.Done():
			return
		case <-time.After(beatInterval):
		}
		stamp, stampErr := d.claimStamp(ctx)
		held, err := d.isHeldBy(ctx, claim.Owner)
		if stampErr != nil || err != nil {
			continue
		}
		if !held || stamp == "" {
			return
		}
		claim.Beat++
		_ = d.swapClaim(ctx, stamp, claim)
	}
}

type closerFunc func()

func (f closerFunc) Close() error {
	f()
	return nil
}
