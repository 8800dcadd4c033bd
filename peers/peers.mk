# Other tools as oracles and baselines; peers/README.md describes them.
# The including Makefile sets GO, TOOLS and CUDA_ENV, and has the targets build and cuda.

PEERS := $(TOOLS)/peers
# AutoAWQ is the oracle for one layout. It stays off the import path, where transformers would find it.
PEERS_AUTOAWQ := autoawq==0.2.9
PEERS_STAMP := $(PEERS)/installed-$(firstword $(shell echo $(PEERS_AUTOAWQ) | cat - peers/requirements*.txt | cksum))
PEERS_TORCH := $(shell sed -n 's/^torch==//p' peers/requirements.txt)
PEERS_PIP := $(PEERS)/bin/python -m pip install --quiet --root-user-action=ignore

REQUANT ?= bin/requant
# Sections of the benchmarks to run (all by default), and their flags.
BENCH ?=
# A folder with WikiText-2's valid.txt and test.txt.
WIKITEXT ?= $(TOOLS)/wikitext-2

PEERS_ENV := GO='$(GO)' TOOLS='$(abspath $(TOOLS))' REQUANT='$(abspath $(REQUANT))' \
	HF_HUB_DISABLE_TELEMETRY=1 DO_NOT_TRACK=1 DISABLE_TELEMETRY=1 TOKENIZERS_PARALLELISM=false

.PHONY: peers lint-python conformance bench

peers: $(PEERS_STAMP) ## Install the Python peers

# Without a GPU, conda-forge's PyTorch spares the gigabytes of CUDA libraries that the wheel brings.
$(PEERS_STAMP):
	rm -f $(PEERS)/installed-*
	if [ -x $(PEERS)/bin/python ]; then :; \
	elif command -v micromamba >/dev/null && ! command -v nvidia-smi >/dev/null; then \
		micromamba create --quiet --yes --prefix $(PEERS) --channel conda-forge python=3.12 pytorch-cpu=$(PEERS_TORCH) pip; \
	else python3 -m venv $(PEERS); fi
	$(PEERS_PIP) --requirement peers/requirements.txt
	$(PEERS_PIP) --no-deps --no-build-isolation --upgrade --target $(PEERS)/autoawq $(PEERS_AUTOAWQ)
	$(PEERS_PIP) --no-deps --upgrade --target $(PEERS)/gptqmodel --requirement peers/requirements-gptqmodel.txt
	$(PEERS_PIP) --no-deps --upgrade --target $(PEERS)/modelopt --requirement peers/requirements-modelopt.txt
	touch $@

lint-python: peers ## Lint and type-check the Python code
	cd peers && $(abspath $(PEERS))/bin/ruff check
	cd peers && $(abspath $(PEERS))/bin/ruff format --check
	cd peers && $(abspath $(PEERS))/bin/mypy

conformance: build peers ## Check our outputs in the peers' loaders, and theirs in ours
	$(PEERS_ENV) $(PEERS)/bin/python -m pytest peers $(PYTEST_FLAGS)

bench: build peers ## Time requant beside the peers
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(PEERS_ENV) $(CUDA_ENV) TQDM_DISABLE=1 PYTHONPATH=peers \
		$(PEERS)/bin/python -m bench --wikitext '$(WIKITEXT)' $(BENCH)
