// Package forward runs two checkpoints side by side on the same text, and measures how far
// the candidate's hidden states and predictions lie from the source's.
package forward

import (
	"context"
	"fmt"
	"slices"
	"sync"

	"github.com/requant-project/requant/formats/report"
	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/model"
	"github.com/requant-project/requant/model/parts"
	"github.com/requant-project/requant/pipeline/stream"
	"github.com/requant-project/requant/quant"
	"github.com/requant-project/requant/tensor"
)

// Side says which of the two models is meant.
type Side int

// The two sides.
const (
	Source Side = iota
	Candidate
)

func (s Side) String() string { return [...]string{"source", "candidate"}[s] }

// NonFiniteError reports where a model first computed a NaN or an infinity.
type NonFiniteError struct {
	Side Side
	// Layer is the block whose output is at fault or, if Logits is set, the number of blocks.
	Layer  int
	Logits bool
}

func (e *NonFiniteError) Error() string {
	if e.Logits {
		return fmt.Sprintf("the %s's logits are not finite", e.Side)
	}
	return fmt.Sprintf("the %s's activations are not finite after layer %d", e.Side, e.Layer)
}

// limits bound the memory of a comparison. A window that exceeds a limit goes alone.
type limits struct {
	// passTokens is how many tokens' hidden states are held for one pass over the weights.
	passTokens int
	// batchTokens is how many go through a block at once.
	batchTokens int
	// expertTokens is how many an expert should get, on average, each time that it is read.
	// A mixture's batches grow to that end, up to half a pass.
	expertTokens int
	// ids is how much of the vocabulary goes through the head at once.
	ids int
}

var defaultLimits = limits{passTokens: 8192, batchTokens: 1024, expertTokens: 128, ids: 2048}

// idsOnGPU replaces limits.ids where no cache has to hold the logits, and each slice of them costs a wait.
const idsOnGPU = 16384

func limitsOn(dev *tensor.Device) limits {
	l := defaultLimits
	if dev.Capacity() > 0 {
		l.ids = idsOnGPU
	}
	return l
}

// inBatches cuts hidden states [windows, tokens, hidden] into even runs of at most a batch of each window's tokens.
func (l limits) inBatches(hidden *tensor.Tensor) []*tensor.Tensor {
	return hidden.Chunk(1, 1+(hidden.Dim(1)-1)/l.batchTokens)
}

// Compare runs each model under its own config, at the devices' precision. The source's group shares the windows.
// Memory is bounded whatever the depth and the vocabulary; more windows add only 16 bytes a token, for the
// statistics. progress, which may be nil, counts tokens, with work in hand counted in part.
//
// A layer's error is the root mean square over tokens of each token's relative error, so that
// the few tokens with massive activations do not hide all the others.
func Compare(
	ctx context.Context, models [2]*model.Stored, windows [][]int32, progress stream.Progress,
) (*report.Forward, error) {
	c, err := limitsOn(models[Source].Device).run(ctx, models, windows, progress)
	if err != nil {
		return nil, err
	}
	return c.report(windows), nil
}

// CompareHidden is Compare for a source without a head.
func CompareHidden(
	ctx context.Context, models [2]*model.Stored, windows [][]int32, progress stream.Progress,
) (*report.HiddenStates, error) {
	c, err := limitsOn(models[Source].Device).run(ctx, models, windows, progress)
	if err != nil {
		return nil, err
	}
	return &report.HiddenStates{
		Tokens: int(c.total), OutputError: c.outputs.relativeError(), LayerErrors: c.layerErrors(),
		F16Peak: c.peaks[Candidate].report(),
	}, nil
}

func (l limits) run(
	ctx context.Context, models [2]*model.Stored, windows [][]int32, progress stream.Progress,
) (*comparison, error) {
	if len(windows) == 0 {
		return nil, job.Refuse("there is no text to compare the models on")
	}
	spec := models[Source].Spec
	if experts := spec.Experts(); experts != nil {
		wanted := l.expertTokens * experts.Count / experts.Rule.PerToken
		l.batchTokens = max(l.batchTokens, min(wanted, l.passTokens/2))
	}
	group := models[Source].Group()
	c := newComparison(models, group[0], l, &meter{progress: progress})
	for _, window := range windows {
		if len(window) < 2 {
			return nil, job.Refuse("a window needs at least 2 tokens, and one has %d", len(window))
		}
		if err := models[Source].CheckTokens(window); err != nil {
			return nil, err
		}
		c.total += int64(len(window))
	}
	c.headShare = 2 * float64(spec.Vocabulary) * float64(spec.Hidden) / spec.FlopsPerToken(len(windows[0]))

	for rest := windows; len(rest) > 0; {
		count := 0
		for range group {
			count += fitting(rest[count:], l.passTokens)
		}
		if err := c.share(ctx, group[:min(len(group), count)], rest[:count]); err != nil {
			return nil, err
		}
		rest = rest[count:]
	}
	if progress != nil {
		progress(c.total, c.total)
	}
	return c, nil
}

