#!/usr/bin/env bash
# Usage: compare-devices.sh REQUANT SOURCE [FLAG...]
# Converts SOURCE to NF4 on the GPU and on the CPU. Both must pass, with the same weights and nearly the same KL.
set -euo pipefail
requant=$1 source=$2
shift 2
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# The jobs must run in this program, not on the user's server or cluster.
unset "${!TEMPORAL_@}"
export REQUANT_HOME=$work/home TEMPORAL_CONFIG_FILE=/dev/null

for device in cuda cpu; do
	"$requant" convert "$source" "$work/$device" --to nf4 --device "$device" --json "$@" >"$work/$device.json"
done
grep -q '"cuda:0' "$work/cuda.json" || { echo 'the job did not run on the GPU' >&2; exit 1; }
for shard in "$work"/cpu/*.safetensors; do
	cmp "$shard" "$work/cuda/${shard##*/}"
done

# The indent picks the top-level key: the report's limits have one of the same name.
kl_mean() { sed -nE 's/^  "kl_mean": ([0-9][0-9.e+-]*),?$/\1/p' "$work/$1/requant-report.json"; }

# The devices round activations to 16 bits at different points.
awk -v GPU="$(kl_mean cuda)" -v cpu="$(kl_mean cpu)" 'BEGIN {
	agree = cpu + 0 > 0 && GPU + 0 >= 0.95 * cpu && GPU + 0 <= 1.05 * cpu
	printf "kl_mean is %s on the GPU and %s on the CPU: %s\n", GPU, cpu, agree ? "ok" : "more than 5% apart"
	exit !agree
}'
