// Package build says which build of requant is running.
package build

import "runtime/debug"

// Version is the module version that Go stamped into the program, which names its commit.
func Version() string {
	if info, ok := debug.ReadBuildInfo(); ok && info.Main.Version != "" {
		return info.Main.Version
	}
	return "(devel)"
}
