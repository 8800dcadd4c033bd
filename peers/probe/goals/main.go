// Command goals measures what docs/gpu.md asks of an H100, on random weights of Llama-8B's shapes: the time
// of AWQ, and that of a validation beside transformers. It is part of the GPU bundle.
//
// Usage: goals [-quick] REQUANT FIGURES.py
package main

import (
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"log"
	"math"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"time"
)

const (
	fastAWQSeconds, awqSeconds = 30, 90
	validationSpeedup          = 2
	// klTolerance is relative. transformers rounds its hidden states and logits to BF16.
	klTolerance = 0.1
)

// sizes are a model, and the windows of tokens that it is calibrated and validated on.
type sizes struct {
	llama
	calibration, validation, length int
}

var (
	fullSizes  = sizes{llama{32, 4096, 14336, 32, 8, 128256}, 128, 8, 512}
	quickSizes = sizes{llama{2, 128, 256, 2, 1, 512}, 2, 2, 32}
)

type bench struct {
	sizes
	requant, figures, folder string
}

func main() {
	log.SetFlags(0)
	quick := flag.Bool("quick", false, "use a tiny model, which checks the steps and measures nothing of use")
	if flag.Parse(); flag.NArg() != 2 {
		log.Fatal("usage: goals [-quick] REQUANT FIGURES.py")
	}
	b := bench{sizes: fullSizes, requant: flag.Arg(0), figures: flag.Arg(1)}
	if *quick {
		b.sizes = quickSizes
	}
	var err error
	if b.folder, err = os.MkdirTemp("", "requant-goals"); err != nil {
		log.Fatal(err)
	}
	if err := errors.Join(b.run(), os.RemoveAll(b.folder)); err != nil {
		log.Fatal(err)
	}
}

func (b bench) path(name string) string { return filepath.Join(b.folder, name) }

func (b bench) run() error {
	random := rand.New(rand.NewPCG(1, 2))
	// The driver compiles the kernels once for a user, which no later job pays for.
	if _, _, err := timed(b.requant, "doctor", b.folder); err != nil {
		return err
	}
	windows := b.randomWindows(b.validation, b.length, random)
	if err := errors.Join(
		b.write(b.path("source"), random),
		writeRows(b.path("calibration.json"), b.randomWindows(b.calibration, b.length, random)),
		writeRows(b.path("text.json"), windows),
		writeJSON(b.path("windows.json"), windows),
	); err != nil {
		return err
	}
	return errors.Join(
		b.timeAWQ("AWQ with --fast", fastAWQSeconds, "--fast"), b.timeAWQ("AWQ", awqSeconds), b.timeValidation())
}

// timed runs a program, and returns its output and the seconds that it took.
func timed(program string, args ...string) (output []byte, seconds float64, err error) {
	syscall.Sync() // or it would share the disk with the last one's writes
	command := exec.Command(program, args...)
	command.Stderr = os.Stderr
	log.Println("$", command)
	start := time.Now()
	if output, err = command.Output(); err != nil {
		err = fmt.Errorf("%v: %w\n%s", command, err, output)
	}
	return output, time.Since(start).Seconds(), err
}

func (b bench) convert(source, output, format string, flags ...string) (seconds float64, err error) {
	args := []string{"convert", b.path(source), b.path(output), "--to", format, "--validate", "weights"}
	_, seconds, err = timed(b.requant, append(args, flags...)...)
	return seconds, err
}

// printGoal prints a measurement, and its goal if the sizes are those that the goal is for.
func (b bench) printGoal(measured, goal string, isMet bool) {
	switch {
	case b.sizes != fullSizes:
		fmt.Printf("Goal: %s, at a tiny size\n", measured)
	case isMet:
		fmt.Printf("Goal: %s; met (%s on an H100)\n", measured, goal)
	default:
		fmt.Printf("Goal: %s; MISSED (%s on an H100)\n", measured, goal)
	}
}

func (b bench) timeAWQ(name string, limit float64, flags ...string) error {
	flags = append(flags, "--device", "cuda:0", "--calibration", b.path("calibration.json"),
		"--calibration-samples", strconv.Itoa(b.calibration), "--seq-len", strconv.Itoa(b.length))
	seconds, err := b.convert("source", "awq", "awq", flags...)
	if err != nil {
		return err
	}
	b.printGoal(fmt.Sprintf("%s, %dx%d tokens: %.1f s", name, b.calibration, b.length, seconds),
		fmt.Sprintf("%g s", limit), seconds <= limit)
	return os.RemoveAll(b.path("awq"))
}

// figures are the keys of requant's report that both sides' results are compared by.
type figures struct {
	KL float64 `json:"kl_mean"`
}

func (b bench) timeValidation() error {
	if _, err := b.convert("source", "nf4", "nf4"); err != nil {
		return err
	}
	report, seconds, err := timed(b.requant, "validate", b.path("source"), b.path("nf4"), "--json", "--device", "cuda:0",
		"--text", b.path("text.json"), "--samples", strconv.Itoa(b.validation), "--seq-len", strconv.Itoa(b.length))
	if err != nil {
		return err
	}
	measured := fmt.Sprintf("validating NF4, %dx%d tokens: %.1f s", b.validation, b.length, seconds)
	if !pythonRuns("import torch, transformers") {
		fmt.Printf("Goal: %s; not compared, as python3 has no torch or no transformers\n", measured)
		return nil
	}
	peer, err := b.runTransformers()
	if err != nil {
		return fmt.Errorf("%s; transformers failed: %w", measured, err)
	}
	var ours figures
	if err := json.Unmarshal(report, &ours); err != nil {
		return err
	}
	if !(math.Abs(ours.KL-peer.KL) < klTolerance*peer.KL) {
		return fmt.Errorf("the mean KL is %g, and %g in transformers", ours.KL, peer.KL)
	}
	speedup := peer.seconds / seconds
	measured += fmt.Sprintf(", %.2fx the speed of %s (%.1f s)", speedup, peer.name, peer.seconds)
	b.printGoal(measured, fmt.Sprintf("%dx", validationSpeedup), speedup >= validationSpeedup)
	return nil
}

func pythonRuns(code string) bool { return exec.Command("python3", "-c", code).Run() == nil }

type peerRun struct {
	figures
	name    string
	seconds float64
}

// runTransformers has transformers load both models and compute the forward pass's figures. Its clock
// starts after the imports, and it neither compares the weights nor checks gradients.
func (b bench) runTransformers() (run peerRun, err error) {
	candidate, device := "nf4", "cuda"
	run.name = "transformers"
	if !pythonRuns("import torch; assert torch.cuda.is_available()") {
		if b.sizes == fullSizes {
			return run, errors.New("this PyTorch sees no GPU")
		}
		device, run.name = "cpu", run.name+" on the CPU"
	}
	if !pythonRuns("import accelerate, bitsandbytes") {
		candidate, run.name = "expanded", run.name+" reading a BF16 copy, for want of bitsandbytes"
		if _, err := b.convert("nf4", candidate, "bf16"); err != nil {
			return run, err
		}
	}
	output, _, err := timed("python3", b.figures,
		b.path("source"), b.path("peer"), b.path(candidate), b.path("windows.json"), "bfloat16", device)
	if err != nil {
		return run, err
	}
	printed := strings.TrimSpace(string(output))
	if run.seconds, err = strconv.ParseFloat(printed[strings.LastIndex(printed, "\n")+1:], 64); err != nil {
		return run, err
	}
	saved, err := os.ReadFile(b.path("peer/figures.json"))
	if err != nil {
		return run, err
	}
	err = json.Unmarshal(saved, &run.figures)
	return run, err
}
