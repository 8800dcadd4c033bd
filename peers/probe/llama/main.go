// Command llama exposes the forward pass, its gradients and the validation figures to the
// conformance tests, and times them for the benchmarks. Results are JSON on stdout.
//
//	llama logits CHECKPOINT WINDOWS.json OUT.safetensors
//	llama gradients CHECKPOINT WINDOWS.json OUT.safetensors
//	llama compare [-fast] SOURCE CANDIDATE WINDOWS.json
//	llama check [-fast] [-seed N] SOURCE CANDIDATE WINDOWS.json
//	llama forward [-windows 4] [-seq-len 512] [-repeats 3] CHECKPOINT
//	llama backward [-windows 4] [-seq-len 512] [-repeats 3] [-blocks 2] CHECKPOINT
//
// WINDOWS.json is a list of lists of token ids.
package main

import (
	"context"
	"encoding/json"
	"errors"
	"flag"
	"fmt"
	"os"

	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu"
)

// probe is one invocation. The checkpoints that it opens stay mapped until the process ends.
type probe struct {
	dev  *tensor.Device
	args []string

	seed                             uint64
	windows, seqLen, repeats, blocks int
}

var commands = map[string]struct {
	arguments int
	run       func(*probe) (any, error)
}{
	"logits":    {3, (*probe).logits},
	"gradients": {3, (*probe).gradients},
	"compare":   {3, (*probe).compare},
	"check":     {3, (*probe).check},
	"forward":   {1, (*probe).timeForward},
	"backward":  {1, (*probe).timeBackward},
}

func main() {
	if err := run(os.Args[1:]); err != nil {
		fmt.Fprintln(os.Stderr, "llama:", err)
		os.Exit(1)
	}
}

func run(args []string) error {
	if len(args) == 0 || commands[args[0]].run == nil {
		return errors.New("name a command: logits, gradients, compare, check, forward or backward")
	}
	command, p := commands[args[0]], &probe{dev: tensor.NewDevice(cpu.Default())}
	defer p.dev.Close()

	flags := flag.NewFlagSet(args[0], flag.ExitOnError)
	fast := flags.Bool("fast", false, "let products round their operands, as timings always do")
	flags.Uint64Var(&p.seed, "seed", 0, "seed of random directions and inputs")
	flags.IntVar(&p.windows, "windows", 4, "windows to time")
	flags.IntVar(&p.seqLen, "seq-len", 512, "tokens in a timed window")
	flags.IntVar(&p.repeats, "repeats", 3, "runs, of which the fastest counts")
	flags.IntVar(&p.blocks, "blocks", 2, "leading blocks to backpropagate through")
	if err := flags.Parse(args[1:]); err != nil {
		return err
	}
	if p.args = flags.Args(); len(p.args) != command.arguments {
		return fmt.Errorf("%s takes %d arguments after its flags", args[0], command.arguments)
	}
	if min(p.windows, p.seqLen, p.repeats, p.blocks) < 1 {
		return errors.New("counts must be positive")
	}
	if *fast {
		p.dev.SetPrecision(tensor.Fast)
	}
	return p.dev.Scope(func() error {
		result, err := command.run(p)
		if err != nil {
			return err
		}
		return json.NewEncoder(os.Stdout).Encode(result)
	})
}

func (p *probe) open(path string) (*model.Stored, error) {
	m, err := model.OpenCheckpoint(context.Background(), storage.Any{}, path)
	if err != nil {
		return nil, err
	}
	return model.Open(p.dev, m)
}
