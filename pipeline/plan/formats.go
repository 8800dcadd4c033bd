package plan

import (
	"github.com/requant-project/requant/codec"
	"github.com/requant-project/requant/container"
	"github.com/requant-project/requant/formats/safetensors"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/target"
)

// target returns the plan's target, which New or Parse has found.
func (p *Plan) target() target.Target {
	to, err := target.Named(p.Encoding.To)
	if err != nil {
		panic(err)
	}
	return to
}

// View returns a source with its weights grouped as the plan lists them.
func (p *Plan) View(source *codec.Model) *codec.Model { return p.target().View(source, p.Encoding) }

// Format returns the format that the plan's target writes, with zero points if it can have any.
func (p *Plan) Format() codec.Format { return p.target().Format(p.Encoding, false) }

// FormatOf returns the format of one of the plan's entries, which New or Parse has checked.
func (p *Plan) FormatOf(entry Entry) codec.Format {
	format, found := p.findFormat(entry)
	if !found {
		panic("plan: no format is named " + entry.To)
	}
	return format
}

// quantizedFormat returns the target's format or the entry's variant of it, and nil for an unknown variant.
func (p *Plan) quantizedFormat(entry Entry) codec.Format {
	if entry.Variant == "" {
		return p.target().Format(p.Encoding, entry.Symmetric)
	}
	for _, variant := range target.Variants(p.Encoding, entry.Symmetric) {
		if variant.Name == entry.Variant {
			return variant.Format
		}
	}
	return nil
}

func (p *Plan) findFormat(entry Entry) (codec.Format, bool) {
	if format := p.quantizedFormat(entry); format != nil && format.Name() == entry.To {
		return format, true
	}
	format, found := codec.Unquantized(entry.To)
	if _, isCopy := format.(codec.Copy); isCopy && entry.From != entry.To {
		return nil, false
	}
	return format, found
}

// checkFormats refuses a plan that names a target or a format which this build cannot write.
func (p *Plan) checkFormats() error {
	if _, err := target.Named(p.Encoding.To); err != nil {
		return err
	}
	if _, err := container.Named(p.ShardExtension()); err != nil {
		return err
	}
	for _, unit := range p.Units {
		for _, entry := range unit.Weights {
			if _, found := p.findFormat(entry); !found {
				return job.Refuse("the plan stores %s as %q, which --to %s cannot write: submit the job again",
					entry.Name, entry.To, p.Encoding.To)
			}
		}
	}
	return nil
}

// Tensors lists what the output stores for a weight.
func (p *Plan) Tensors(weight *codec.Weight, entry Entry) []safetensors.Info {
	return p.FormatOf(entry).Tensors(weight)
}

func sizeIn(format codec.Format, weight *codec.Weight) (bytes int64) {
	for _, stored := range format.Tensors(weight) {
		bytes += stored.Bytes()
	}
	return bytes
}
