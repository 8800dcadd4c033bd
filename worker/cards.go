package worker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/requant-project/requant/job"
	"github.com/requant-project/requant/tensor"
)

// cardFlops is a rough rate of the forward pass on a data-centre card, for estimates.
const cardFlops = 50e12

// GPUDriver is the part of package cuda that a worker needs.
type GPUDriver interface {
	Count() (int, error)
	Name(ordinal int) (string, error)
	Open(ordinal int) (tensor.Backend, error)
	// IsOutOfMemory tells a card that is full from one that is broken.
	IsOutOfMemory(error) bool
}

type card struct {
	ordinal int
	choice  string
	name    string
	busy    atomic.Bool
}

// cards lends a worker's GPUs, one activity to each.
type cards struct {
	driver     GPUDriver
	all        []*card
	poisoned   atomic.Bool
	onPoisoned func(error)
}

func findCards(choice string) (*cards, error) { return selectCards(hostDriver{}, choice) }

func selectCards(driver GPUDriver, choice string) (*cards, error) {
	found := &cards{driver: driver}
	if choice == "cpu" {
		return found, nil
	}
	count, err := driver.Count()
	if errors.Is(err, errCPUBuild) && choice == job.DefaultDevice {
		return found, nil
	}
	if err != nil {
		return nil, err
	}
	for ordinal := range count {
		name, err := driver.Name(ordinal)
		if err != nil {
			return nil, err
		}
		c := &card{ordinal: ordinal, choice: fmt.Sprintf("cuda:%d", ordinal)}
		c.name = fmt.Sprintf("%s (%s)", c.choice, name)
		if c.suits(choice) {
			found.all = append(found.all, c)
		}
	}
	if found.count() == 0 && choice != job.DefaultDevice {
		return nil, fmt.Errorf("there is no device %s: the NVIDIA driver sees %d cards", choice, count)
	}
	return found, nil
}

var errCPUBuild = errors.New("this is the CPU build of requant; `make cuda` builds requant-cuda, which runs on NVIDIA cards")

func (c *card) suits(choice string) bool {
	return choice == job.DefaultDevice || choice == "cuda" || choice == c.choice
}

func (c *cards) count() int { return len(c.all) }

func (c *cards) names() (names []string) {
	for _, card := range c.all {
		names = append(names, card.name)
	}
	return names
}

func (c *cards) Describe(choice string) (job.Device, error) {
	i := slices.IndexFunc(c.all, func(card *card) bool { return card.suits(choice) })
	if i < 0 {
		return job.Device{}, job.Refuse("the GPU worker has no %s, only %q; on a cluster, ask for --device cuda", choice, c.names())
	}
	return job.Device{Name: c.all[i].name, FlopsPerSecond: cardFlops}, nil
}

func (c *cards) Use(ctx context.Context, choice string, work func(*tensor.Device) error) error {
	card, err := c.take(ctx, choice)
	if err != nil {
		return err
	}
	defer card.busy.Store(false)
	backend, err := c.driver.Open(card.ordinal)
	if err == nil {
		err = runOn(backend, work)
	}
	if err != nil && ctx.Err() == nil && !job.IsRefusal(err) {
		c.examine(card)
	}
	return err
}

// take has to wait only for a job that names its card, since there is a slot for each.
func (c *cards) take(ctx context.Context, choice string) (*card, error) {
	if _, err := c.Describe(choice); err != nil {
		return nil, err
	}
	for !c.poisoned.Load() {
		for _, card := range c.all {
			if card.suits(choice) && card.busy.CompareAndSwap(false, true) {
				return card, nil
			}
		}
		select {
		case <-ctx.Done():
			return nil, ctx.Err()
		case <-time.After(100 * time.Millisecond):
		}
	}
	return nil, errors.New("a card has stopped working, and fails its self-test")
}

// examine repeats a card's self-test after a failure. Some CUDA faults spoil the
// process's context for good, and a worker that went on would fail every job it took.
func (c *cards) examine(card *card) {
	if err := c.selfTest(card); err != nil && !c.driver.IsOutOfMemory(err) && !c.poisoned.Swap(true) {
		c.onPoisoned(err)
	}
}

// TestCards runs the self-test of every card, and says what it found.
func TestCards() (string, error) {
	cards, err := findCards(job.DefaultDevice)
	if err != nil {
		return "", err
	}
	if cards.count() == 0 {
		return cmp.Or(unusedGPU(), "none"), nil
	}
	for _, card := range cards.all {
		if err := cards.selfTest(card); err != nil {
			return "", err
		}
	}
	return strings.Join(cards.names(), ", ") + ": self-test passed", nil
}

func (c *cards) selfTest(card *card) error {
	backend, err := c.driver.Open(card.ordinal)
	if err != nil {
		return err
	}
	return backend.Close()
}
