package plan

import (
	"cmp"
	"slices"

	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/container"
)

// Shard is one weights file of the output.
type Shard struct {
	Weights []Entry
	// Unit is the unit that holds just these weights, or -1 if the shard has to be assembled.
	Unit int
}

// ShardExtension ends the names of the output's weights files.
func (p *Plan) ShardExtension() string { return cmp.Or(p.Extension, container.Default) }

// Container returns the output's container, which the target has chosen or Parse has checked.
func (p *Plan) Container() container.Container {
	chosen, err := container.Named(p.ShardExtension())
	if err != nil {
		panic(err)
	}
	return chosen
}

// ShardNames lists the names of the output's weights files.
func (p *Plan) ShardNames() []string {
	names := make([]string, len(p.Shards()))
	for index := range names {
		names[index] = p.Names.Shard(index, len(names), p.ShardExtension())
	}
	return names
}

// Shards lists the output's weights files.
func (p *Plan) Shards() (shards []Shard) {
	var entries []Entry
	unitAt, lengths := map[int]int{}, p.ShardLengths
	for index, unit := range p.Units {
		unitAt[len(entries)] = index
		entries = append(entries, unit.Weights...)
		if p.ShardLengths == nil {
			lengths = append(lengths, len(unit.Weights))
		}
	}
	start := 0
	for _, length := range lengths {
		unit, startsUnit := unitAt[start]
		if !startsUnit || len(p.Units[unit].Weights) != length || p.Extension != "" {
			unit = -1
		}
		shards = append(shards, Shard{entries[start : start+length], unit})
		start += length
	}
	return shards
}

// NeedsAssembly reports whether the output's shards are other than its units.
func (p *Plan) NeedsAssembly() bool { return p.ShardLengths != nil }

// cutIntoShards fills shards up to the largest size, whatever the size of the calibrated blocks.
// It returns the bytes that assembling them writes.
func (p *Plan) cutIntoShards(model *codec.Model) (rewritten int64) {
	if p.Container().IsSelfContained() {
		p.ShardLengths = []int{len(model.Weights())}
		for _, unit := range p.Units {
			rewritten += unit.Bytes
		}
		return rewritten
	}
	if p.Calibration == nil {
		return 0
	}
	var shards []Unit
	for _, unit := range p.Units {
		for _, entry := range unit.Weights {
			weight, _ := model.Weight(entry.Name) // the entries were made from this model
			shards = p.appendToShards(shards, entry, sizeIn(p.FormatOf(entry), weight))
		}
	}
	if slices.EqualFunc(shards, p.Units, func(a, b Unit) bool { return len(a.Weights) == len(b.Weights) }) {
		return 0
	}
	for _, shard := range shards {
		p.ShardLengths = append(p.ShardLengths, len(shard.Weights))
	}
	for index, shard := range p.Shards() {
		if shard.Unit < 0 {
			rewritten += shards[index].Bytes
		}
	}
	return rewritten
}

// appendToShards puts a weight in the last shard, or in a new one if it does not fit.
// A weight's tensors stay together, as some loaders expect.
func (p *Plan) appendToShards(shards []Unit, entry Entry, size int64) []Unit {
	if len(shards) == 0 || shards[len(shards)-1].Bytes+size > int64(p.Encoding.MaxShardSize) {
		shards = append(shards, Unit{})
	}
	last := &shards[len(shards)-1]
	last.Weights = append(last.Weights, entry)
	last.Bytes += size
	return shards
}
