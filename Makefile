GO ?= go
# Development tools are installed outside the checkout, so that clones share them.
TOOLS ?= $(HOME)/.cache/requant-tools
MODEL ?= testdata/tiny-llama-fp8
QEMU ?= qemu-aarch64

VERSION = $(or $(shell git describe --tags --always --dirty 2>/dev/null),unversioned)
GO_LDFLAGS ?= -s -w
GO_BUILD = $(GO) build -ldflags '$(GO_LDFLAGS) -X github.com/requant-project/requant/internal/build.described=$(VERSION)'
# It takes a folder, then packages.
CONDA_CREATE := micromamba create --quiet --yes --channel conda-forge --prefix

GOLANGCI_VERSION := 2.12.2
GOLANGCI := $(TOOLS)/golangci-lint-$(GOLANGCI_VERSION)/bin/golangci-lint
SHELLCHECK_VERSION := 0.11.0
SHELLCHECK := $(TOOLS)/shellcheck-$(SHELLCHECK_VERSION)/bin/shellcheck
# Every build tag of the project: code behind them is linted too.
TAGS := cuda,cluster,browser

ARM64_PACKAGES := ./internal/simd ./quant/... ./codec/... ./tensor/... ./model/... ./formats/...
ARM64_CORE := ./internal/simd ./quant ./codec/... ./formats/safetensors
# These start their own program again, which the kernel can do only if binfmt_misc knows the emulator.
ARM64_LEFT_OUT := $(if $(wildcard /proc/sys/fs/binfmt_misc/qemu-aarch64),,formats/chat formats/corpus formats/internal/child)
# QEMU gives no address with a SIGBUS, so Go takes it for a nil pointer.
ARM64_TEST := GOARCH=arm64 $(GO) test -exec '$(QEMU)' -timeout 30m -skip '^TestTruncatedMappingIsAFault$$'

.PHONY: build help demo test test-arm64 test-arm64-core qemu tools lint lint-go lint-shell generate check-generated

build: ## Build bin/requant, with the CUDA back end if this host has CUDA's headers
	$(if $(CPU_ONLY),$(GO_BUILD),$(CUDA_ENV) $(GO_BUILD) -tags cuda) -o bin/requant ./cmd/requant
	@$(if $(CPU_ONLY),echo 'bin/requant is built for the CPU only: $(CPU_ONLY).' >&2)

help: ## List these targets
	@sed -nE 's/^([a-z0-9-]+):.* ## /\1:/p' $(MAKEFILE_LIST) | awk -F: '{ printf "%-18s%s\n", $$1, $$2 }'

demo: build ## Convert the sample checkpoint, or MODEL, to NF4 in out/demo
	bin/requant convert '$(MODEL)' out/demo --to nf4 --overwrite

test: ## Run the tests that need only Go
	$(GO) test -timeout 20m ./...

test-arm64: qemu ## Test the numeric and format packages on emulated arm64
	$(ARM64_TEST) $(filter-out $(addprefix %/,$(ARM64_LEFT_OUT)),$(shell $(GO) list $(ARM64_PACKAGES)))

test-arm64-core: qemu ## Compile those, and test the few that decide an output's bytes
	GOARCH=arm64 $(GO) build $(ARM64_PACKAGES)
	$(ARM64_TEST) $(ARM64_CORE)

qemu:
	@command -v '$(QEMU)' >/dev/null || { echo 'Install $(QEMU), which Debian and Ubuntu have in qemu-user.' >&2; exit 1; }

include cuda/cuda.mk deploy/deploy.mk peers/peers.mk service.mk ui/ui.mk

tools: $(GOLANGCI) $(SHELLCHECK) cuda-toolkit peers vllm llama-cpp $(CLUSTER_TOOLS)/bin/temporal ## Download the tools that the checks need

lint: lint-go lint-workflows lint-python lint-shell ## Lint and type-check everything

lint-go: $(GOLANGCI) cuda-toolkit
	$(CUDA_ENV) $(GO) vet -tags $(TAGS) ./...
	$(CUDA_ENV) $(GOLANGCI) run --build-tags $(TAGS) ./...
	$(GOLANGCI) run ./worker
	cd internal/simd/gen && $(GO) vet ./... && $(GOLANGCI) run --disable gocritic ./...

lint-shell: $(SHELLCHECK)
	$(SHELLCHECK) .ci/run cuda/scripts/*.sh deploy/scripts/*.sh cmd/requant/testdata/*.sh

$(GOLANGCI):
	$(CONDA_CREATE) $(abspath $(@D)/..) golangci-lint=$(GOLANGCI_VERSION)

$(SHELLCHECK):
	$(CONDA_CREATE) $(abspath $(@D)/..) shellcheck=$(SHELLCHECK_VERSION)

generate: generate-cuda ## Regenerate the assembly, the PTX and the table of flags
	$(GO) generate ./internal/simd ./tensor/cpu/...
	$(GO) test ./job -run TestDocsTable -update

check-generated: ## Fail if generated files or go.mod are stale
	before=$$(git ls-files -z --cached --others --exclude-standard | xargs -0 sha256sum) && $(MAKE) generate && \
		echo "$$before" | sha256sum --check --quiet
	$(GO) mod tidy -diff
