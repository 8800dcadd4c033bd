package pass

import (
	"cmp"
	"context"
	"iter"
	"sync"
	"time"

	"github.com/requant-project/requant/pipeline/spill"
	"github.com/requant-project/requant/tensor"
)

// run is one attempt at a step. Files are read and written while the devices compute.
type run struct {
	*Pass
	Options
	step int

	// spare holds buffers for reuse.
	spare sync.Pool
	// done counts batches, under lock.
	lock sync.Mutex
	done int
}

// shareOf lists the spans that one member of a group takes.
func (p *Pass) shareOf(dev *tensor.Device) (share []Span) {
	spans := p.Spans
	for batch := 0; p.Spans == nil && batch < len(p.Batches); batch++ {
		spans = append(spans, Span{batch, 1})
	}
	for i := dev.Rank(); i < len(spans); i += dev.GroupSize() {
		share = append(share, spans[i])
	}
	return share
}

func (r *run) takeShare(ctx context.Context, dev *tensor.Device, apply Step) error {
	for states, err := range r.readAhead(ctx, r.shareOf(dev)) {
		if err == nil {
			err = dev.Scope(func() error { return r.take(ctx, dev, states, apply) })
		}
		if err := cmp.Or(err, ctx.Err()); err != nil {
			return err
		}
		r.advance(states.Count)
	}
	return nil
}

func (r *run) advance(batches int) {
	r.lock.Lock()
	defer r.lock.Unlock()
	if r.done += batches; r.Progress != nil {
		r.Progress(int64(r.done), int64(len(r.Batches)))
	}
}

// states are a span's hidden states on the host. The input of step 0 has no data.
type states struct {
	Span
	data []byte
}

func (r *run) newStates(span Span) states {
	var buffer []byte
	if spare, found := r.spare.Get().(*[]byte); found {
		buffer = *spare
	}
	return states{span, resized(buffer, r.sizeOf(span))}
}

// eachBatch calls visit with each batch's part of some states, until that fails.
func (r *run) eachBatch(s states, visit func(batch int, data []byte) error) (err error) {
	for batch, rest := s.First, s.data; batch < s.First+s.Count && err == nil; batch++ {
		size := r.sizeOf(Span{batch, 1})
		err, rest = visit(batch, rest[:size]), rest[size:]
	}
	return err
}

// readAhead yields the input of each span, and reads that of the next meanwhile.
func (r *run) readAhead(ctx context.Context, spans []Span) iter.Seq2[states, error] {
	return func(yield func(states, error) bool) {
		var reading sync.WaitGroup
		defer reading.Wait()
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		var next states
		var err error
		var pace time.Duration
		for i := -1; i < len(spans); i++ {
			reading.Wait()
			current, currentErr, start := next, err, time.Now()
			if i+1 < len(spans) && err == nil {
				pace := pace
				reading.Go(func() { next, err = r.readInput(ctx, spans[i+1], pace) })
			}
			if i >= 0 && !yield(current, currentErr) {
				return
			}
			pace = time.Since(start)
		}
	}
}

func (r *run) readInput(ctx context.Context, span Span, pace time.Duration) (states, error) {
	if r.step == 0 {
		return states{Span: span}, nil
	}
	input := r.newStates(span)
	return input, r.eachBatch(input, func(batch int, data []byte) error {
		return r.read(ctx, r.Path(r.step, batch), data, pace)
	})
}

func (r *run) take(ctx context.Context, dev *tensor.Device, s states, apply Step) error {
	input, err := r.input(dev, s.Span, s.data)
	if err != nil {
		return err
	}
	r.spare.Put(&s.data)
	output, err := apply(s.First, input)
	if err != nil || !r.Save {
		return err
	}
	result := r.newStates(s.Span)
	output.Cast(r.DType).ReadInto(result.data)
	r.saving.Go(func() error {
		defer r.spare.Put(&result.data)
		return r.eachBatch(result, func(batch int, data []byte) error { return r.save(ctx, batch, data) })
	})
	return nil
}

func (r *run) save(ctx context.Context, batch int, data []byte) error {
	commit, err := spill.Save(ctx, r.Store, r.Path(r.step+1, batch), data)
	if err == nil {
		err = commit()
	}
	if err == nil && batch == 0 && r.OnFirstSaved != nil {
		r.OnFirstSaved()
	}
	return err
}
