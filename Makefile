# Development tools are installed under TOOLS, outside the checkout, so that clones share them.
TOOLS ?= $(HOME)/.cache/requant-tools
GO ?= go
PREFIX ?= /usr/local
LDFLAGS ?= -s -w
MODEL ?= testdata/tiny-llama-fp8

.PHONY: build demo test install

build:
	$(GO) build -ldflags '$(LDFLAGS)' -o bin/requant ./cmd/requant

demo: build
	bin/requant convert $(MODEL) out/demo --to nf4 --overwrite

test:
	$(GO) test -timeout 20m ./...

install: build
	install -D -m 755 bin/requant $(DESTDIR)$(PREFIX)/bin/requant

include cuda/cuda.mk
-include peers/peers.mk ui/ui.mk service.mk
