#!/usr/bin/env bash
# Usage, from the repository's root: install.sh PROGRAM PREFIX
# Puts a program and its shell completions under PREFIX.
set -euo pipefail
program=$1 prefix=$2
name=${program##*/}

# bin/requant writes the completions of every build, since the others may not start on this host.
install_completion() {
	local script
	script=$(bin/requant completion "$1" | sed -E "s/\b(_?)requant\b/\1$name/g")
	install -D -m 644 /dev/stdin "$prefix/share/$2" <<<"$script"
}

install -D -m 755 "$program" "$prefix/bin/$name"
install_completion bash "bash-completion/completions/$name"
install_completion zsh "zsh/site-functions/_$name"
install_completion fish "fish/vendor_completions.d/$name.fish"
