#!/usr/bin/env bash
# Usage, from the repository's root: check-import.sh
# Builds and runs examples/library as a module of its own, by the steps in docs/install.md.
set -euo pipefail
module=github.com/requant-project/requant checkout=$PWD go=${GO:-go}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cp examples/library/main.go "$work"
cd "$work"

fail() {
	echo "$*" >&2
	exit 1
}

"$go" mod init example.com/library
"$go" mod edit -require "$module@v0.0.0" -replace "$module=$checkout"
"$go" mod tidy

packages=$("$go" list -deps .)
for package in workflows quant tensor formats/safetensors; do
	grep -qx "$module/$package" <<<"$packages" || fail "examples/library does not import $package"
done
if grep -q '^go\.temporal\.io/server' <<<"$packages"; then
	fail "a public package pulls in the Temporal server: $("$go" mod why -m go.temporal.io/server)"
fi

# NF4 is about 9% from a weight with normally distributed values.
said=$("$go" run . "$checkout/testdata/tiny-llama-fp8/model-00001-of-00002.safetensors" model.embed_tokens.weight \
	"$checkout/workflows/testdata/nf4.json")
[[ $said =~ by\ (8|9|10)\.[0-9]%.*replays ]] || fail "examples/library says: $said"
echo 'ok: another module imports the packages without the Temporal server'
