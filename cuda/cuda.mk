# The CUDA build and its checks; docs/gpu.md describes them. The including Makefile sets GO, GO_BUILD, TOOLS and CONDA_CREATE.

CUDA_PINNED := $(TOOLS)/cuda-12.4.131
CUDA_PINNED_PACKAGES := cuda-version=12.4 cuda-nvcc-tools=12.4.131 cuda-nvcc-dev_linux-64=12.4.131 \
	cuda-cudart-dev=12.4.127 cuda-driver-dev=12.4.127 cuda-cccl=12.4.127
CUDA_PINNED_ROOT := $(CUDA_PINNED)/targets/x86_64-linux
CUDA_SANITIZER := $(TOOLS)/compute-sanitizer-12.4.127

# CUDA_ROOT holds include/cuda.h. Where the host has none, cuda-toolkit fetches the pinned one.
CUDA_FOUND := $(shell CUDA_HOME="$(CUDA_HOME)" cuda/scripts/find-headers.sh "$(CUDA_PINNED_ROOT)")
CUDA_ROOT := $(or $(CUDA_FOUND),$(CUDA_PINNED_ROOT))

# CPU_ONLY says why `make build` cannot include the back end, and is empty if it can.
NO_CGO := the CUDA back end needs a C compiler, and CGO_ENABLED=1
NO_HEADERS := there is no cuda.h of CUDA 12 or 13. To use GPUs, set CUDA_HOME or run `pip install nvidia-cuda-runtime-cu12`, \
	and build again
CPU_ONLY = $(if $(filter 1,$(shell $(GO) env CGO_ENABLED)),$(if $(CUDA_FOUND),,$(NO_HEADERS)),$(NO_CGO))

# Go's build cache hashes CGO_CFLAGS but not these, so the CPU and CUDA builds share their packages.
# gorgonia.org/cu passes -I for the two folders in C_INCLUDE_PATH. Naming them there moves them behind cuda/compat.
CUDA_ENV := CGO_ENABLED=1 CPATH="$(CURDIR)/cuda/compat:$(CUDA_ROOT)/include" C_INCLUDE_PATH=/usr/local/cuda/include:/opt/cuda/include

