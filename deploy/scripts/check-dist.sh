#!/usr/bin/env bash
# Usage, from the repository's root: check-dist.sh FOLDER VERSION STANDIN_FOLDER
# Verifies and unpacks the archives in FOLDER. Each must have the CUDA back end and convert the sample without a
# driver, the amd64 one on the stand-in driver too, and all to the same bytes.
set -euo pipefail
archives=$1 version=$2 standin=$3
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# check PLATFORM [FLAG...]
check() {
	local name=requant-$version-linux-$1 glibc
	local archive=$name.tar.gz program=$work/$name/bin/requant
	(cd "$archives" && grep -F "  $archive" SHA256SUMS | sha256sum --check --quiet)
	tar -C "$work" -xf "$archives/$archive"
	ls "$work/$name/share/doc/requant"/{README.md,docs/install.md,THIRD-PARTY-NOTICES.txt} >/dev/null
	grep -q '^==== gorgonia.org/cu@' "$work/$name/share/doc/requant/THIRD-PARTY-NOTICES.txt" ||
		{ echo "$archive has no CUDA back end" >&2; exit 1; }
	deploy/scripts/check-program.sh "$program" "$version" "${@:2}" >"$work/sums"
	[[ -e $work/first-sums ]] || cp "$work/sums" "$work/first-sums"
	diff "$work/first-sums" "$work/sums" || { echo "$archive converts to other bytes than the amd64 build" >&2; exit 1; }
	glibc=$(readelf --version-info "$program" | sed -n 's/.*Name: GLIBC_\([0-9.]*\).*/\1/p' | sort -V | tail -n 1)
	echo "ok: $archive, which needs glibc $glibc or newer${2:+, with ${*:2}}"
}

check amd64
LD_LIBRARY_PATH=$standin check amd64 --device cuda
# QEMU takes Arm's C library from the cross-compiler.
arm64_libc=$(realpath "$("${ARM64_CC:-aarch64-linux-gnu-gcc}" -print-file-name=libc.so.6)")
EMULATOR=${QEMU:-qemu-aarch64} QEMU_LD_PREFIX=${arm64_libc%/*/*} check arm64
