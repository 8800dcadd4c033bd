package worker_test

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/internal/simd"
	"github.com/requant-project/requant/model/modeltest/fixture"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu"
)

const (
	// goldenPath has a line for each case: its name, the hash of its config.json, and the hash of its tensors.
	goldenPath = "testdata/golden.txt"
	// goldenVocabulary keeps the embedding and the head small.
	goldenVocabulary = 128
	// goldenCalibration is completed by the path of the calibration data. Its 48 tokens are too few to gather Hessians
	// from, so it pins only the range search and tuning. goldenHessians has enough for scales and error feedback.
	// goldenGradients adds the backward pass.
	goldenCalibration = `"calibration_samples": 3, "calibration": %q`
	goldenHessians    = `"fast": true, ` + goldenGradients
	goldenGradients   = `"calibration_samples": 12, "calibration": %q`
	goldenNF4         = `"to": "nf4", "pack_experts": true`
)

// goldenCase is one conversion. options are JSON keys of the request.
type goldenCase struct {
	name, options string
	// from names a source that writeGoldenSources makes, or an earlier case. It is "" for the BF16 source.
	from string
	// families limits the case to these, unless it is empty.
	families []string
	// data names the calibration data. It is "" for varied tokens.
	data string
	// unlike names an earlier case without the step that this one pins. The two must give different bytes.
	unlike string
}

var (
	// pinnedFamilies are only some of them, since the portable kernels are slow.
	pinnedFamilies    = []string{"llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe", "deepseek_v3", "gemma3_text"}
	oneDenseOneSparse = []string{"llama", "deepseek_v3"}
	goldenCases       = []goldenCase{
		{name: "bf16-from-fp8", options: `"to": "bf16"`, from: "fp8"},
		{name: "f16", options: `"to": "f16"`},
		{name: "f32", options: `"to": "f32"`},
		{name: "nf4", options: goldenNF4},
		{name: "nf4-single", options: goldenNF4 + `, "double_quant": false`},
		{name: "nf4-skip", options: goldenNF4 + `, "skip": ["layers.1.self_attn"]`},
		{name: "nf4-calibrated", options: goldenNF4 + `, ` + goldenCalibration},
		{name: "nf4-tuned", options: goldenNF4 + `, "tune": 3, ` + goldenCalibration, families: oneDenseOneSparse},
		{name: "bf16-from-nf4", options: `"to": "bf16"`, from: "nf4"},
		{name: "fp8-block", options: `"to": "fp8", "scales": "block"`, from: "aligned"},
		{name: "fp8-channel", options: `"to": "fp8", "scales": "channel"`},
		{name: "int8", options: `"to": "int8"`, families: oneDenseOneSparse},
		{name: "awq", options: `"to": "awq", ` + goldenCalibration},
		{name: "awq-gemm", options: `"to": "awq", "layout": "gemm", "group_size": 64, "pack_experts": true, ` +
			goldenCalibration, from: "fp8"},
		{name: "awq-rounded", options: `"to": "awq", "awq_stages": "none", "group_size": 32`},
		{name: "awq-skip", options: `"to": "awq", "awq_stages": "scales", "skip": ["o_proj"], ` + goldenCalibration,
			families: oneDenseOneSparse},
		{name: "awq-tuned", options: `"to": "awq", "tune": 3, ` + goldenCalibration, families: oneDenseOneSparse},
		// On varied random tokens, tuning overfits and may keep the untuned weights, as in deepseek_v3/awq-tuned.
		// With only a few distinct tokens, the held-out window is like the others and gains too.
		{
			name: "awq-tuned-repetitive", options: `"to": "awq", "tune": 8, ` + goldenCalibration, data: "repetitive",
			families: []string{"deepseek_v3"}, unlike: "awq",
		},
		{name: "awq-hessians", options: `"to": "awq", ` + goldenHessians, families: oneDenseOneSparse, unlike: "awq"},
		{
			name: "awq-no-feedback", options: `"to": "awq", "awq_stages": "scales,range", ` + goldenGradients,
			families: []string{"llama"}, unlike: "awq-hessians",
		},
		{name: "nf4-hessians", options: goldenNF4 + `, ` + goldenHessians, families: []string{"llama"},
			unlike: "nf4-calibrated"},
		{name: "awq-gradients", options: `"to": "awq", ` + goldenGradients, families: oneDenseOneSparse, unlike: "awq-hessians"},
		{name: "nf4-gradients", options: goldenNF4 + `, ` + goldenGradients, families: []string{"llama"}, unlike: "nf4-hessians"},
		{name: "awq-repacked", options: `"to": "awq", "layout": "compressed-tensors", "pack_experts": true`, from: "awq-gemm"},
		{name: "f16-from-awq", options: `"to": "f16"`, from: "awq"},
	}
)

