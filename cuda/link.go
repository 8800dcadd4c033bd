//go:build cuda

package cuda

// gorgonia.org/cu links with -lcuda, which must find the empty compat/libcuda.a and not a driver that the build
// host has: internal/driver defines the functions. The flag is here as a package's flags precede those of its imports.

// #cgo LDFLAGS: -L${SRCDIR}/compat
import "C"