// fitting counts the leading windows that fit within a number of tokens. The first always does.
func fitting(windows [][]int32, tokens int) int {
	for count, window := range windows {
		if tokens -= len(window); tokens < 0 {
			return max(count, 1)
		}
	}
	return len(windows)
}

// comparison is one device's work and figures.
type comparison struct {
	models  [2]*model.Stored
	limits  limits
	tally   *tally
	outputs outputTally
	routing []*routingTally
	peaks   [2]*peak
	*meter
}

func newComparison(models [2]*model.Stored, dev *tensor.Device, l limits, m *meter) *comparison {
	source, candidate := models[Source].On(dev), models[Candidate].On(dev)
	c := &comparison{
		models: [2]*model.Stored{source, candidate}, limits: l, meter: m,
		tally:   &tally{layerSquares: make([]float64, source.Layers)},
		routing: newRoutingTallies(source.Spec, candidate.Spec),
	}
	if candidate.DType() == tensor.F16 {
		c.peaks[Candidate] = &peak{}
	}
	return c
}

// share gives each device a run of the windows for one pass, and adds up their figures in the order of the text.
func (c *comparison) share(ctx context.Context, group tensor.Group, windows [][]int32) error {
	members := []*comparison{c}
	for _, dev := range group[1:] {
		members = append(members, newComparison(c.models, dev, c.limits, c.meter))
	}
	err := group.Run(func(dev *tensor.Device) error {
		first, end := len(windows)*dev.Rank()/len(group), len(windows)*(dev.Rank()+1)/len(group)
		return dev.Scope(func() error { return members[dev.Rank()].pass(ctx, windows[first:end]) })
	})
	if err != nil {
		return err
	}
	for _, member := range members[1:] {
		c.tally.merge(member.tally)
		c.outputs.merge(member.outputs)
		c.peaks[Candidate].merge(member.peaks[Candidate])
		for layer, t := range c.routing {
			t.merge(member.routing[layer])
		}
	}
	return nil
}

// batch is a few windows of one length, and how far each model has taken them.
type batch struct {
	windows [][]int32
	hidden  [2]*tensor.Tensor
	// routings are those of the latest block that had experts.
	routings [2]*tensor.Routing
}

func (b *batch) tokens() int { return len(b.windows) * len(b.windows[0]) }

// pass reads both models once, block by block in turn.
func (c *comparison) pass(ctx context.Context, windows [][]int32) error {
	batches, err := c.embed(windows)
	if err != nil {
		return err
	}
	defer c.peaks[Candidate].discard()
	layers := c.models[Source].Layers
	var order []model.Place
	for layer := range layers {
		order = append(order, model.Place{Model: c.models[Source], Layer: layer})
		order = append(order, model.Place{Model: c.models[Candidate], Layer: layer})
	}
	err = model.Stream(ctx, order, func(place model.Place, block *model.Block) error {
		side := Side(slices.Index(c.models[:], place.Model))
		c.peaks[side].watch(block)
		observeHidden := func(state *tensor.Tensor) { c.peaks[side].observeHidden(place, state) }
		for _, b := range batches {
			output, err := c.runBlock(block, b.hidden[side], observeHidden)
			if err != nil {
				return err
			}
			b.hidden[side] = output.Keep()
			observeHidden(output)
			if block.Mixture != nil {
				b.routings[side] = block.Mixture.Routing
			}
			if err := c.advance(ctx, float64(b.tokens())*(1-c.headShare)/float64(2*layers)); err != nil {
				return err
			}
		}
		if side == Source {
			c.peaks[Candidate].settle() // after the block before, whose experts also ran for the other devices
			return nil
		}
		return c.compareHidden(place.Layer, batches)
	})
	if err != nil {
		return err
	}
	if c.peaks[Candidate].settle(); c.models[Source].Headless {
		return c.compareOutputs(batches)
	}
	return c.compareHeads(ctx, batches)
}

