package worker_test

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"go.temporal.io/sdk/client"
	"go.temporal.io/sdk/log"
	"go.temporal.io/sdk/temporal"
	"go.temporal.io/sdk/testsuite"

	"github.com/requant-project/requant/activities"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/pipeline/publish"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/storage/storagetest"
	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/workflows"
)

// These tests run the real workflow and activities over a store that fails at its nth
// operation, for every n, in each way that an output is published. Files of the user's, planted
// in the output and in the work folder, must be in place at every moment.

type place struct {
	name     string
	inBucket bool
	// holds is what the output has to begin with, beside the user's files.
	holds map[string]string
}

var (
	oldCheckpoint = map[string]string{
		"model.safetensors": "old", "config.json": `{"auto_map": {"AutoModel": "stale.Model"}}`, "stale.py": "stale",
		"additional_chat_templates/stale.jinja": "stale",
	}
	places = []place{
		{"new folder", false, nil}, {"clone", false, map[string]string{}}, {"overwritten folder", false, oldCheckpoint},
		{"new prefix", true, nil}, {"overwritten prefix", true, oldCheckpoint},
	}
	usersFiles = map[string]string{
		".git/HEAD": "mine", "README.md": "mine", "m2/model.safetensors": "mine", "additional_chat_templates/notes": "mine",
	}
	newFiles = []string{
		"model-00001-of-00002.safetensors", "model-00002-of-00002.safetensors", "model.safetensors.index.json", "config.json",
		"tokenizer.model", "additional_chat_templates/rag.jinja", "README.md",
	}
)

var errInjected = errors.New("injected fault")

func TestEveryStorageOperationMayFailOnce(t *testing.T) {
	for _, reaches := range []bool{false, true} {
		sweep(t, fmt.Sprint("after taking effect=", reaches), func(t *testing.T, s *scene, n int) bool {
			hit, err := s.convert(t, n, func(first bool, operation func() error) error {
				if !first {
					return operation()
				}
				if reaches {
					_ = operation()
				}
				return errInjected
			})
			if err != nil {
				t.Fatalf("failing operation %d, %s: %v", n, hit, err)
			}
			s.wantPublished(t, hit)
			return hit != ""
		})
	}
}

// From the nth operation on nothing works, as if the process had died there.
func TestJobResumesFromACrashAtEveryStorageOperation(t *testing.T) {
	sweep(t, "crash", func(t *testing.T, s *scene, n int) bool {
		hit, err := s.convert(t, n, func(bool, func() error) error { return syscall.EROFS })
		if got := s.output(t); got["config.json"] != "" && !maps.Equal(got, s.want) && !maps.Equal(got, s.old) {
			t.Fatalf("a crash at %s left an output that loads but is neither the old nor the new", hit)
		}
		// A job that passed has nothing to resume, even if it could not tidy up.
		if err != nil {
			if _, err := s.convert(t, -1, nil); err != nil {
				t.Fatalf("resuming from operation %d, %s: %v", n, hit, err)
			}
			s.wantPublished(t, hit)
		} else if !maps.Equal(s.output(t), s.want) {
			t.Fatalf("the job passed without its output, after a crash at %s", hit)
		}
		return hit != ""
	})
}

func TestFullDiskFailsAtOnceAndKeepsFinishedShards(t *testing.T) {
	s := newScene(t, places[0])
	failures, firstRecorded := 0, make(chan struct{})
	_, err := s.run(t, func(name, path string, operation func() error) error {
		if name == "move" && strings.Contains(path, "/00000.json") {
			defer close(firstRecorded)
		}
		if name != "create" || !strings.Contains(path, "/00001.") {
			return operation()
		}
		<-firstRecorded
		failures++
		return &fs.PathError{Op: name, Path: path, Err: syscall.ENOSPC}
	})
	if cause, _ := errors.AsType[*temporal.ApplicationError](err); cause == nil ||
		!strings.Contains(cause.Message(), "no space left") || failures != 1 || len(s.output(t)) > 0 {
		t.Fatalf("got %v after %d tries", err, failures)
	}
	if result, err := s.run(t, func(_, _ string, operation func() error) error { return operation() }); err != nil ||
		result.ReusedUnits != 1 {
		t.Fatalf("with room again: %+v, %v", result, err)
	}
}

