package tensor

// This file has the ops that solve a triangular system from its last row to its first, as error feedback does.

// BackSubstitute builds an X [n, columns] from its last rows to its first, for an upper triangular
// t [n, n]. For each panel of so many rows, solve gets the panel's diagonal block of t, and what the rows
// below it contribute to those rows of t X. It returns the panel of X.
func (t *Tensor) BackSubstitute(panelRows, columns int, solve func(first int, block, carried *Tensor) *Tensor) *Tensor {
	const op = "BackSubstitute"
	checkRounding(op, 2, t)
	checkShape(op, t, t.shape[0], t.shape[0])
	return t.substituteInto(panelRows, columns, func(first int, panel, block, carried *Tensor) {
		solved := solve(first, block, carried)
		checkSameShape(op, solved, panel)
		panel.set(solved)
	})
}

// substituteInto is BackSubstitute for a solve that writes its panel in place.
func (t *Tensor) substituteInto(panelRows, columns int, solve func(first int, panel, block, carried *Tensor)) *Tensor {
	d, n := t.device, t.shape[0]
	x := d.allocate("BackSubstitute", F32, []int{n, columns})
	var blocks *Tensor
	if n > panelRows {
		blocks = d.compose(func() *Tensor { return t.DiagonalBlocks(panelRows).Copy() }) // one copy for all panels
		defer blocks.Free()
	}
	for first := (n - 1) / panelRows * panelRows; first >= 0; first -= panelRows {
		d.within(func() {
			end := min(n, first+panelRows)
			rows, panel := t.Slice(0, first, end, 1), x.Slice(0, first, end, 1)
			if end == n {
				solve(first, panel, rows.Slice(1, first, end, 1), d.Zeros(F32, end-first, columns))
				return
			}
			carried := rows.Slice(1, end, n, 1).MatMul(x.Slice(0, end, n, 1))
			solve(first, panel, blocks.Narrow(0, first/panelRows, 1).Squeeze(0), carried)
		})
	}
	return x
}

// DiagonalBlocks returns a view [blocks, size, size] of the whole blocks on the diagonal of a constant matrix.
func (t *Tensor) DiagonalBlocks(size int) *Tensor {
	const op = "DiagonalBlocks"
	checkRounding(op, 2, t)
	if size < 1 || size > min(t.shape[0], t.shape[1]) {
		panic(misuse(op, ErrShape, "%v has no block of size %d", t, size))
	}
	shape := []int{min(t.shape[0], t.shape[1]) / size, size, size}
	return t.view(layout{t.offset, shape, []int{size * (t.strides[0] + t.strides[1]), t.strides[0], t.strides[1]}})
}

// RoundPanel is Rounding.RoundPanel with t as the weights, for any number of rows. carried may be nil.
func (t *Tensor) RoundPanel(carried, factor, step, zero *Tensor, levels *Levels) *Tensor {
	const op = "RoundPanel"
	operands := []*Tensor{step, zero}
	if carried != nil {
		operands = append(operands, carried)
	}
	checkRounding(op, 2, t, append(operands, factor)...)
	checkShape(op, factor, t.shape[0], t.shape[0])
	for _, operand := range operands {
		checkSameShape(op, t, operand)
	}
	return factor.substituteInto(PanelRows, t.shape[1], func(first int, panel, block, below *Tensor) {
		rows := func(m *Tensor) *Tensor { return m.Narrow(0, first, panel.shape[0]) }
		if carried != nil {
			below.update(OpAdd, rows(carried))
		}
		t.device.backend.RoundPanel(panel.whole(), rows(t).whole(), below.whole(), block.whole(),
			rows(step).whole(), rows(zero).whole(), levels)
	})
}

// RoundGroups is Rounding.RoundGroup for each group of the weights t [rows, n], from the last to the first.
// step and zero are [groups, n, candidates], and chosen is the I32 [groups, n].
func (t *Tensor) RoundGroups(factor, step, zero *Tensor, levels *Levels) (errors, chosen *Tensor) {
	const op = "RoundGroups"
	checkRounding(op, 2, t, factor, step, zero)
	groups, n, candidates := step.Dim(0), t.shape[1], step.Dim(-1)
	checkShape(op, factor, t.shape[0], t.shape[0])
	checkShape(op, step, groups, n, candidates)
	checkSameShape(op, step, zero)
	size := t.shape[0] / groups
	if t.shape[0]%(2*groups) != 0 || size > PanelRows || candidates%CandidateMultiple != 0 || candidates > MaxCandidates {
		panic(misuse(op, ErrShape, "no kernel takes %d rows in %d groups, and %d candidates", t.shape[0], groups, candidates))
	}
	chosen = t.device.empty(I32, groups, n)
	return factor.substituteInto(size, n, func(first int, panel, block, carried *Tensor) {
		ofGroup := func(m *Tensor) View { return m.Narrow(0, first/size, 1).Squeeze(0).whole() }
		t.device.backend.RoundGroup(panel.whole(), ofGroup(chosen), t.Narrow(0, first, size).whole(), carried.whole(),
			block.whole(), ofGroup(step), ofGroup(zero), levels)
	}), chosen
}
