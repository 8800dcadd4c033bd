# Installing, the archives, and their checks; docs/install.md describes them.
# The including Makefile sets GO, GO_BUILD, VERSION, QEMU and CUDA_STANDIN_ENV, and has the targets that build.

PREFIX ?= /usr/local
# Archives wait here until they have passed.
UNCHECKED := bin/unchecked-dist

# Under sudo, Go is often off the path and its cache is empty, so a program that has been built is installed as it is.
unless_built_for_sudo = $(if $(and $(SUDO_USER),$(wildcard $(2))),,$(1))
INSTALL_BUILD := $(call unless_built_for_sudo,build,bin/requant)
INSTALL_BUILD_CUDA := $(call unless_built_for_sudo,cuda,bin/requant-cuda)

.PHONY: install install-cuda build-arm64 dist test-install test-import

install: $(INSTALL_BUILD) ## Install requant and its shell completions under PREFIX
	deploy/scripts/install.sh bin/requant "$(DESTDIR)$(PREFIX)"

install-cuda: install $(INSTALL_BUILD_CUDA) ## Install requant-cuda too
	deploy/scripts/install.sh bin/requant-cuda "$(DESTDIR)$(PREFIX)"

build-arm64: ## Cross-compile bin/arm64/requant
	GOARCH=arm64 $(GO_BUILD) -o bin/arm64/requant ./cmd/requant

dist: qemu build build-arm64 cuda cuda-standin ## Pack and check the archives for amd64, arm64 and CUDA in dist/
	rm -rf $(UNCHECKED)
	GO='$(GO)' deploy/scripts/archive.sh bin/requant $(UNCHECKED)/requant-$(VERSION)-linux-amd64
	GO='$(GO)' deploy/scripts/archive.sh bin/arm64/requant $(UNCHECKED)/requant-$(VERSION)-linux-arm64
	GO='$(GO)' deploy/scripts/archive.sh bin/requant-cuda $(UNCHECKED)/requant-$(VERSION)-linux-amd64-cuda
	cd $(UNCHECKED) && sha256sum *.tar.gz >SHA256SUMS
	$(CUDA_STANDIN_ENV) QEMU='$(QEMU)' deploy/scripts/check-dist.sh $(UNCHECKED) $(VERSION)
	mkdir -p dist && rm -f dist/requant-*-linux-*.tar.gz && mv $(UNCHECKED)/* dist

test-install: ## Check make install, from a clone of what is committed
	deploy/scripts/check-install.sh

test-import: ## Check that another module can import the packages
	GO='$(GO)' deploy/scripts/check-import.sh
