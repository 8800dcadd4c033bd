package activities

import (
	"context"
	"errors"
	"io/fs"
	"os"

	"github.com/requant-project/requant/internal/memory"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/storage"
)

// programMemory is the least that the program and its server hold beside a job's tensors.
// A plan's estimate allows more for them, so that no job is refused over that margin alone.
const programMemory = 128 << 20

// checkMemory refuses a job whose tensor work, on this worker's CPU, would not fit under a limit.
func checkMemory(checks job.Prepared, limit memory.Limit) error {
	if need := programMemory + checks.MemoryBytes; need > limit.Bytes {
		return job.Refuse("too little memory: the job needs about %v or more, and the process has %v under %s; %s",
			job.ByteSize(need), job.ByteSize(limit.Bytes), limit.Source, job.MemoryAdvice)
	}
	return nil
}

// checkTempDir refuses a job whose gradient check, which comes last, could not write its temporary files.
func checkTempDir(ctx context.Context, need int64) error {
	if need == 0 {
		return nil
	}
	const advice = "set TMPDIR to another folder, or use --validate weights"
	probe, err := os.CreateTemp("", "requant-probe-*")
	if cause, failed := errors.AsType[*fs.PathError](err); failed {
		return job.Refuse("the gradient check cannot write to the temporary folder %s: %v; %s",
			os.TempDir(), cause.Err, advice)
	} else if err != nil {
		return err
	}
	if err := errors.Join(probe.Close(), os.Remove(probe.Name())); err != nil {
		return err
	}
	room, err := storage.Disk{}.Room(ctx, os.TempDir())
	if err == nil && room < need {
		return job.Refuse("the gradient check needs %v in the temporary folder %s, which has %v free; %s",
			job.ByteSize(need), os.TempDir(), job.ByteSize(room), advice)
	}
	return err
}
