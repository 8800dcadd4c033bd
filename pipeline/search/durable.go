package search

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"

	"github.com/requant-project/requant/pipeline/spill"
	"github.com/requant-project/requant/storage"
	"github.com/requant-project/requant/tensor"
)

// Each file of a search is named for what it holds, and can be computed again if it is lost.
// Attempts may therefore share them: one that stalls and wakes can cost another time, but nothing else.

// pass takes F32 states [windows, tokens, hidden] through the blocks.
type pass struct {
	name  string
	start func() (*tensor.Tensor, error)
	// step is given the number of steps before it.
	step func(done int, state *tensor.Tensor) (*tensor.Tensor, error)
	// sums are what the steps add up. They are saved with each state.
	sums []float64
	// keepsAll keeps every state, where other passes keep only the latest.
	keepsAll bool
	// cost is a step's worth, for progress.
	cost int
}

// run returns a pass's state after a number of steps, going on from the latest that was saved.
func (m *meter) run(p pass, steps int) (*tensor.Tensor, error) {
	state, done, err := m.resume(p, steps)
	for m.advance(done * p.cost); err == nil && done < steps; done++ {
		before := state
		if state, err = m.kept(func() (*tensor.Tensor, error) { return p.step(done, before) }); err == nil {
			err = m.save(p, done+1, state)
		}
		if err == nil && !p.keepsAll {
			err = m.Store.RemoveAll(m.ctx, m.statePath(p, done))
		}
		before.Free()
		m.advance(p.cost)
	}
	return state, err
}

// kept frees all that compute makes but its result.
func (m *meter) kept(compute func() (*tensor.Tensor, error)) (result *tensor.Tensor, err error) {
	err = m.dev.Scope(func() error {
		if result, err = compute(); err == nil {
			result.Keep()
		}
		return err
	})
	return result, err
}

func (m *meter) resume(p pass, steps int) (state *tensor.Tensor, done int, err error) {
	for done = steps; done > 0; done-- {
		if state, err = m.kept(func() (*tensor.Tensor, error) { return m.load(p, done) }); !errors.Is(err, spill.ErrLost) {
			return state, done, err
		}
	}
	state, err = m.kept(p.start)
	return state, 0, err
}

func (m *meter) statePath(p pass, done int) string {
	return storage.Join(m.folder, fmt.Sprintf("%s.%d.state", p.name, done))
}

func stateSize(tokens, hidden int) int64 { return int64(tokens) * int64(hidden*tensor.F32.Size()) }

func (m *meter) load(p pass, done int) (*tensor.Tensor, error) {
	size := stateSize(m.tokens(), m.source.Hidden)
	data := make([]byte, size+int64(binary.Size(p.sums)))
	if err := spill.Load(m.ctx, m.Store, m.statePath(p, done), data); err != nil {
		return nil, err
	}
	_, err := binary.Decode(data[size:], binary.LittleEndian, p.sums)
	return m.dev.Borrow(data[:size], tensor.F32, len(m.windows), len(m.windows[0]), m.source.Hidden).Copy(), err
}

func (m *meter) save(p pass, done int, state *tensor.Tensor) error {
	size := stateSize(m.tokens(), m.source.Hidden)
	data := make([]byte, size+int64(binary.Size(p.sums)))
	state.ReadInto(data[:size])
	if _, err := binary.Encode(data[size:], binary.LittleEndian, p.sums); err != nil {
		return err
	}
	commit, err := spill.Save(m.ctx, m.Store, m.statePath(p, done), data)
	if err != nil {
		return err
	}
	return commit()
}

// remember returns a saved result, or computes and saves it. The last state of a pass of the same name then goes.
func remember[T any](m *meter, name string, compute func() (T, error)) (result T, err error) {
	if found, err := m.recall(name, &result); found || err != nil {
		return result, err
	}
	err = m.dev.Scope(func() error {
		result, err = compute()
		return err
	})
	if err == nil {
		err = m.note(name, result)
	}
	if err == nil {
		err = m.Store.RemoveAll(m.ctx, m.statePath(pass{name: name}, m.source.Layers))
	}
	return result, err
}

// recall takes a damaged file for none.
func (m *meter) recall(name string, result any) (found bool, err error) {
	data, err := storage.ReadFile(m.ctx, m.Store, storage.Join(m.folder, name+".json"))
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	return err == nil && json.Unmarshal(data, result) == nil, err
}

func (m *meter) note(name string, result any) error {
	data, err := json.Marshal(result)
	if err != nil {
		return err
	}
	return storage.WriteFile(m.ctx, m.Store, storage.Join(m.folder, name+".json"), data)
}
