package main

import (
	"os"
	"path/filepath"
	"strings"
	"testing"
)

const committedPTX = "../../kernels/ptx"

func succeed(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func readPTX(t *testing.T, name string) string {
	t.Helper()
	text, err := os.ReadFile(filepath.Join(committedPTX, name))
	succeed(t, err)
	return string(text)
}

func TestEveryCommittedKernelTranslates(t *testing.T) {
	files, err := os.ReadDir(committedPTX)
	succeed(t, err)
	for _, file := range files {
		text := readPTX(t, file.Name())
		if kernels, err := translate(text); err != nil || len(kernels) != strings.Count(text, ".entry") {
			t.Errorf("%s gives %d kernels, %v", file.Name(), len(kernels), err)
		}
	}
}

func TestRefusalsNameTheLineAndTheCause(t *testing.T) {
	for body, want := range map[string]string{
		"wgmma.fence.sync.aligned;":             `line 3: unknown instruction "wgmma.fence.sync.aligned"`,
		"add.sat.s32 %r0, %r0, 1;":              `line 3: unknown instruction "add.sat.s32 r r r"`,
		"add.s32 %r0, %r0;":                     `line 3: unknown instruction "add.s32 r r"`,
		"atom.global.add.f32 %r0, [%r1], %r0;":  `line 3: unknown instruction "atom.global.add.f32 r m r"`,
		"mov.u32 %r0, %clock;":                  "line 3: unknown operand %clock",
		"{ .reg .b32 x; } mov.u32 %r0, x;":      "line 3: unknown operand x",
		"@%p bra $end;":                         "line 3: unknown predicate %p",
		"bra $end;":                             "line 3: a branch to no label",
		"call.uni vprintf, ();":                 "line 3: a call that fits no function",
		"mov.u32 %r0 %r1;":                      "line 3: found %r1 in place of ,",
		"{":                                     "line 4: the module ends too soon",
		"} .extern .shared .b8 s[];":            "line 3: dynamic shared memory",
		".shared .b8 s[49153]; mov.u32 %r0, s;": "line 1: k has 49153 bytes of static shared memory",
		"call f, (); } .func f() { call f, ();": "line 3: f calls itself",
	} {
		_, err := translate(".entry k() {\n.reg .b32 %r<2>;\n" + body + "\n}")
		if err == nil || !strings.HasPrefix(err.Error(), want) {
			t.Errorf("%s: got %v, want %s", body, err, want)
		}
	}
}

func TestCutOffModulesAreRefusedWithoutACrash(t *testing.T) {
	text := readPTX(t, "adamw.ptx")
	first, end := strings.Index(text, ".entry")+len(".entry"), strings.Index(text, "\n}")
	for cut := first; cut < end; cut += 37 {
		if _, err := translate(text[:cut]); err == nil {
			t.Fatalf("the first %d bytes translate", cut)
		}
	}
}
