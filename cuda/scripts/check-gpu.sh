#!/usr/bin/env bash
# Usage, in the unpacked bundle: check-gpu.sh [--quick] [STEP...]
# Runs the steps suite, convert, sanitizer and bench, or those named, on the first visible GPU.
# It needs neither Go nor a network. Logs go to the folder $OUT, by default ./results.
# --quick uses small sizes, and runs only the back end's benchmarks, once each.
# shellcheck disable=SC2329 # The steps are called by their names.
set -uo pipefail
mkdir -p "${OUT:=results}" && logs=$(realpath "$OUT") && cd "$(dirname "$0")" || exit 1

suite_flags=(-large) bench_flags=() convert_flags=() benchmarked=(cuda model)
if [[ ${1:-} == --quick ]]; then
	suite_flags=() bench_flags=(-test.short -test.benchtime=1x) convert_flags=(--samples 1 --seq-len 64) benchmarked=(cuda)
	shift
fi
(($#)) || set -- suite convert sanitizer bench

# cuBLAS is too large to bundle. A host without a toolkit often has PyTorch's copy.
pytorch_cublas() {
	python3 -c 'import nvidia; print(*nvidia.__path__, sep="\n")' 2>/dev/null |
		xargs -r -d '\n' -I{} find {} -name 'libcublas.so.1[23]' -printf '%h\n' | paste -sd :
}
fallback=$(pytorch_cublas)
[[ -z $fallback ]] || export LD_LIBRARY_PATH=${LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}$fallback

step_suite() { cuda/cuda.test -test.v "${suite_flags[@]}"; }

step_convert() { ./compare-devices.sh ./requant-cuda testdata/tiny-llama-fp8 "${convert_flags[@]}"; }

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
	grep -E '^(Benchmark|kl_mean)' "$logs/$step.log"
done
exit "$failed"