CUDA_STANDIN := bin/cuda-standin
CUDA_STANDIN_ENV := LD_LIBRARY_PATH="$(CURDIR)/$(CUDA_STANDIN)"
CUDA_STANDIN_HEADERS := $(wildcard cuda/standin/*.h) cuda/internal/cublas/abi.h
CUDA_STANDIN_MODULES := $(patsubst cuda/kernels/ptx/%.ptx,$(CUDA_STANDIN)/ptx/%.cpp,$(wildcard cuda/kernels/ptx/*.ptx))
CUDA_STANDIN_OBJECTS := $(CUDA_STANDIN_MODULES:.cpp=.o) $(patsubst cuda/%,$(CUDA_STANDIN)/%.o,$(wildcard cuda/standin/*.cpp))
CUDA_STANDIN_FLAGS := -std=c++20 -O2 -march=native -fPIC -fwrapv -ffp-contract=off -fno-math-errno -fno-strict-aliasing \
	-fno-semantic-interposition
CUDA_TRANSLATOR := $(filter-out %_test.go,$(wildcard cuda/standin/translate/*.go))

.PHONY: cuda cuda-toolkit cuda-standin generate-cuda test-cuda test-cuda-ptx test-cuda-backend gpu-bundle bench-calls

cuda: cuda-toolkit ## Build bin/requant with the CUDA back end, fetching the headers if need be
	$(CUDA_ENV) $(GO_BUILD) -tags cuda -o bin/requant ./cmd/requant

cuda-toolkit: $(if $(CUDA_FOUND),,$(CUDA_PINNED_ROOT)/include/cuda.h)

$(CUDA_PINNED_ROOT)/include/cuda.h:
	@[ "$$(uname -m)" = x86_64 ] && command -v micromamba >/dev/null || \
		{ echo 'Fetching the CUDA 12.4 tools needs micromamba on x86-64. To build only, set CUDA_HOME to a toolkit.' >&2; exit 1; }
	$(CONDA_CREATE) $(CUDA_PINNED) $(CUDA_PINNED_PACKAGES)

generate-cuda: $(CUDA_PINNED_ROOT)/include/cuda.h ## Compile the kernels to PTX
	cuda/scripts/generate.sh $(CUDA_PINNED)

cuda-standin: $(CUDA_STANDIN)/libcuda.so.1

$(CUDA_STANDIN)/standin/%.o: cuda/standin/% $(CUDA_STANDIN_HEADERS) | $(CUDA_PINNED_ROOT)/include/cuda.h
	@mkdir -p $(@D)
	$(CXX) $(CUDA_STANDIN_FLAGS) -Wall -Wextra -Wno-unused-parameter -isystem $(CUDA_PINNED_ROOT)/include -c $< -o $@

$(CUDA_STANDIN)/translate: $(CUDA_TRANSLATOR)
	$(GO) build -o $@ $^

# A translation that comes out the same keeps its date, so only the modules that changed are compiled again.
$(CUDA_STANDIN_MODULES): $(CUDA_STANDIN)/ptx/%.cpp: cuda/kernels/ptx/%.ptx $(CUDA_STANDIN)/translate
	@mkdir -p $(@D)
	@$(CUDA_STANDIN)/translate $< >$@.new && if cmp -s $@.new $@; then rm $@.new; else mv $@.new $@; fi

$(CUDA_STANDIN)/ptx/%.o: $(CUDA_STANDIN)/ptx/%.cpp $(addprefix cuda/standin/,instructions.h warp.h numbers.h)
	$(CXX) $(CUDA_STANDIN_FLAGS) -Icuda/standin -c $< -o $@

$(CUDA_STANDIN)/libcuda.so.1: $(CUDA_STANDIN_OBJECTS)
	$(CXX) -shared -Wl,-soname,libcuda.so.1,-Bsymbolic -o $@ $^
	ln -sf libcuda.so.1 $(@D)/libcublas.so.12

# The translator's tests add modules of their own.
%.standin.so: %.cpp
	$(CXX) $(CUDA_STANDIN_FLAGS) -O0 -Icuda/standin -shared $< $(CUDA_STANDIN)/libcuda.so.1 -o $@

test-cuda: test-cuda-ptx test-cuda-backend cuda ## Test the CUDA build without a GPU
	$(CUDA_STANDIN_ENV) cuda/scripts/compare-devices.sh bin/requant testdata/tiny-llama-fp8 --samples 1 --seq-len 64
	$(CUDA_ENV) CUDA_STANDIN="$(CURDIR)/$(CUDA_STANDIN)" $(GO) test -tags cuda -count=1 -run StandIn ./cmd/requant

test-cuda-ptx: $(CUDA_PINNED_ROOT)/include/cuda.h
	for arch in sm_80 sm_90; do for file in cuda/kernels/ptx/*.ptx; do \
		$(CUDA_PINNED)/bin/ptxas -arch=$$arch --warning-as-error $$file -o /dev/null || exit 1; \
	done; done

test-cuda-backend: cuda-toolkit cuda-standin
	$(CUDA_ENV) $(CUDA_STANDIN_ENV) $(GO) test -tags cuda -count=1 ./cuda/...
	$(CUDA_ENV) $(CUDA_STANDIN_ENV) $(GO) test -tags cuda -count=1 -run OnACard ./pipeline/calibrate ./pipeline/search

$(CUDA_SANITIZER)/compute-sanitizer:
	$(CONDA_CREATE) $(CUDA_SANITIZER) cuda-version=12.4 cuda-sanitizer-api=12.4.127

gpu-bundle: cuda $(CUDA_SANITIZER)/compute-sanitizer ## Pack the checks for a GPU host into dist/
	$(CUDA_ENV) GO='$(GO)' cuda/scripts/bundle.sh $(CUDA_SANITIZER)/compute-sanitizer dist/requant-gpu-bundle.tar.xz

bench-calls: cuda-toolkit cuda-standin ## Count what a calibrated block asks of a GPU, on the stand-in driver
	$(CUDA_ENV) $(CUDA_STANDIN_ENV) $(GO) test -tags cuda -run '^$$' -bench 'Calls/$(BENCH)' -benchtime 1x -timeout 30m ./pipeline/calibrate
