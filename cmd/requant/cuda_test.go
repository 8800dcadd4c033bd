//go:build cuda

package main

import (
	"bytes"
	"debug/elf"
	"math"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
)

type variables map[string]string

const standInGPU = "(stand-in driver, no GPU)"

// standInFile is a library of the stand-in driver, whose folder make test-cuda names.
func standInFile(t testing.TB, name string) string {
	folder := os.Getenv("CUDA_STANDIN")
	if folder == "" {
		t.Skip("make test-cuda runs this")
	}
	return filepath.Join(folder, name)
}

// newGPUHost is a sandbox with the stand-in's two GPUs. Its cuBLAS is in the folder given, if any.
func newGPUHost(t *testing.T, cuBLASFolder string, env variables) *sandbox {
	if (cuBLASFolder != "system" || env["STANDIN_CAPABILITY"] == "100") && hostHasCuBLAS() {
		t.Skip("the host's own cuBLAS would be found")
	}
	s := newSandbox(t)
	delete(s.env, "CUDA_VISIBLE_DEVICES")
	s.env["PATH"], s.env["LD_LIBRARY_PATH"] = "", s.path("system")
	for name, value := range env {
		s.env[name] = strings.ReplaceAll(value, "~", s.dir)
	}
	s.linkStandIn("system", "libcuda.so.1")
	if cuBLASFolder != "" {
		s.linkStandIn(cuBLASFolder, "libcublas.so.12")
	}
	return s
}

var hostHasCuBLAS = sync.OnceValue(func() bool {
	known, _ := exec.Command("/sbin/ldconfig", "--print-cache").Output() // without it, the system knows none
	return bytes.Contains(known, []byte("libcublas.so")) || exists("/usr/local/cuda") || exists("/opt/cuda")
})

func (s *sandbox) linkStandIn(folder, name string) {
	check(s.t, os.MkdirAll(s.path(folder), 0o755))
	check(s.t, os.Symlink(standInFile(s.t, name), s.path(folder, name)))
}

// tinyJob runs the model on as little as the stand-in's slow kernels allow.
func tinyJob(output string, flags ...string) []string {
	return append([]string{"convert", sample, output, "--to", "nf4", "--samples", "1", "--seq-len", "8"}, flags...)
}

func TestUnusableGPUsAreNamedOnTheStandIn(t *testing.T) {
	t.Parallel()
	const both = "cuda:0 " + standInGPU + ", cuda:1 " + standInGPU + " cannot be used: "
	for name, c := range map[string]struct {
		env          variables
		cuBLAS, says string
	}{
		"no cuBLAS":  {nil, "", both + "found no libcublas.so.12"},
		"T4":         {variables{"STANDIN_CAPABILITY": "75"}, "system", both + "compute capability 8.0 (Ampere) or newer is needed, not 7.5"},
		"vGPU":       {variables{"STANDIN_POOLS": "0"}, "system", both + "the driver has no stream-ordered memory pools"},
		"old driver": {variables{"STANDIN_DRIVER_VERSION": "11080"}, "system", both + "the driver supports CUDA 11.8"},
		"mismatch":   {variables{"STANDIN_INIT_ERROR": "803"}, "system", "its library and its kernel module differ"},
		"Blackwell":  {variables{"STANDIN_CAPABILITY": "100"}, "system", "of cuBLAS 12.8 or newer (libcublas.so.12 is 12.4)"},
		"full":       {variables{"STANDIN_CONTEXT_ERROR": "2"}, "system", both + "out of memory"},
		"self-test":  {variables{"STANDIN_TF32": "1"}, "system", both + "it failed its self-test"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newGPUHost(t, c.cuBLAS, c.env)
			s.run(exitFailed, "doctor").says(c.says)
			s.run(exitFailed, tinyJob("out", "--device", "cuda")...).says(c.says)
			absent(t, s.path("out"), workFolder(s.path("out")))

			auto := s.run(0, tinyJob("out")...)
			firstLine, _, _ := strings.Cut(auto.stderr.String(), "\n")
			verdict := readReport(t, s.path("out"))
			if !strings.Contains(firstLine, c.says) || !strings.Contains(auto.stdout.String(), "Note: "+firstLine) ||
				!slices.Contains(verdict.Notes, firstLine) || !strings.HasPrefix(verdict.Device, "cpu") {
				t.Errorf("the report has the device %q and the notes %q: %v", verdict.Device, verdict.Notes, auto)
			}
		})
	}
}

