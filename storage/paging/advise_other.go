//go:build !linux

package paging

func populatePages([]byte) {}

func dropPages([]byte) {}

func readInLargeSteps([]byte) {}