// TestOutputBytesArePinned converts each of pinnedFamilies to every format. Calibration rounds differently on each
// instruction set, so the test runs itself again in a process that has only the portable kernels.
func TestOutputBytesArePinned(t *testing.T) {
	if simd.Best != simd.Portable {
		child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
		child.Env = append(os.Environ(), "REQUANT_SIMD=portable")
		if output, err := child.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, output)
		}
		return
	}
	golden, err := os.ReadFile(goldenPath)
	if err != nil {
		t.Fatal(err)
	}
	pinned := strings.Split(string(golden), "\n")
	for _, family := range pinnedFamilies {
		t.Run(family, func(t *testing.T) {
			t.Parallel()
			folder, hashes := writeGoldenSources(t, family), map[string]string{}
			for _, c := range goldenCases {
				if len(c.families) > 0 && !slices.Contains(c.families, family) {
					continue
				}
				hashes[c.name] = hashCheckpoint(t, c.convert(t, folder))
				if hashes[c.name] == hashes[c.unlike] {
					t.Errorf("%s gives the bytes of %s, and so pins nothing new", c.name, c.unlike)
				}
				line := family + "/" + c.name + " " + hashes[c.name]
				if !slices.Contains(pinned, line) {
					t.Errorf("%s lacks the line: %s", goldenPath, line)
				}
			}
		})
	}
}

// writeGoldenSources fills a new folder with a family's model in BF16 and in FP8, and with token IDs to calibrate on.
func writeGoldenSources(t *testing.T, family string) (folder string) {
	folder = t.TempDir()
	random := rand.New(rand.NewPCG(1, 2))
	ids := make([]int, 200)
	for i := range ids {
		ids[i] = random.IntN(goldenVocabulary)
	}
	tokens, err := json.Marshal(map[string]any{"input_ids": ids})
	for i := range ids {
		ids[i] %= 3
	}
	repetitive, repetitiveErr := json.Marshal(map[string]any{"input_ids": ids})
	keys := fixture.Keys{"vocab_size": goldenVocabulary}
	// FP8 block scales need projections whose widths are multiples of 128.
	aligned := fixture.Keys{"vocab_size": goldenVocabulary, "head_dim": 64}
	if family == "deepseek_v3" {
		aligned = fixture.Keys{"vocab_size": goldenVocabulary, "qk_rope_head_dim": 32}
	}
	err = errors.Join(err, repetitiveErr,
		os.WriteFile(filepath.Join(folder, "repetitive.jsonl"), repetitive, 0o644),
		fixture.Spec{Family: family, Keys: aligned}.Write(filepath.Join(folder, "aligned")),
		os.WriteFile(filepath.Join(folder, "tokens.jsonl"), tokens, 0o644),
		fixture.Spec{Family: family, Keys: keys}.Write(filepath.Join(folder, "source")),
		fixture.Spec{Family: family, Keys: keys, FP8: true}.Write(filepath.Join(folder, "fp8")),
	)
	if err != nil {
		t.Fatal(err)
	}
	return folder
}

func (c goldenCase) convert(t *testing.T, folder string) (output string) {
	source, output := filepath.Join(folder, "source"), filepath.Join(folder, c.name)
	if c.from != "" {
		source = filepath.Join(folder, c.from)
	}
	options := c.options
	if strings.Contains(options, "%q") {
		options = fmt.Sprintf(options, filepath.Join(folder, cmp.Or(c.data, "tokens")+".jsonl"))
	}
	request := fmt.Sprintf(`{"source": %q, "output": %q, "validate": "weights", "seq_len": 16, %s}`, source, output, options)
	if _, err := runConvert(storage.Any{}, hostCPU{}, json.RawMessage(request)); err != nil {
		t.Fatalf("%s: %v", c.name, err)
	}
	return output
}

// hashCheckpoint returns a hash of config.json, and one of every tensor's name, type, shape and bytes.
func hashCheckpoint(t *testing.T, folder string) string {
	config, err := os.ReadFile(filepath.Join(folder, checkpoint.ConfigName))
	if err != nil {
		t.Fatal(err)
	}
	opened, err := checkpoint.Open(t.Context(), storage.Any{}, folder)
	if err != nil {
		t.Fatal(err)
	}
	defer opened.Close()
	var lines []string
	for _, stored := range opened.Tensors() {
		lines = append(lines, fmt.Sprintf("%s %v %v %x", stored.Name, stored.DType, stored.Shape, sha256.Sum256(stored.Data())))
	}
	slices.Sort(lines)
	return fmt.Sprintf("%.6x %.10x", sha256.Sum256(config), sha256.Sum256([]byte(strings.Join(lines, "\n"))))
}

type hostCPU struct{ noDevices }

func (hostCPU) Use(_ context.Context, _ string, work func(tensor.Group) error) error {
	device := tensor.NewDevice(cpu.Default())
	err := device.Scope(func() error { return work(tensor.Group{device}) })
	return errors.Join(err, device.Close())
}
