package paging

import "golang.org/x/sys/unix"

// Advice changes only speed and memory use, so its failure (a kernel before 5.14, say) is ignored.

func populatePages(pages []byte) { _ = unix.Madvise(pages, unix.MADV_POPULATE_READ) }

func dropPages(pages []byte) { _ = unix.Madvise(pages, unix.MADV_DONTNEED) }

// readInLargeSteps makes the kernel read a file by huge pages and one ahead, where a disk's own read-ahead is often
// 128 KiB. With larger base pages, a huge page is up to 512 MiB, which is too large a step.
func readInLargeSteps(content []byte) {
	if unix.Getpagesize() == 4<<10 {
		_ = unix.Madvise(content, unix.MADV_HUGEPAGE)
	}
}
