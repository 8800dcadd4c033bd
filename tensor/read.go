package tensor

// Float32s waits for the tensor and returns its elements in row-major order, converted if need be.
func (t *Tensor) Float32s() []float32 { return read[float32]("Float32s", t) }

// Int32s is Float32s for integers. Floats are truncated.
func (t *Tensor) Int32s() []int32 { return read[int32]("Int32s", t) }

// Bools is Float32s for booleans.
func (t *Tensor) Bools() []bool { return read[bool]("Bools", t) }

// Float64s is Float32s without rounding. It also works on devices that have no F64.
func (t *Tensor) Float64s() []float64 {
	checkLive("Float64s", t)
	switch t.dtype {
	case F64:
		return read[float64]("Float64s", t)
	case I32:
		return toFloat64s(t.Int32s())
	}
	return toFloat64s(t.Float32s())
}

// Item returns the value of a tensor that has one element.
func (t *Tensor) Item() float64 {
	checkLive("Item", t)
	if t.Len() != 1 {
		panic(shapeError("Item", "one element", t.shape))
	}
	return t.Float64s()[0]
}

// ReadInto waits for the tensor and copies its elements to host as they are stored. It is the reverse of Borrow.
func (t *Tensor) ReadInto(host []byte) {
	checkLive("ReadInto", t)
	if len(host) != t.Len()*t.dtype.Size() {
		panic(misuse("ReadInto", ErrShape, "%d bytes for %v", len(host), t))
	}
	d := t.device
	defer d.leave(d.enter())
	must("ReadInto", d.backend.Read(host, t.dense(t.Len())))
}

func read[T Element](op string, t *Tensor) []T {
	checkLive(op, t)
	d := t.device
	defer d.leave(d.enter())
	values := make([]T, t.Len())
	must(op, d.backend.Read(bytesOf(values), t.Detach().Cast(dtypeOf[T]()).dense(len(values))))
	return values
}

func toFloat64s[T float32 | int32](values []T) []float64 {
	converted := make([]float64, len(values))
	for i, value := range values {
		converted[i] = float64(value)
	}
	return converted
}
