#!/usr/bin/env bash
# Usage, from the repository's root: check-install.sh
# Installs from a fresh clone, so of what is committed, then deletes the clone and runs the program.
set -euo pipefail
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

git -c advice.detachedHead=false clone --quiet "file://$PWD" "$work/clone"
version=$(git -C "$work/clone" describe --tags --always)
make --no-print-directory -C "$work/clone" install DESTDIR="$work/staged root" PREFIX=/opt/requant
rm -rf "$work/clone"
deploy/scripts/check-program.sh "$work/staged root/opt/requant/bin/requant" "$version" >/dev/null
echo "ok: requant $version installs from a clone, and converts"
