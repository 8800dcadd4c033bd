#!/usr/bin/env bash
# Usage, from the repository's root: bundle.sh SANITIZER_FOLDER ARCHIVE
# Packs bin/requant, the test programs and check-gpu.sh, laid out as the tests expect.
set -euo pipefail
sanitizer=$1 archive=$2
limit=$((55 << 20))
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
bundle=$work/requant-gpu-bundle
mkdir -p "$bundle"/{cuda,model,sanitizer} "$(dirname "$archive")"

strip -o "$bundle/requant" bin/requant
for package in cuda model; do
	"${GO:-go}" test -c -tags cuda -ldflags '-s -w' -o "$bundle/$package/$package.test" "./$package"
done
"${GO:-go}" build -ldflags '-s -w' -o "$bundle/goals" ./peers/probe/goals
cp -r --parents testdata/tiny-llama-fp8 model/testdata "$bundle"
cp cuda/scripts/{check-gpu,compare-devices}.sh peers/bench/figures.py "$bundle"
find "$sanitizer" -maxdepth 1 -type f -exec cp -t "$bundle/sanitizer" {} +

tar -C "$work" -c requant-gpu-bundle | xz -T0 --x86 --lzma2=preset=6 >"$work/archive"
size=$(wc -c <"$work/archive")
if ((size >= limit)); then
	echo "the bundle has $size bytes, and must stay under $limit" >&2
	exit 1
fi
mv "$work/archive" "$archive"
echo "$archive: $((size >> 20)) MiB"
