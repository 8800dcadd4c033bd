//go:build cuda

package cublas

import (
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
)

// folders are the places under a prefix where cuBLAS gets installed.
var folders = []string{
	"lib/python3*/*-packages/nvidia/*/lib",               // NVIDIA's wheels, which PyTorch depends on
	"lib/python3*/*-packages/torch/lib",                  // PyTorch's wheels that bundle it
	"versions/*/lib/python3*/site-packages/nvidia/*/lib", // pyenv, whose shims are on the PATH
	"lib", "lib64", // conda, a toolkit
}

// prefixes lists the Python environments and toolkits of this user, the active ones first.
func prefixes() []string {
	found := []string{os.Getenv("VIRTUAL_ENV"), os.Getenv("CONDA_PREFIX"), os.Getenv("CUDA_HOME"), os.Getenv("CUDA_PATH")}
	for _, bin := range filepath.SplitList(os.Getenv("PATH")) {
		found = append(found, filepath.Dir(filepath.Clean(bin)))
	}
	found = append(found, filepath.Join(os.Getenv("HOME"), ".local"), "/usr/local/cuda", "/opt/cuda")
	// A library is code, so none is taken from the working directory, which may be a downloaded model's.
	return slices.DeleteFunc(found, func(prefix string) bool { return !filepath.IsAbs(prefix) })
}

// candidates lists what to try loading, in order. The bare names make the system search its library path.
func candidates(names []string) []string {
	found := slices.Clone(names)
	for _, prefix := range prefixes() {
		for _, folder := range folders {
			for _, name := range names {
				matches, _ := fs.Glob(os.DirFS(prefix), path.Join(folder, name)) // only a bad pattern fails
				for _, match := range matches {
					if file := filepath.Join(prefix, match); !slices.Contains(found, file) {
						found = append(found, file)
					}
				}
			}
		}
	}
	return found
}
