#!/usr/bin/env bash
# Usage, in the unpacked bundle: check-gpu.sh [--quick] [STEP...]
# Runs the steps suite, convert, goals, sanitizer and bench, or those named, on the first visible GPU.
# It needs neither Go nor a network. Logs go to the folder $OUT, by default ./results.
# --quick uses small sizes, and runs only the back end's benchmarks, once each.
# shellcheck disable=SC2329 # The steps are called by their names.
set -uo pipefail
mkdir -p "${OUT:=results}" && logs=$(realpath "$OUT") && cd "$(dirname "$0")" || exit 1

suite_flags=(-large) bench_flags=() convert_flags=() goals_flags=() benchmarked=(cuda model)
if [[ ${1:-} == --quick ]]; then
	suite_flags=() bench_flags=(-test.short -test.benchtime=1x) convert_flags=(--samples 1 --seq-len 64)
	goals_flags=(-quick) benchmarked=(cuda)
	shift
fi
(($#)) || set -- suite convert goals sanitizer bench

# The jobs must run in this program, not on the user's server or cluster.
unset "${!TEMPORAL_@}"
export REQUANT_HOME=$PWD/home TEMPORAL_CONFIG_FILE=/dev/null

step_suite() { cuda/cuda.test -test.v "${suite_flags[@]}"; }

step_convert() { ./compare-devices.sh ./requant testdata/tiny-llama-fp8 "${convert_flags[@]}"; }

step_goals() { HF_HUB_OFFLINE=1 ./goals "${goals_flags[@]}" ./requant figures.py; }

# An installed sanitizer comes first, as it is more likely to match the driver.
step_sanitizer() {
	local sanitizer tool status=0
	sanitizer=$(PATH=$PATH:/usr/local/cuda/bin:$PWD/sanitizer command -v compute-sanitizer) || return
	for tool in memcheck racecheck synccheck; do
		"$sanitizer" --tool "$tool" --error-exitcode 1 --report-api-errors no \
			cuda/cuda.test -test.run '^(TestSuite|TestLongAxesAgreeWithTheCPU)$' || status=1
	done
	return "$status"
}

step_bench() {
	local package status=0
	for package in "${benchmarked[@]}"; do
		(cd "$package" && "./$package.test" -test.run '^$' -test.bench . "${bench_flags[@]}") || status=1
	done
	return "$status"
}

for step; do
	declare -F "step_$step" >/dev/null || { echo "no step is called $step" >&2; exit 2; }
done
if command -v nvidia-smi >/dev/null; then nvidia-smi | tee "$logs/nvidia-smi.log"; fi

failed=0
for step; do
	SECONDS=0
	if "step_$step" >"$logs/$step.log" 2>&1; then
		echo "ok    $step (${SECONDS}s)"
	else
		echo "FAIL  $step (${SECONDS}s): see $logs/$step.log"
		tail -n 20 "$logs/$step.log"
		failed=1
	fi
	grep -E '^(Benchmark|kl_mean|Goal)' "$logs/$step.log"
done
exit "$failed"
