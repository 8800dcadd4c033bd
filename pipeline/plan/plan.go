// Package plan decides, from headers and config alone, the format of every weight of a
// source and the shards of its output. Whatever can be refused that early is refused here.
package plan

import (
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"fmt"
	"path/filepath"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/formats/checkpoint"
	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/formats/sidefiles"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/target"
)

// Version is the version of the plan file, and of the work folder around it. Parse reads every earlier one.
const Version = 3

// unitsVersion changes only when finished units of earlier versions can no longer be reused.
const unitsVersion = 1

// MaxUnits keeps the list of finished units well inside one Temporal payload.
const MaxUnits = 4000

// Plan is everything that a conversion will write.
type Plan struct {
	Version        int          `json:"version"`
	EncoderVersion int          `json:"encoder_version"`
	Source         job.Location `json:"source"`
	// Identity changes if the source does, so that two sources never mix in one output.
	Identity string `json:"identity"`
	// Settings does the same for the files beside the config that say how the weights are stored.
	Settings string `json:"settings,omitempty"`
	// Fingerprint is set by AddFingerprint.
	Fingerprint string       `json:"fingerprint,omitempty"`
	Encoding    job.Encoding `json:"encoding"`
	Units       []Unit       `json:"units"`
	// ShardLengths counts the weights in each shard of the output. It is nil if the shards are the units.
	ShardLengths []int `json:"shard_lengths,omitempty"`
	// Extension names the output's container. It is empty for container.Default.
	Extension string `json:"container,omitempty"`
	// Names is the stem of the shards' names.
	Names checkpoint.WeightNames `json:"names,omitempty"`
	// Calibration is nil unless the last units are decoder blocks.
	Calibration *Calibration `json:"calibration,omitempty"`
	// Search is nil unless the encoding has a target for its KL or its size. Package search adds it.
	Search *Search `json:"search,omitempty"`
	// Config is the text of the output's config.json, and empty if the source has none.
	Config   string           `json:"config,omitempty"`
	Files    []sidefiles.File `json:"files"`
	LeftOut  []report.LeftOut `json:"left_out"`
	Overview job.Overview     `json:"overview"`

	// Spec returns what model.SpecOf does for the source, and works it out only once. A parsed plan has none.
	Spec func() (*model.Spec, error) `json:"-"`
}

// Calibration is the part of a plan that goes through the model block by block.
type Calibration struct {
	// FirstUnit holds block 0, and the other blocks follow it.
	FirstUnit int `json:"first_unit"`
	// Windows are the tokens, which package calibrate fills in. Plain rounding has none.
	Windows [][]int32 `json:"windows,omitempty"`
	// Notes say where the data fell short.
	Notes []string `json:"notes,omitempty"`
	// MaxInFlight is how many blocks may run at once. Package calibrate fills it in too.
	MaxInFlight int `json:"max_in_flight,omitempty"`
	// BackwardBatches is how many batches of windows, from the first on, also go through a backward pass.
	// BackwardInFlight of those passes may run at once.
	BackwardBatches  int `json:"backward_batches,omitempty"`
	BackwardInFlight int `json:"backward_in_flight,omitempty"`
	// AssemblyBytes is the part of the overview's DiskBytes that is free until every block is finished.
	AssemblyBytes int64 `json:"-"`
}

// Unit is one piece of work: a shard of the output, or a calibrated block.
type Unit struct {
	Weights []Entry `json:"weights"`
	Bytes   int64   `json:"bytes"`
}

// Entry says how one weight is written.
type Entry struct {
	Name string `json:"name"`
	From string `json:"from"`
	To   string `json:"to"`
	// Reason says why a weight does not get the target format.
	Reason string `json:"reason,omitempty"`
	// Symmetric marks integers that have no zero points.
	Symmetric bool `json:"symmetric,omitempty"`
	// Variant names the target.Variant that a search has chosen for the weight.
	Variant string `json:"variant,omitempty"`
}

// New plans the conversion of a model. The encoding has been normalized.
func New(source *codec.Model, location job.Location, encoding job.Encoding) (*Plan, error) {
	return newMixed(source, location, encoding, nil)
}

// newMixed also takes the names of some weights' variants.
func newMixed(
	source *codec.Model, location job.Location, encoding job.Encoding, variantOf map[string]string,
) (*Plan, error) {
	to, err := target.Named(encoding.To)
	if err != nil {
		return nil, err
	}
	source = to.View(source, encoding)
	plan := &Plan{Version: Version, EncoderVersion: codec.EncoderVersion, Source: location, Encoding: encoding}
	if plan.Identity, err = source.Checkpoint.Identity(); err != nil {
		return nil, err
	}
	if plan.Settings, err = source.Checkpoint.SettingsDigest(); err != nil {
		return nil, err
	}
	plan.Names, plan.LeftOut = source.Checkpoint.OutputNames(), slices.Clone(source.Dropped)
	choice, err := target.Decide(to, source, encoding, variantOf)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", location.Name, err)
	}
	plan.Encoding, plan.Extension, plan.Spec = choice.Options, choice.Container, choice.Spec
	if source.Checkpoint.Config != nil {
		config, err := codec.OutputConfig(source.Checkpoint.Config, choice.DType, choice.Quantization)
		if err != nil {
			return nil, err
		}
		plan.Config = string(config.Bytes())
	}
	plan.cutIntoUnits(source, choice, variantOf)
	assembledBytes := plan.cutIntoShards(source)
	if count := max(len(plan.Units), len(plan.ShardLengths)); count > MaxUnits {
		return nil, job.Refuse("the output would have %d shards, and the limit is %d: raise --max-shard-size",
			count, MaxUnits)
	}
	plan.summarize(source, choice.Notes)
	if plan.Calibration != nil {
		plan.Calibration.AssemblyBytes = assembledBytes
	}
	plan.Overview.DiskBytes += assembledBytes
	return plan, nil
}

