//go:build !linux

package safetensors

func populatePages([]byte) {}

func dropPages([]byte) {}

func readInLargeSteps([]byte) {}
