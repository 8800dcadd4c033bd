#!/usr/bin/env bash
# Usage, from the repository's root: install.sh PROGRAM PREFIX
# Puts a build of requant and its shell completions under PREFIX.
set -euo pipefail
program=$1 prefix=$2

# bin/requant writes the completions of every build, since one for another CPU cannot start on this host.
install_completion() {
	local script
	script=$(bin/requant completion "$1")
	install -D -m 644 /dev/stdin "$prefix/share/$2" <<<"$script"
}

install -D -m 755 "$program" "$prefix/bin/requant"
install_completion bash bash-completion/completions/requant
install_completion zsh zsh/site-functions/_requant
install_completion fish fish/vendor_completions.d/requant.fish