func TestAGoodGPUIsUsedBesideABadOneOnTheStandIn(t *testing.T) {
	s := newGPUHost(t, "system", variables{"STANDIN_CAPABILITY": "75,100", "STANDIN_CUBLAS_VERSION": "12080"})
	const unusable = "cuda:0 " + standInGPU + " cannot be used"
	s.run(0, "plan", sample, "--to", "nf4").says("cuda:1", unusable)
	s.run(exitFailed, tinyJob("out", "--device", "cuda:0")...).says(unusable)
	s.run(0, tinyJob("out")...).says("tokens on cuda:1", "Note: "+unusable)
	if cast := s.run(0, "convert", sample, "cast", "--to", "bf16", "--validate", "weights"); strings.Contains(cast.String(), "cuda") {
		t.Errorf("a job that runs no model looked at the GPUs: %v", cast)
	}
}

func TestAJobOutlivesAGPUThatFailsOnTheStandIn(t *testing.T) {
	s := newGPUHost(t, "system", nil)
	s.run(0, tinyJob("healthy", "--samples", "2")...).says("tokens on cuda:0", "cuda:1")
	want := readReport(t, s.path("healthy")).KLMean

	// The second GPU passes its self-test, and fails in the forward pass or soon after.
	s.env["STANDIN_FAIL"] = "1:300"
	s.run(0, tinyJob("out", "--samples", "2")...).says("cuda:1 "+standInGPU+" has stopped working", "tokens on cpu")
	if got := readReport(t, s.path("out")).KLMean; !(math.Abs(got/want-1) < 0.1) {
		t.Errorf("the KL is %g, and on two GPUs %g", got, want)
	}
}

func TestAServerNamesItsUnusableGPUsOnTheStandIn(t *testing.T) {
	s := newGPUHost(t, "system", variables{"STANDIN_CAPABILITY": "75"})
	s.serve().says("not 7.5")
	s.run(exitFailed, tinyJob("out", "--device", "cuda")...).says("not 7.5")
	s.run(0, tinyJob("out")...).says("Note: cuda:0", "tokens on cpu")
}

func TestCuBLASIsFoundWherePyTorchHasItOnTheStandIn(t *testing.T) {
	t.Parallel()
	const wheel = "/lib/python3.12/site-packages/nvidia/cublas/lib"
	for folder, env := range map[string]variables{
		"my [venv]" + wheel:             {"VIRTUAL_ENV": "~/my [venv]"},
		"conda" + wheel:                 {"CONDA_PREFIX": "~/conda"},
		"conda/lib":                     {"CONDA_PREFIX": "~/conda"},
		"toolkit/lib64":                 {"CUDA_HOME": "~/toolkit"},
		"home/.local" + wheel:           nil,
		"pyenv/versions/3.12.1" + wheel: {"PATH": "~/pyenv/shims"},
		"usr/local/lib/python3.10/dist-packages/nvidia/cu13/lib": {"PATH": "~/usr/local/bin/"},
	} {
		t.Run(folder, func(t *testing.T) {
			newGPUHost(t, folder, env).run(0, "plan", sample, "--to", "nf4", "--device", "cuda").says("cuda:0")
		})
	}
	t.Run("but not in the working directory", func(t *testing.T) {
		s := newGPUHost(t, "lib", variables{"PATH": "bin:.:", "VIRTUAL_ENV": "."})
		s.run(exitFailed, "plan", sample, "--to", "nf4", "--device", "cuda").says("found no libcublas")
	})
}

func TestTheProgramNeedsNoDriverThoughBuiltForTheStandIn(t *testing.T) {
	program := must(elf.Open(must(os.Executable())(t)))(t)
	defer program.Close()
	for _, library := range must(program.ImportedLibraries())(t) {
		if strings.HasPrefix(library, "libcu") {
			t.Errorf("the program cannot start without %s", library)
		}
	}
	s := newSandbox(t)
	if auto := s.run(0, tinyJob("out")...); strings.Contains(auto.String(), "GPU") {
		t.Errorf("a host without a GPU is told about them: %v", auto)
	}
}
