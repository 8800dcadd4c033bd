package supervisor

import "testing"

func TestOnlyAFailedAllocationIsOutOfMemory(t *testing.T) {
	const nilWrite = "SIGSEGV: segmentation violation\nPC=0x43a8dd m=3 sigcode=1 addr=0x0\n\ngoroutine 0 m=3 [idle]:\n"
	for crash, want := range map[string]bool{
		"fatal error: runtime: out of memory\n":            true,
		nilWrite + "runtime.(*spanQueue).tryDrain(0x1?)\n": true,
		nilWrite + "main.convert(0x1?)\n":                  false,
		"fatal error: concurrent map writes\n":             false,
	} {
		if got := isOutOfMemory([]byte(crash)); got != want {
			t.Errorf("got %t for %q", got, crash)
		}
	}
}
