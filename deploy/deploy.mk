# Installing, the archives, and their checks; docs/install.md describes them.
# The including Makefile sets GO, GO_BUILD, VERSION, QEMU, CUDA_ENV and CUDA_STANDIN, and has the targets that build.

PREFIX ?= /usr/local
ARM64_CC ?= aarch64-linux-gnu-gcc
# Archives wait here until they have passed.
UNCHECKED := bin/unchecked-dist

# Under sudo, Go is often off the path and its cache is empty, so a program that has been built is installed as it is.
INSTALL_BUILD := $(if $(and $(SUDO_USER),$(wildcard bin/requant)),,build)

.PHONY: install build-arm64 dist test-install test-import

install: $(INSTALL_BUILD) ## Install requant and its shell completions under PREFIX
	deploy/scripts/install.sh bin/requant "$(DESTDIR)$(PREFIX)"

build-arm64: cuda-toolkit ## Cross-compile bin/arm64/requant, with the CUDA back end
	@command -v '$(ARM64_CC)' >/dev/null || \
		{ echo 'Install $(ARM64_CC), which Debian and Ubuntu have in crossbuild-essential-arm64.' >&2; exit 1; }
	$(CUDA_ENV) GOARCH=arm64 CC='$(ARM64_CC)' $(GO_BUILD) -tags cuda -o bin/arm64/requant ./cmd/requant

dist: qemu build-arm64 cuda cuda-standin ## Pack and check the archives for amd64 and arm64 in dist/
	rm -rf $(UNCHECKED)
	GO='$(GO)' deploy/scripts/archive.sh bin/requant $(UNCHECKED)/requant-$(VERSION)-linux-amd64
	GO='$(GO)' deploy/scripts/archive.sh bin/arm64/requant $(UNCHECKED)/requant-$(VERSION)-linux-arm64
	cd $(UNCHECKED) && sha256sum *.tar.gz >SHA256SUMS
	QEMU='$(QEMU)' ARM64_CC='$(ARM64_CC)' deploy/scripts/check-dist.sh $(UNCHECKED) $(VERSION) "$(CURDIR)/$(CUDA_STANDIN)"
	mkdir -p dist && rm -f dist/requant-*-linux-*.tar.gz && mv $(UNCHECKED)/* dist

test-install: ## Check make install, from a clone of what is committed
	deploy/scripts/check-install.sh

test-import: ## Check that another module can import the packages
	GO='$(GO)' deploy/scripts/check-import.sh
