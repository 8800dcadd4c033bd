package cpu

import "golang.org/x/sys/unix"

// preferHugePages is only advice: a kernel without huge pages refuses it, and nothing is lost.
func preferHugePages(block []byte) { _ = unix.Madvise(block, unix.MADV_HUGEPAGE) }
