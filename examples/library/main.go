// Command library uses requant's packages as another Go module would. It reads a weight from a
// safetensors file, quantizes it to NF4, and multiplies by the packed weight on the CPU.
// Given a workflow history, it also replays that, as a program that hosts the workflows would.
//
//	go run ./examples/library FILE.safetensors TENSOR [HISTORY.json]
package main

import (
	"encoding/binary"
	"fmt"
	"log"
	"log/slog"
	"math"
	"math/rand/v2"
	"os"

	temporallog "go.temporal.io/sdk/log"

	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu"
	"github.com/requant-project/requant/workflows"
)

func main() {
	log.SetFlags(0)
	if len(os.Args) != 3 && len(os.Args) != 4 {
		log.Fatal("usage: library FILE.safetensors TENSOR [HISTORY.json]")
	}
	values, shape, err := readMatrix(os.Args[1], os.Args[2])
	if err != nil {
		log.Fatal(err)
	}
	if err := compareProducts(values, shape); err != nil {
		log.Fatal(err)
	}
	if len(os.Args) == 4 {
		if err := replay(os.Args[3]); err != nil {
			log.Fatal(err)
		}
		fmt.Println("The history replays.")
	}
}

func readMatrix(path, name string) (values []float32, shape []int, err error) {
	file, err := safetensors.Open(path)
	if err != nil {
		return nil, nil, err
	}
	defer file.Close()
	stored, found := file.Tensor(name)
	if !found || stored.DType != safetensors.BF16 || len(stored.Shape) != 2 {
		return nil, nil, fmt.Errorf("%s has no BF16 matrix called %s", path, name)
	}
	values = make([]float32, stored.Elements())
	quant.Fast.Widen(values, stored.Data(), tensor.BF16)
	return values, stored.Shape, nil
}

func quantize(values []float32, shape []int) (*quant.NF4, error) {
	codes := make([]byte, (len(values)+1)/2)
	absmax := make([]float32, (len(values)+quant.NF4BlockSize-1)/quant.NF4BlockSize)
	quant.Fast.EncodeNF4(codes, absmax, values)
	stored, err := binary.Append(nil, binary.LittleEndian, absmax)
	return &quant.NF4{
		Dims: shape, Rounding: tensor.BF16, BlockSize: quant.NF4BlockSize,
		Codes: codes, Codebook: quant.NF4Codebook(), Absmax: stored,
	}, err
}

// compareProducts prints how far NF4 moves the weight's product with random inputs.
func compareProducts(values []float32, shape []int) error {
	packed, err := quantize(values, shape)
	if err != nil {
		return err
	}
	device := tensor.NewDevice(cpu.Default())
	defer device.Close()
	return device.Scope(func() error {
		inputs := device.Normal(rand.New(rand.NewPCG(1, 2)), tensor.F32, 16, shape[1])
		exact := inputs.Linear(tensor.FromSlice(device, values, shape...))
		difference := inputs.LinearPacked(device.BorrowPacked(packed)).Sub(exact)
		relative := math.Sqrt(difference.Mul(difference).Sum().Item() / exact.Mul(exact).Sum().Item())
		fmt.Printf("NF4 changes the product by %.1f%%.\n", 100*relative)
		return nil
	})
}

func replay(path string) error {
	history, err := os.Open(path)
	if err != nil {
		return err
	}
	defer history.Close()
	return workflows.Replay(temporallog.NewStructuredLogger(slog.New(slog.DiscardHandler)), history)
}
