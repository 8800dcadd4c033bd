package storage

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
)

// multipartProbeBytes is just over the size from which an object is uploaded in parts.
const multipartProbeBytes = 8<<20 + 1

// Probe tries in a folder each kind of write that a job needs. It writes and deletes only files with unique names.
func Probe(ctx context.Context, store Store, dir string) (err error) {
	p := &probe{store: store, prefix: Join(dir, ".requant-doctor-"+UniqueName())}
	defer func() {
		if leftErr := p.cleanUp(ctx); leftErr != nil && p.hasWritten {
			err = errors.Join(err, fmt.Errorf("%s* could not be deleted: %w", p.prefix, leftErr))
		}
	}()
	steps := []probeStep{
		{"cannot be written", p.write},
		{"cannot move a file, which in a bucket is a copy and a deletion", p.move},
	}
	if IsURL(dir) {
		steps = append(steps, probeStep{"cannot take a multipart upload", p.uploadInParts},
			probeStep{"cannot do the conditional writes that keep two jobs out of one output", p.swap})
	}
	for _, step := range steps {
		if err := step.try(ctx); err != nil {
			if onDisk, found := errors.AsType[*fs.PathError](err); found {
				err = onDisk.Err // the probe's name would only distract
			}
			return fmt.Errorf("%s %s: %w", dir, step.failure, err)
		}
	}
	return nil
}

type probeStep struct {
	failure string
	try     func(context.Context) error
}

type probe struct {
	store  Store
	prefix string
	// paths lists the files that may have been written.
	paths      []string
	hasWritten bool
}

func (p *probe) newPath() string {
	p.paths = append(p.paths, fmt.Sprint(p.prefix, "-", len(p.paths)))
	return p.paths[len(p.paths)-1]
}

func (p *probe) cleanUp(ctx context.Context) error {
	ctx, cancel := CleanupContext(ctx)
	defer cancel()
	var failures []error
	for _, path := range p.paths {
		failures = append(failures, p.store.RemoveAll(ctx, path))
	}
	return cmp.Or(failures...)
}

func (p *probe) expect(ctx context.Context, path string, want []byte) error {
	got, err := ReadFile(ctx, p.store, path)
	if err == nil && !bytes.Equal(got, want) {
		return errors.New("a file reads back differently from what was written")
	}
	return err
}

func (p *probe) roundTrip(ctx context.Context, content []byte) error {
	path := p.newPath()
	if err := WriteFile(ctx, p.store, path, content); err != nil {
		return err
	}
	p.hasWritten = true
	return p.expect(ctx, path, content)
}

func (p *probe) write(ctx context.Context) error { return p.roundTrip(ctx, []byte(p.prefix)) }

// move renames the file that write made.
func (p *probe) move(ctx context.Context) error {
	from, to := p.paths[0], p.newPath()
	if err := p.store.Move(ctx, from, to); err != nil {
		return err
	}
	return p.expect(ctx, to, []byte(p.prefix))
}

func (p *probe) uploadInParts(ctx context.Context) error {
	content := make([]byte, multipartProbeBytes)
	rand.Read(content)
	return p.roundTrip(ctx, content)
}

// swap also makes writes that must fail, since some servers accept a condition and ignore it.
func (p *probe) swap(ctx context.Context) error {
	swapper, canSwap := p.store.(Swapper)
	if !canSwap {
		return errors.ErrUnsupported
	}
	path := p.newPath()
	mustFail := func(stamp, header string) error {
		err := swapper.Swap(ctx, path, stamp, []byte("late"))
		switch {
		case err == nil:
			return fmt.Errorf("the server ignores %s", header)
		case errors.Is(err, ErrChanged):
			return nil
		}
		return err
	}
	if err := swapper.Swap(ctx, path, "", []byte("first")); err != nil {
		return err
	}
	if err := mustFail("", "If-None-Match"); err != nil {
		return err
	}
	first, err := p.store.Stat(ctx, path)
	if err != nil {
		return err
	}
	if err := swapper.Swap(ctx, path, first.Stamp, []byte("second")); err != nil {
		return err
	}
	return mustFail(first.Stamp, "If-Match")
}