func TestBytesThatTheStoreGarblesAreNeverPublished(t *testing.T) {
	for _, victim := range []string{".safetensors", "tokenizer.model", "config.json"} {
		s := newScene(t, places[0])
		_, err := s.run(t, func(name, path string, operation func() error) error {
			if name == "finish" && strings.HasSuffix(path, victim) {
				data, _ := os.ReadFile(path)
				data[len(data)-1] ^= 1
				return os.WriteFile(path, data, 0o666)
			}
			return operation()
		})
		if err == nil || len(s.output(t)) > 0 {
			t.Errorf("a flipped bit in %s was published", victim)
		}
	}
}

func sweep(t *testing.T, name string, try func(t *testing.T, s *scene, n int) (reached bool)) {
	for _, place := range places {
		t.Run(name+"/"+place.name, func(t *testing.T) {
			t.Parallel()
			undisturbed := newScene(t, place)
			if _, err := undisturbed.convert(t, -1, nil); err != nil {
				t.Fatal(err)
			}
			n := 0
			for ; ; n++ {
				s := newScene(t, place)
				if s.want = undisturbed.output(t); !try(t, s, n) {
					break
				}
			}
			want := slices.Compact(slices.Sorted(slices.Values(slices.AppendSeq(slices.Clone(newFiles),
				maps.Keys(undisturbed.planted)))))
			got := slices.Sorted(maps.Keys(undisturbed.output(t)))
			if t.Logf("%d operations", n); n < 50 || !slices.Equal(got, want) {
				t.Errorf("%d operations were reached, for the files %v; want %v", n, got, want)
			}
		})
	}
}

type scene struct {
	root      string
	request   job.Convert
	old, want map[string]string
	// planted holds the user's files in the output.
	planted map[string]string
}

func newScene(t *testing.T, place place) *scene {
	s := &scene{}
	if place.inBucket {
		s.root = storagetest.NewBucket().URL
		// a thousand jobs would wait long for a disk's syncs
	} else if inMemory, err := os.MkdirTemp("/dev/shm", "requant"); err == nil {
		s.root = inMemory
		t.Cleanup(func() { os.RemoveAll(inMemory) })
	} else {
		s.root = t.TempDir()
	}
	s.request = job.Convert{
		Source: s.root + "/source", Output: s.root + "/out", Overwrite: len(place.holds) > 0,
		Encoding: job.Encoding{To: job.ToBF16, MaxShardSize: 100}, Checks: job.Checks{Validate: job.ValidateWeights},
	}
	var weights bytes.Buffer
	tensors := []safetensors.Info{{Name: "a", DType: safetensors.F32, Shape: []int{40}},
		{Name: "b", DType: safetensors.F32, Shape: []int{40}}}
	if err := safetensors.Write(&weights, tensors, func(info safetensors.Info) []byte {
		return bytes.Repeat([]byte(info.Name+"123"), 40)
	}); err != nil {
		t.Fatal(err)
	}
	put(t, s.request.Source, map[string]string{
		"model.safetensors": weights.String(), "config.json": "{}", "tokenizer.model": "words",
		"additional_chat_templates/rag.jinja": "more", "README.md": "the source's",
	})
	put(t, s.root, map[string]string{plantedInWork: "mine"})
	if place.holds != nil {
		s.planted, s.old = usersFiles, maps.Clone(usersFiles)
		maps.Copy(s.old, place.holds)
		put(t, s.request.Output, s.old)
	}
	return s
}

const plantedInWork = ".out.requant/plan-b.json"

func (s *scene) wantUsersFiles(t *testing.T, after string) {
	paths := []string{storage.Join(s.root, plantedInWork)}
	for name := range s.planted {
		paths = append(paths, storage.Join(s.request.Output, name))
	}
	for _, path := range paths {
		if data, err := storage.ReadFile(t.Context(), storage.Any{}, path); string(data) != "mine" {
			t.Errorf("after %s the user's %s holds %q (%v)", after, path, data, err)
		}
	}
}

