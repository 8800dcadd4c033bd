#!/usr/bin/env bash
# Compiles each kernel to PTX with the nvcc under the given prefix.
set -euo pipefail
toolkit=$1
cd "$(dirname "$0")/../kernels"

for source in *.cu; do
	ptx=ptx/${source%.cu}.ptx
	# Without -fmad=false the packed decoders would not match the CPU's bits.
	"$toolkit/bin/nvcc" -I"$toolkit/targets/x86_64-linux/include" -std=c++17 -ptx -arch=compute_80 -fmad=false \
		-Werror all-warnings "$source" -o "$ptx"
	# A driver refuses PTX marked newer than itself. The kernels use nothing beyond ISA 8.0, which ptxas checks.
	# The pragma is only a hint, from a later ISA.
	sed -i -e 's/^\.version .*/.version 8.0/' -e '/\.pragma "used_bytes_mask/d' "$ptx"
done
