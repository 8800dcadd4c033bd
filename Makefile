GO ?= go
# Development tools are installed outside the checkout, so that clones share them.
TOOLS ?= $(HOME)/.cache/requant-tools
PREFIX ?= /usr/local
LDFLAGS ?= -s -w
MODEL ?= testdata/tiny-llama-fp8

GOLANGCI_VERSION := 2.12.2
GOLANGCI := $(TOOLS)/golangci-lint-$(GOLANGCI_VERSION)/bin/golangci-lint
# Every build tag of the project: code behind them is linted too.
TAGS := cuda,cluster,browser

.PHONY: build demo test install tools lint lint-go generate check-generated

build: ## Build bin/requant
	$(GO) build -ldflags '$(LDFLAGS)' -o bin/requant ./cmd/requant

demo: build ## Convert the sample checkpoint, or MODEL, to NF4 in out/demo
	bin/requant convert '$(MODEL)' out/demo --to nf4 --overwrite

test: ## Run the tests that need only Go
	$(GO) test -timeout 20m ./...

install: build ## Install bin/requant under PREFIX
	install -D -m 755 bin/requant '$(DESTDIR)$(PREFIX)/bin/requant'

include cuda/cuda.mk peers/peers.mk service.mk ui/ui.mk

tools: $(GOLANGCI) cuda-toolkit peers $(CLUSTER_TOOLS)/bin/temporal ## Download the tools that the checks need

lint: lint-go lint-workflows lint-python ## Lint and type-check everything

lint-go: $(GOLANGCI) cuda-toolkit
	$(CUDA_ENV) $(GO) vet -tags $(TAGS) ./...
	$(CUDA_ENV) $(GOLANGCI) run --build-tags $(TAGS) ./...
	$(GOLANGCI) run ./worker
	cd internal/simd/gen && $(GO) vet ./... && $(GOLANGCI) run ./...

$(GOLANGCI):
	micromamba create --quiet --yes --prefix $(abspath $(@D)/..) --channel conda-forge golangci-lint=$(GOLANGCI_VERSION)

generate: generate-cuda ## Regenerate the assembly and the PTX
	$(GO) generate ./internal/simd ./tensor/cpu/...

check-generated: ## Fail if generated files or go.mod are stale
	before=$$(git ls-files -z --cached --others --exclude-standard | xargs -0 sha256sum) && $(MAKE) generate && \
		echo "$$before" | sha256sum --check --quiet
	$(GO) mod tidy -diff
