package safetensors

import "golang.org/x/sys/unix"

// Advice changes only speed and memory use, so its failure (a kernel before 5.14, say) is ignored.

func populatePages(pages []byte) { _ = unix.Madvise(pages, unix.MADV_POPULATE_READ) }

func dropPages(pages []byte) { _ = unix.Madvise(pages, unix.MADV_DONTNEED) }
