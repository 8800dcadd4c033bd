#!/usr/bin/env bash
# Usage: find-headers.sh [FOLDER...]
# Prints the first folder with an include/cuda.h of CUDA 12 or 13, or nothing. It looks in toolkits, in the active
# conda environment, in the folders given, and in NVIDIA's wheels, which come with PyTorch.
set -u
shopt -s nullglob

look_in() {
	local root
	for root; do
		if grep -qsE 'define CUDA_VERSION 1[23][0-9]{3}' "$root/include/cuda.h"; then
			realpath "$root"
			exit
		fi
	done
}

for home in "${CUDA_HOME:-}" "${CUDA_PATH:-}" "${CONDA_PREFIX:-}" /usr/local/cuda /opt/cuda /usr "$@"; do
	[[ -z $home ]] || look_in "$home" "$home"/targets/*
done
for prefix in "${VIRTUAL_ENV:-}" "${CONDA_PREFIX:-}"; do
	[[ -z $prefix ]] || look_in "$prefix"/lib/python3*/site-packages/nvidia/*
done
while read -r packages; do
	look_in "$packages"/nvidia/*
done < <(cd / && python3 -c 'import sys; print(*filter(None, sys.path), sep="\n")' 2>/dev/null)
