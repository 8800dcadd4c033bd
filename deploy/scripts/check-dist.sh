#!/usr/bin/env bash
# Usage, from the repository's root, with the stand-in driver on the library path: check-dist.sh FOLDER VERSION
# Verifies and unpacks the archives in FOLDER. Each must convert the sample, and all to the same bytes.
set -euo pipefail
archives=$1 version=$2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# check PLATFORM PROGRAM [FLAG...]
check() {
	local name=requant-$version-linux-$1 glibc
	local archive=$name.tar.gz program=$work/$name/bin/$2 sums=$work/$1.sums
	(cd "$archives" && grep -F "  $archive" SHA256SUMS | sha256sum --check --quiet)
	tar -C "$work" -xf "$archives/$archive"
	ls "$work/$name/share/doc/$2"/{README.md,docs/install.md,THIRD-PARTY-NOTICES.txt} >/dev/null
	deploy/scripts/check-program.sh "$program" "$version" "${@:3}" >"$sums"
	diff "$work/amd64.sums" "$sums" || { echo "$archive converts to other bytes than the amd64 build" >&2; exit 1; }
	glibc=$(readelf --version-info "$program" | sed -n 's/.*Name: GLIBC_\([0-9.]*\).*/\1/p' | sort -V | tail -n 1)
	echo "ok: $archive${glibc:+, which needs glibc $glibc or newer}"
}

check amd64 requant
EMULATOR=${QEMU:-qemu-aarch64} check arm64 requant
check amd64-cuda requant-cuda --device cuda
