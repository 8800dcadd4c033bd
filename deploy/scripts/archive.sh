#!/usr/bin/env bash
# Usage, from the repository's root: archive.sh PROGRAM FOLDER/NAME
# Writes FOLDER/NAME.tar.gz, which holds a prefix called NAME: the program, its completions and the manual.
set -euo pipefail
shopt -s nullglob nocaseglob inherit_errexit
program=$1 archive=$2.tar.gz name=${2##*/} go=${GO:-go}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
manual=$work/$name/share/doc/requant

# print_licences TITLE FOLDER
print_licences() {
	local file files=("$2"/{*licen[sc]e,copying,notice}*)
	((${#files[@]})) || printf '==== %s has no licence file: see its repository\n\n' "$1"
	for file in "${files[@]}"; do
		[[ -d $file || $file == *.go ]] || printf '==== %s: %s\n\n%s\n\n' "$1" "${file##*/}" "$(<"$file")"
	done
}

print_notices() {
	local folders module folder
	print_licences Go "$("$go" env GOROOT)"
	folders=$("$go" version -m "$program" | awk '$1 == "dep" { print $2 }' | xargs "$go" list -m -f '{{.Path}}@{{.Version}} {{.Dir}}')
	while read -r module folder; do
		print_licences "$module" "$folder"
	done <<<"$folders"
}

deploy/scripts/install.sh "$program" "$work/$name"
mkdir -p "$manual" "$(dirname "$archive")"
cp -r --parents README.md CHANGELOG.md docs deploy/requant-worker.service "$manual"
print_notices >"$manual/THIRD-PARTY-NOTICES.txt"
tar -C "$work" -czf "$archive" --sort=name --owner=0 --group=0 --numeric-owner --mode=go=rX "$name"
