#!/usr/bin/env bash
# Usage, from the repository's root: [EMULATOR=QEMU] check-program.sh PREFIX/bin/requant VERSION [FLAG...]
# Checks an installed program as a new user in an empty folder: its version, its completions and the main job,
# which gets the flags. Prints the checksums of the outputs that must be the same on every machine.
set -euo pipefail
program=$1 version=$2
shift 2
share=${program%/bin/*}/share
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp -r testdata/tiny-llama-fp8 "$work/sample"
cd "$work"

fail() {
	echo "$program: $*" >&2
	exit 1
}

requant() {
	env -i PATH="$PATH" HOME="$work/home" LD_LIBRARY_PATH="${LD_LIBRARY_PATH:-}" QEMU_LD_PREFIX="${QEMU_LD_PREFIX:-}" \
		${EMULATOR:+"$EMULATOR"} "$program" "$@"
}

convert() {
	requant convert "$@" >log 2>&1 || fail "convert $* failed: $(<log)"
}

said=$(requant version)
[[ $said == *" $version"* ]] || fail "says '$said', but was built from $version"

bash -ec 'source "$1"; complete -p "$2"' bash "$share/bash-completion/completions/requant" requant >/dev/null ||
	fail 'bash does not complete it'
grep -qx '#compdef requant' "$share/zsh/site-functions/_requant" || fail 'zsh does not complete it'
grep -q '^complete -c requant ' "$share/fish/vendor_completions.d/requant.fish" || fail 'fish does not complete it'

convert sample nf4 --to nf4 --samples 1 --seq-len 32 "$@"
grep -q '^  "passed": true' nf4/requant-report.json || fail 'the main job left no passing report'
for format in bf16 f16 f32; do
	convert sample "$format" --to "$format" --validate weights
done
for scales in block channel; do
	convert bf16 "fp8-$scales" --to fp8 --scales "$scales" --validate weights
done
sha256sum {nf4,bf16,f16,f32,fp8-block,fp8-channel}/*.safetensors
