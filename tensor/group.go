package tensor

import (
	"cmp"
	"errors"
	"runtime/debug"
	"slices"
	"strings"
	"sync"
)

// ErrMemberLeft is how a collective fails when another member of the group has failed or returned without calling it.
var ErrMemberLeft = errors.New("another device of the group has stopped")

// Group is devices of one kind that work together, as a process group does in PyTorch.
type Group []*Device

// Name lists the devices' names.
func (g Group) Name() string {
	names := make([]string, len(g))
	for rank, d := range g {
		names[rank] = d.Name()
	}
	return strings.Join(names, ", ")
}

// Run calls body for all the devices at once, each on a goroutine of its own. There they are members of the group,
// and must call the same collectives in the same order. A Run inside body forms a new group for as long as it lasts.
//
// Run opens no scope. It returns when all have: with the error of the lowest rank that did not merely lose another
// member. As in Scope, an op's panic becomes an error, and other panics pass through.
func (g Group) Run(body func(*Device) error) error {
	links := make([][]chan message, len(g))
	for from := range links {
		for range g {
			// No member gets more than one collective ahead of another, so a send never blocks.
			links[from] = append(links[from], make(chan message, 2))
		}
	}
	trapsFaults := panicsOnFault()
	errs, panics := make([]error, len(g)), make([]any, len(g))
	var others sync.WaitGroup
	for rank := 1; rank < len(g); rank++ {
		others.Go(func() {
			debug.SetPanicOnFault(trapsFaults)
			defer func() { panics[rank] = recover() }()
			errs[rank] = g[rank].runAs(membership{rank, links}, body)
		})
	}
	defer others.Wait() // even if this goroutine panics
	errs[0] = g[0].runAs(membership{0, links}, body)
	others.Wait()
	for _, cause := range panics {
		if cause != nil {
			panic(cause)
		}
	}
	if i := slices.IndexFunc(errs, func(err error) bool { return err != nil && !errors.Is(err, ErrMemberLeft) }); i >= 0 {
		return errs[i]
	}
	return cmp.Or(errs...)
}

// panicsOnFault reads the goroutine's setting, which those that work for it need too: a mapped file can vanish.
func panicsOnFault() bool {
	isSet := debug.SetPanicOnFault(false)
	debug.SetPanicOnFault(isSet)
	return isSet
}

// Scope is Device.Scope on all the devices. body runs once, and may call Run.
func (g Group) Scope(body func() error) error {
	if len(g) == 0 {
		return body()
	}
	return g[0].Scope(func() error { return g[1:].Scope(body) })
}

// membership is a device's place in a group. The zero value stands for a device that is alone.
type membership struct {
	rank int
	// links[from][to] is closed when member from leaves.
	links [][]chan message
}

type message struct {
	op    string
	value any
}

func (d *Device) runAs(member membership, body func(*Device) error) (err error) {
	defer recoverOp(&err)
	defer func(outer membership) {
		for _, link := range member.links[member.rank] {
			close(link)
		}
		d.member = outer
	}(d.member)
	d.member = member
	return body(d)
}

// Rank is the device's position in the group whose Run it is in, or else 0.
func (d *Device) Rank() int { return d.member.rank }

// GroupSize is the number of devices in that group, or else 1.
func (d *Device) GroupSize() int { return max(1, len(d.member.links)) }

// AllGatherValue is a collective that returns each member's Go value, by rank. Nothing is copied, so no member may
// change what a value refers to.
func AllGatherValue[T any](d *Device, value T) []T {
	return exchange(d, "AllGatherValue", slices.Repeat([]T{value}, d.GroupSize()))
}

// exchange sends each member its value, and returns the values that each has sent here.
func exchange[T any](d *Device, op string, values []T) []T {
	if d.GroupSize() == 1 {
		return values
	}
	for to, link := range d.member.links[d.Rank()] {
		link <- message{op, values[to]}
	}
	// A failure waits for every member too, since one may still be reading this device's memory.
	var failure *Error
	received := make([]T, len(values))
	for from, links := range d.member.links {
		m, isPresent := <-links[d.Rank()]
		value, isSameType := m.value.(T)
		if !isPresent {
			failure = &Error{Op: op, Err: ErrMemberLeft}
		} else if failure == nil && (m.op != op || !isSameType) {
			failure = misuse(op, ErrArgument, "the member of rank %d is in another collective, %s", from, m.op)
		}
		received[from] = value
	}
	if failure != nil {
		panic(failure)
	}
	return received
}
