# Other tools as oracles and baselines; peers/README.md describes them.
# The including Makefile sets GO, TOOLS, CONDA_CREATE and CUDA_ENV, and has the targets build and cuda.

PEERS := $(TOOLS)/peers
# AutoAWQ is the oracle for one layout. It stays off the import path, where transformers would find it.
PEERS_AUTOAWQ := autoawq==0.2.9
PEERS_STAMP := $(PEERS)/installed-$(firstword $(shell echo $(PEERS_AUTOAWQ) | cat - peers/requirements*.txt | cksum))
PEERS_TORCH := $(shell sed -n 's/^torch==//p' peers/requirements.txt)
PEERS_PIP := $(PEERS)/bin/python -m pip install --quiet --root-user-action=ignore

# vLLM needs other versions of transformers and compressed-tensors, so it has an environment of its own.
VLLM := $(TOOLS)/vllm
VLLM_STAMP := $(VLLM)/installed-$(firstword $(shell cat peers/vllm_tests/requirements*.txt | cksum))
VLLM_TORCH := $(shell sed -n 's/^torch==//p' peers/vllm_tests/requirements.txt)
VLLM_TORCHVISION := 0.28.0
VLLM_PIP := $(VLLM)/bin/python -m pip install --quiet --root-user-action=ignore --no-deps --no-compile

LLAMA_CPP_BUILD := 9222
LLAMA_CPP := $(TOOLS)/llama.cpp-$(LLAMA_CPP_BUILD)/bin

REQUANT ?= bin/requant
# Sections of the benchmarks to run (all by default), and their flags.
BENCH ?=
# Model types for conformance-architectures (all by default), or --resume.
SWEEP ?=
# A folder with WikiText-2's valid.txt and test.txt.
WIKITEXT ?= $(TOOLS)/wikitext-2

PEERS_ENV := GO='$(GO)' TOOLS='$(abspath $(TOOLS))' REQUANT='$(abspath $(REQUANT))' \
	LLAMA_CPP='$(abspath $(LLAMA_CPP))' \
	HF_HUB_DISABLE_TELEMETRY=1 DO_NOT_TRACK=1 DISABLE_TELEMETRY=1 TOKENIZERS_PARALLELISM=false

# No telemetry, no network but loopback, and the engine inside the tests' own process.
VLLM_ENV := VLLM_NO_USAGE_STATS=1 HF_HUB_OFFLINE=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo \
	VLLM_ENABLE_V1_MULTIPROCESSING=0 VLLM_CPU_KVCACHE_SPACE=1 VLLM_CPU_OMP_THREADS_BIND=nobind \
	VLLM_CACHE_ROOT='$(abspath $(VLLM))/cache' VLLM_LOGGING_LEVEL=WARNING
VLLM_PYTEST := $(PEERS_ENV) $(VLLM_ENV) $(VLLM)/bin/python -m pytest peers/vllm_tests

.PHONY: peers vllm llama-cpp lint-python architecture-table bench
.PHONY: conformance conformance-architectures conformance-families conformance-vllm conformance-vllm-quick
.PHONY: conformance-wrappers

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

vllm: $(VLLM_STAMP) ## Install vLLM for CPUs

$(VLLM_STAMP):
	rm -rf $(VLLM)
	$(CONDA_CREATE) $(abspath $(VLLM)) python=3.12 pytorch-cpu=$(VLLM_TORCH) pip
	$(VLLM_PIP) --require-hashes --requirement peers/vllm_tests/requirements-wheels.txt
	$(VLLM_PIP) --requirement peers/vllm_tests/requirements.txt
	touch $@

llama-cpp: $(LLAMA_CPP)/llama-perplexity ## Install llama.cpp for CPUs

$(LLAMA_CPP)/llama-perplexity:
	$(CONDA_CREATE) $(abspath $(@D)/..) 'llama.cpp=$(LLAMA_CPP_BUILD)=cpu*'

lint-python: peers ## Lint and type-check the Python code
	cd peers && $(abspath $(PEERS))/bin/ruff check
	cd peers && $(abspath $(PEERS))/bin/ruff format --check
	cd peers && $(abspath $(PEERS))/bin/mypy

conformance: build peers llama-cpp ## Check our outputs in the peers' loaders, and theirs in ours
	$(PEERS_ENV) $(PEERS)/bin/python -m pytest peers $(PYTEST_FLAGS)

conformance-vllm: build vllm ## Load our outputs in vLLM, and compare them with transformers
	$(VLLM_PYTEST) $(PYTEST_FLAGS)

conformance-vllm-quick: build vllm ## The part of that which CI runs
	$(VLLM_PYTEST) -m quick $(PYTEST_FLAGS)

architecture-table: peers ## Regenerate the table of transformers' architectures
	$(PEERS_ENV) HF_HUB_OFFLINE=1 PYTHONPATH=peers $(PEERS)/bin/python -m architecture_table target/architecture/table.jsonl

conformance-architectures: build peers ## Quantize a tiny model of each of transformers' architectures, and load it there
	$(PEERS_ENV) HF_HUB_OFFLINE=1 TQDM_DISABLE=1 $(PEERS)/bin/python peers/architecture_sweep.py out/architectures $(SWEEP)
	$(PEERS_ENV) PUBLISHED_MODELS=1 $(PEERS)/bin/python -m pytest peers/test_published_models.py $(PYTEST_FLAGS)

conformance-families: build peers ## Take a small model of each family to every format, and run it in transformers
	$(PEERS_ENV) EVERY_PAIRING=1 $(PEERS)/bin/python -m pytest peers/test_families.py peers/test_gemma4.py $(PYTEST_FLAGS)

# vLLM's vision-language models import torchvision, which CI does without.
conformance-wrappers: build peers vllm ## Take each vision-language model to every format, for transformers and vLLM
	$(PEERS_ENV) EVERY_PAIRING=1 $(PEERS)/bin/python -m pytest peers/test_wrappers.py $(PYTEST_FLAGS)
	micromamba install --quiet --yes --channel conda-forge --prefix $(abspath $(VLLM)) --no-deps \
		'torchvision=$(VLLM_TORCHVISION)=cpu*'
	$(VLLM_PYTEST) -k test_wrappers $(PYTEST_FLAGS)

bench: build peers ## Time requant beside the peers
	env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(PEERS_ENV) $(CUDA_ENV) TQDM_DISABLE=1 PYTHONPATH=peers \
		$(PEERS)/bin/python -m bench --wikitext '$(WIKITEXT)' $(BENCH)
