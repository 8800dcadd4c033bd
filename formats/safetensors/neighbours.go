package safetensors

import "os"

// releaseAround drops a range with the neighbours that reading it may have mapped: a fault maps any cached
// pages nearby that share its page table. Left alone, those add up with the number of tensors.
func (m mapping) releaseAround(start, length int) {
	if length == 0 {
		return
	}
	const entryBytes = 8
	reach := os.Getpagesize() / entryBytes * os.Getpagesize()
	into := func(offset int) int { return int((address(m) + uintptr(offset)) % uintptr(reach)) }
	last := start + length - 1
	from, to := max(start-into(start), 0), min(last-into(last)+reach, len(m))
	m.release(from, to-from)
}