// cutIntoUnits gives each weight the format that the target chose, and a unit. Calibrated blocks come last, so that
// whatever streaming refuses is refused before the long work.
func (p *Plan) cutIntoUnits(source *codec.Model, choice *target.Choice, variantOf map[string]string) {
	blocks := make([]Unit, choice.Blocks)
	for _, weight := range source.Weights() {
		format, reason := choice.Except(weight)
		entry := Entry{Name: weight.Name, From: weight.Format, Reason: reason}
		if format == nil {
			entry.Symmetric, entry.Variant = choice.Symmetric, variantOf[weight.Name]
			format = p.quantizedFormat(entry)
		}
		entry.To = format.Name()
		size := sizeIn(format, weight)
		if layer, isCalibrated := choice.BlockOf[weight.Name]; isCalibrated {
			blocks[layer] = Unit{append(blocks[layer].Weights, entry), blocks[layer].Bytes + size}
			continue
		}
		p.Units = p.appendToShards(p.Units, entry, size)
	}
	if len(blocks) > 0 {
		p.Calibration = &Calibration{FirstUnit: len(p.Units)}
		p.Units = append(p.Units, blocks...)
	}
}

func (p *Plan) summarize(source *codec.Model, notes []string) {
	input := source.Summary(p.Source.Name)
	overview := job.Overview{
		Source: input.Name, SourceFormat: input.Format, To: p.Encoding.To, Parameters: input.Parameters,
		SourceBytes: input.Bytes, Shards: len(p.Shards()), MemoryBytes: streamingMemory, Notes: notes,
	}
	for _, unit := range p.Units {
		overview.OutputBytes += unit.Bytes
		for _, entry := range unit.Weights {
			if entry.From == entry.To {
				overview.Copied++
			} else {
				overview.Converted++
			}
		}
	}
	output := report.Checkpoint{Parameters: input.Parameters, Bytes: overview.OutputBytes}
	overview.BitsPerWeight = output.BitsPerWeight()
	overview.DiskBytes = overview.OutputBytes + int64(len(source.Weights()))*bookkeepingPerWeight
	p.Overview = overview
}

const (
	// streamingMemory covers the program, its server and the chunks in flight.
	streamingMemory = 256 << 20
	// bookkeepingPerWeight covers a weight's lines in the headers, index, plan and tables.
	bookkeepingPerWeight = 2 << 10
)

// Stages lists the runs of units that the workflow makes.
func (p *Plan) Stages() []job.Stage {
	var sizes []int64
	for _, unit := range p.Units {
		sizes = append(sizes, unit.Bytes)
	}
	if p.Calibration == nil {
		return []job.Stage{{Activity: job.ActivityConvertShard, Sizes: sizes}}
	}
	first := p.Calibration.FirstUnit
	blocks := job.Stage{Activity: job.ActivityCalibrateBlock, Sizes: sizes[first:], OnDevice: true}
	blocks.WaitsFor, blocks.BackwardBatches = job.PreviousUnit, p.Calibration.BackwardBatches
	blocks.BackwardInFlight = p.Calibration.BackwardInFlight
	if p.Calibration.MaxInFlight > 1 {
		blocks.WaitsFor, blocks.MaxInFlight = job.PreviousFirstBatch, p.Calibration.MaxInFlight
	}
	return []job.Stage{{Activity: job.ActivityConvertShard, Sizes: sizes[:first]}, blocks}
}

// Key is equal for two plans exactly when they may share finished units. A search's target changes no byte of its
// baseline, so it is left out. The key of a revision with upgrades starts with its search's ChoicesKey.
func (p *Plan) Key() string {
	encoding := p.Encoding
	encoding.TargetKL, encoding.TargetSize = nil, 0
	parts := []any{unitsVersion, p.EncoderVersion, p.Source.Path, p.Identity, encoding, p.Units}
	if p.Calibration != nil {
		parts = append(parts, p.Calibration.Windows)
		if p.Calibration.BackwardBatches > 0 {
			parts = append(parts, p.Calibration.BackwardBatches)
		}
	}
	if p.Search != nil && p.Search.IsMixed {
		return p.Search.ChoicesKey + Digest(mustMarshal(parts))
	}
	return Digest(mustMarshal(parts))
}

// Marshal renders the plan file.
func (p *Plan) Marshal() []byte { return mustMarshal(p) }

// Parse reads a plan file, and refuses one that this build would carry out differently.
func Parse(data []byte) (*Plan, error) {
	var plan Plan
	if err := json.Unmarshal(data, &plan); err != nil {
		return nil, job.Refuse("the plan file is damaged: %w", err)
	}
	if plan.Version < 1 || plan.Version > Version || plan.EncoderVersion != codec.EncoderVersion {
		return nil, job.Refuse("another version of requant planned this job "+
			"(plan %d, encoder %d; this worker has %d and %d): submit it again",
			plan.Version, plan.EncoderVersion, Version, codec.EncoderVersion)
	}
	if slices.ContainsFunc(plan.Files, func(file sidefiles.File) bool { return !filepath.IsLocal(file.Path) }) {
		return nil, job.Refuse("the plan names a file outside the source")
	}
	if err := plan.checkFormats(); err != nil {
		return nil, err
	}
	return &plan, nil
}

// Digest names a file by its content.
func Digest(data []byte) string {
	sum := sha256.Sum256(data)
	return hex.EncodeToString(sum[:12])
}

func mustMarshal(value any) []byte {
	data, err := json.Marshal(value)
	if err != nil {
		panic(err) // a plan holds only strings and finite numbers
	}
	return data
}