// runBlock frees hidden and returns the block's output. It calls observe with the hidden state between sublayers.
func (c *comparison) runBlock(
	block *model.Block, hidden *tensor.Tensor, observe func(*tensor.Tensor),
) (output *tensor.Tensor, err error) {
	err = hidden.Device().Scope(func() error {
		for i, sublayer := range block.Sublayers {
			if i > 0 {
				observe(hidden)
			}
			input := hidden
			hidden = c.runSublayer(sublayer, input)
			input.Free()
		}
		output = hidden.Keep()
		return nil
	})
	return output, err
}

// runSublayer gives an MLP a long window one batch at a time. Attention needs the whole window,
// and a mixture would read its experts again for each batch.
func (c *comparison) runSublayer(sublayer model.Residual, hidden *tensor.Tensor) *tensor.Tensor {
	if _, isMLP := sublayer.Branch.(*parts.MLP); !isMLP || hidden.Dim(1) <= c.limits.batchTokens {
		return sublayer.Forward(hidden)
	}
	var outputs []*tensor.Tensor
	for _, batch := range c.limits.inBatches(hidden) {
		outputs = append(outputs, sublayer.Forward(batch))
	}
	return tensor.Cat(1, outputs...)
}

func (c *comparison) embed(windows [][]int32) (batches []*batch, err error) {
	for len(windows) > 0 {
		count, most := 1, fitting(windows, c.limits.batchTokens)
		for count < most && len(windows[count]) == len(windows[0]) {
			count++
		}
		b := &batch{windows: windows[:count]}
		for side, stored := range c.models {
			if b.hidden[side], err = stored.Embed(b.windows...); err != nil {
				return nil, err
			}
		}
		batches = append(batches, b)
		windows = windows[count:]
	}
	return batches, nil
}

func (c *comparison) compareHidden(layer int, batches []*batch) error {
	var lengths []*tensor.Tensor
	for _, b := range batches {
		source := c.models[Source].HiddenState(b.hidden[Source])
		difference := c.models[Candidate].HiddenState(b.hidden[Candidate]).Sub(source)
		lengths = append(lengths, squaredLengths(source), squaredLengths(difference))
		difference.Free()
	}
	read := readAtOnce(lengths)
	for i, b := range batches {
		sizes, errors := read[2*i], read[2*i+1]
		for side, values := range [][]float32{sizes, errors} {
			if !finite(values) {
				return &NonFiniteError{Side: Side(side), Layer: layer}
			}
		}
		c.tally.addHidden(layer, sizes, errors)
		if c.routing[layer] != nil {
			c.routing[layer].add(b.routings)
		}
	}
	return nil
}

// squaredLengths returns one value for each token.
func squaredLengths(hidden *tensor.Tensor) *tensor.Tensor {
	squares := hidden.Mul(hidden)
	defer squares.Free()
	return squares.Sum(-1)
}

// readAtOnce returns the elements of some F32 tensors, and waits for their device only once.
func readAtOnce(tensors []*tensor.Tensor) [][]float32 {
	flat := make([]*tensor.Tensor, len(tensors))
	for i, t := range tensors {
		flat[i] = t.Reshape(-1)
		defer flat[i].Free()
	}
	all := tensor.Cat(0, flat...)
	defer all.Free()
	values, read := all.Float32s(), make([][]float32, len(tensors))
	for i, t := range tensors {
		read[i], values = values[:t.Len()], values[t.Len():]
	}
	return read
}

// meter adds up the progress of all the devices.
type meter struct {
	progress  stream.Progress
	total     int64
	headShare float64 // of a token's arithmetic

	lock sync.Mutex
	done float64
}

// advance reports work worth a number of tokens, and returns the context's error.
func (m *meter) advance(ctx context.Context, tokens float64) error {
	m.lock.Lock()
	defer m.lock.Unlock()
	m.done += tokens
	if m.progress != nil {
		m.progress(int64(m.done), m.total)
	}
	return ctx.Err()
}

func finite(values []float32) bool { return quant.Fast.FirstBeyond(values, tensor.F32) < 0 }
