// Package build says which build of requant is running.
package build

import "runtime/debug"

// described is what `git describe` said of the checkout. The Makefile has the linker set it.
var described string

// Version names the tag or the commit that the program was built from.
func Version() string {
	if described != "" {
		return described
	}
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}
