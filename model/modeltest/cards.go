package modeltest

import (
	"cmp"
	"errors"
	"testing"

	"github.com/requant-project/requant/internal/simd"
	"github.com/requant-project/requant/tensor"
	"github.com/requant-project/requant/tensor/cpu"
)

// ErrCardFailed is the fault of a Card that has stopped working.
var ErrCardFailed = errors.New("the card has failed")

// Card is a CPU back end that passes for a GPU, and counts its work.
type Card struct {
	*cpu.Backend
	// Memory is its capacity. FailsAfter, if positive, is the number of products after which it stops working.
	Memory     int64
	FailsAfter int

	Products, Multiplications, Reads, BorrowedBytes int
}

// NewCard returns a card of a size, which computes on one core.
func NewCard(memory int64) *Card {
	return &Card{Backend: cpu.New(cpu.Options{Threads: 1, Level: simd.Best}), Memory: memory}
}

// Cards returns some cards of a size, and a group of their devices. It checks them for leaks as Device does.
func Cards(t testing.TB, count int, memory int64) (cards []*Card, group tensor.Group) {
	for range count {
		card := NewCard(memory)
		cards, group = append(cards, card), append(group, deviceOn(t, card))
	}
	return cards, group
}

// Capacity implements tensor.Memory.
func (c *Card) Capacity() int64 { return c.Memory }

// Borrow implements tensor.Memory.
func (c *Card) Borrow(host []byte) (tensor.Buffer, error) {
	c.BorrowedBytes += len(host)
	return c.Backend.Borrow(host)
}

// Read implements tensor.Memory.
func (c *Card) Read(dst []byte, src tensor.View) error {
	c.Reads++
	return cmp.Or(c.Backend.Read(dst, src), c.Sync())
}

// Sync implements tensor.Backend.
func (c *Card) Sync() error {
	if c.FailsAfter > 0 && c.Products > c.FailsAfter {
		return ErrCardFailed
	}
	return c.Backend.Sync()
}

// MatMul implements tensor.Products.
func (c *Card) MatMul(dst, a, b tensor.View, p tensor.Precision) {
	c.Products++
	c.Multiplications += a.Shape[0] * a.Shape[1] * a.Shape[2] * b.Shape[2]
	c.Backend.MatMul(dst, a, b, p)
}