func put(t *testing.T, dir string, files map[string]string) {
	for name, content := range files {
		path, store := storage.Join(dir, name), storage.Any{}
		if err := errors.Join(store.MakeDir(t.Context(), storage.Dir(path)),
			storage.Write(t.Context(), store, path, strings.NewReader(content), int64(len(content)))); err != nil {
			t.Fatal(err)
		}
	}
}

// convert runs a job in which fault stands in for each operation from the nth on. It names the nth, if there was one.
func (s *scene) convert(t *testing.T, n int, fault func(first bool, operation func() error) error) (hit string, err error) {
	var mutex sync.Mutex
	count := 0
	_, err = s.run(t, func(name, path string, operation func() error) error {
		mutex.Lock()
		defer mutex.Unlock()
		if name == "move" || name == "remove" {
			defer s.wantUsersFiles(t, name+" "+path)
		}
		if count++; n < 0 || count <= n {
			return operation()
		}
		if count == n+1 {
			hit = name + " " + path
		}
		return fault(count == n+1, operation)
	})
	return hit, err
}

func (s *scene) run(t *testing.T, do func(name, path string, operation func() error) error) (job.Result, error) {
	request, _ := json.Marshal(s.request)
	return runConvert(storagetest.Faulty{Store: storage.Any{}, Do: do}, noDevices{}, request)
}

// runConvert runs the real workflow and activities in Temporal's test environment.
func runConvert(store storage.Store, devices activities.Devices, request json.RawMessage) (result job.Result, err error) {
	var suite testsuite.WorkflowTestSuite
	suite.SetLogger(log.NewStructuredLogger(slog.New(slog.DiscardHandler)))
	env := suite.NewTestWorkflowEnvironment()
	host := &activities.Host{Store: store, Cluster: forgetfulCluster{env}}
	defer host.Close()
	env.SetStartWorkflowOptions(client.StartWorkflowOptions{ID: storage.UniqueName()})
	workflows.Register(env)
	env.RegisterActivity(host.On(devices))
	env.SetTestTimeout(10 * time.Minute)
	env.ExecuteWorkflow(job.WorkflowConvert, request, (*workflows.Progress)(nil))
	err = env.GetWorkflowResult(&result)
	return result, err
}

// output returns the output's files, but for the reports, which name their run.
func (s *scene) output(t *testing.T) map[string]string {
	files := map[string]string{}
	var walk func(relative string)
	walk = func(relative string) {
		entries, err := storage.Any{}.List(t.Context(), s.request.Output+relative)
		for _, entry := range entries {
			if name := relative + "/" + entry.Name; entry.IsDir {
				walk(name)
			} else if !strings.HasPrefix(entry.Name, "requant-") {
				data, readErr := storage.ReadFile(t.Context(), storage.Any{}, s.request.Output+name)
				files[name[1:]], err = string(data), errors.Join(err, readErr)
			}
		}
		if err != nil {
			t.Fatal(err)
		}
	}
	walk("")
	return files
}

func (s *scene) wantPublished(t *testing.T, hit string) {
	t.Helper()
	if got := s.output(t); !maps.Equal(got, s.want) {
		t.Fatalf("after a fault at %s the output holds %q, want %q", hit, got, s.want)
	}
	// the user's file stays, and a lock may
	if left, _ := (storage.Any{}).List(t.Context(), s.root+"/.out.requant"); len(left) > 2 {
		t.Fatalf("after a fault at %s the work folder holds %v", hit, left)
	}
}

// forgetfulCluster takes every earlier job to have ended.
type forgetfulCluster struct {
	env *testsuite.TestWorkflowEnvironment
}

func (c forgetfulCluster) Signal(_ context.Context, name string, value any) error {
	c.env.SignalWorkflow(name, value)
	return nil
}

func (forgetfulCluster) Name() string                                         { return "test" }
func (forgetfulCluster) Running(context.Context, publish.Claim) (bool, error) { return false, nil }
func (forgetfulCluster) GPUSeen(context.Context) bool                         { return false }

type noDevices struct{}

func (noDevices) Describe(string) (job.Device, error) { return job.Device{FlopsPerSecond: 1}, nil }

func (noDevices) Use(context.Context, string, func(tensor.Group) error) error {
	return errors.New("no tensor work was asked for")
}
