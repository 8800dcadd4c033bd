package tensor

// Device holds one job's tensors and settings on a back end. It belongs to one
// goroutine at a time; concurrent jobs each make their own and do not affect each other.
type Device struct {
	backend Backend
	state
	closed   bool
	recorded int // nodes made so far, which orders them
	room     int // the bytes left for more tasks of a ForEach
	member   membership

	liveBytes, peakBytes, liveBuffers int
}

// state is what each task of a ForEach has of its own.
type state struct {
	scope     *scope
	recording bool
	precision Precision
	task      *task // nil outside a ForEach
}

// NewDevice takes over a back end. Recording is on and products are Exact.
func NewDevice(backend Backend) *Device {
	return &Device{backend: backend, state: state{scope: &scope{}, recording: true}}
}

// Name says what the work runs on.
func (d *Device) Name() string { return d.backend.Name() }

// Supports reports whether the device has kernels for a dtype.
func (d *Device) Supports(dtype DType) bool { return dtype <= Bool && d.backend.Supports(dtype) }

// Capacity is the size in bytes of the device's own memory. It is 0 for one that shares the host's.
func (d *Device) Capacity() int64 { return d.backend.Capacity() }

// Precision is how much products may round their operands.
func (d *Device) Precision() Precision { return d.precision }

// SetPrecision applies to products and attention from now on, in backward passes too.
func (d *Device) SetPrecision(p Precision) { d.precision = p }

// NoGrad runs body with recording off.
func (d *Device) NoGrad(body func()) {
	defer func(was bool) { d.recording = was }(d.recording)
	d.recording = false
	body()
}

// LiveBytes is the memory allocated for tensors and tapes. Borrowed memory is not counted.
func (d *Device) LiveBytes() int { return d.liveBytes }

// PeakBytes is the most that LiveBytes has been since NewDevice or ResetPeak.
func (d *Device) PeakBytes() int { return d.peakBytes }

// ResetPeak starts a new measurement of PeakBytes.
func (d *Device) ResetPeak() { d.peakBytes = d.liveBytes }

// LiveBuffers counts the back end's buffers in use, borrowed ones included.
func (d *Device) LiveBuffers() int { return d.liveBuffers }

// Sync waits for queued work and returns its first fault, if any.
func (d *Device) Sync() error {
	if d.closed {
		return misuse("Sync", ErrFreed, "the device is closed")
	}
	if err := d.backend.Sync(); err != nil {
		return &Error{Op: "Sync", Err: err}
	}
	return nil
}

// Close frees every tensor and closes the back end. Closing twice does nothing.
func (d *Device) Close() error {
	if d.closed {
		return nil
	}
	for s := d.scope; s != nil; s = s.parent {
		s.free()
	}
	d.closed = true
	return d.backend.Close()
}

// Scope runs body and then frees the tensors made inside it, except those marked with
// Keep. It returns body's error, or the *Error that an op panicked with. Other panics pass through.
func (d *Device) Scope(body func() error) (err error) {
	defer recoverOp(&err)
	defer d.leave(d.enter())
	return body()
}

// recoverOp, when deferred, turns an op's panic into an error.
func recoverOp(err *error) {
	switch cause := recover().(type) {
	case nil:
	case *Error:
		*err = cause
	default:
		panic(cause)
	}
}

func (d *Device) enter() *scope {
	d.scope = &scope{parent: d.scope}
	return d.scope
}

func (d *Device) leave(s *scope) {
	d.scope = s.parent
	s.free()
}

// compose runs an op that is made of other ops, and frees all but its result.
func (d *Device) compose(body func() *Tensor) *Tensor {
	defer d.leave(d.enter())
	return body().Keep()
}

// scope owns tensors. Each knows its slot, so that one freed early leaves nothing behind.
type scope struct {
	parent  *scope
	tensors []*Tensor
}

func (s *scope) free() {
	for len(s.tensors) > 0 {
		s.tensors[len(s.tensors)-1].Free()
	}
}

// moveTo hands t to another scope or, given nil, to the tape or variable that will free it.
func (t *Tensor) moveTo(owner *scope) *Tensor {
	if s := t.scope; s != nil {
		last := len(s.tensors) - 1
		s.tensors[t.slot] = s.tensors[last]
		s.tensors[t.slot].slot = t.slot
		s.tensors[last] = nil
		s.tensors = s.tensors[:last]
	}
	t.scope = owner
	if owner != nil {
		t.slot = len(owner.tensors)
		owner.tensors = append(owner.tensors, t)
	}
	return t
}

// storage is a buffer shared by the tensors that view it.
type storage struct {
	buffer     Buffer
	size       int // allocated bytes; zero when borrowed
	references int
}

func (d *Device) newStorage(buffer Buffer, size int) *storage {
	d.liveBuffers++
	d.liveBytes += size
	d.peakBytes = max(d.peakBytes, d.liveBytes)
	return &storage{buffer: buffer, size: size}
}

func (d *Device) release(s *storage) {
	if s.references--; s.references > 0 {
		return
	}
	d.backend.Free(s.buffer)
	d.liveBuffers--
	d.liveBytes -= s.size
}
