PYTHON ?= python3
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)
BIN := .venv/bin
HOROVOD_BIN := $(CURDIR)/.horovod/bin
NEWEST_PYTHON := 3.14
conda_create = $(if $(CONDA),,$(error $(1) comes from conda-forge: install micromamba, mamba or conda)) \
	rm -rf $(1) && $(CONDA) create --quiet --yes --prefix "$(CURDIR)/$(1)" --channel conda-forge \
	--override-channels

# With neither jpegtran nor conda, the tests of `optimize` skip. Once it is named, they fail instead.
ifneq ($(shell command -v jpegtran),)
export TFBRIDGE_JPEGTRAN := jpegtran
else ifneq ($(CONDA),)
JPEGTRAN := .jpegtran/bin/jpegtran
export TFBRIDGE_JPEGTRAN := $(CURDIR)/$(JPEGTRAN)
endif

# These watch all of /dev/shm, so no other test may run beside them.
ALONE := tests/pipeline/test_leaving_early.py
PARALLEL := --numprocesses 2 --dist loadfile --ignore $(ALONE)
suite = $(if $(ARGS),$(1) $(ARGS),$(1) $(PARALLEL) && $(1) $(ALONE))

.PHONY: demo test test-slow test-integration test-tensorflow test-frameworks test-horovod \
	test-newest test-install test-gpu lint fuzz benchmark

demo: .venv/.core
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/train_ddp.py

test: .venv/.dev $(JPEGTRAN)
	scripts/loopback-only $(BIN)/python -m pytest $(or $(ARGS),$(PARALLEL) --without-tensorflow -m 'not slow')

test-slow: .venv/.dev $(JPEGTRAN)
	$(call suite,scripts/loopback-only $(BIN)/python -m pytest --without-tensorflow -m slow)

test-integration: test-tensorflow test-frameworks test-horovod

test-tensorflow: .venv/.dev $(JPEGTRAN)
	scripts/loopback-only $(BIN)/python -m pytest -m tensorflow $(or $(ARGS),$(PARALLEL))

# The models are fetched first, because tests reach only loopback.
test-frameworks: .venv/.integration $(JPEGTRAN)
	$(BIN)/python -c 'import timm; timm.create_model("resnet18.a1_in1k", pretrained=True)'
	$(BIN)/python -c 'import sys, tokenizers; list(map(tokenizers.Tokenizer.from_pretrained, sys.argv[1:]))' \
		openai-community/gpt2 distilbert/distilgpt2 FacebookAI/roberta-base google-t5/t5-small
	$(BIN)/python -c 'import transformers as t; t.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")'
	$(BIN)/python -c 'import transformers as t; t.AutoTokenizer.from_pretrained("distilbert/distilgpt2")'
	HF_HUB_OFFLINE=1 scripts/loopback-only $(BIN)/python -m pytest tests/integration $(ARGS)

# Horovod brings the oldest stack that we support, so the core suite runs on it too.
test-horovod: .horovod/.ready $(JPEGTRAN)
	PATH="$(HOROVOD_BIN):$$PATH" scripts/loopback-only python -m pytest tests/with_horovod $(ARGS)
	$(call suite,PATH="$(HOROVOD_BIN):$$PATH" scripts/loopback-only python -m pytest --without-tensorflow)

test-newest: .newest/.ready $(JPEGTRAN)
	$(call suite,scripts/loopback-only .newest/bin/python -m pytest --without-tensorflow)

test-install:
	PYTHON="$(PYTHON)" scripts/check-installs

# It makes no environment, because a GPU machine has its own torch, and often no network.
test-gpu:
	scripts/loopback-only "$(PYTHON)" tests/check_gpu.py $(if $(IMAGES),--images "$(IMAGES)") $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

fuzz: .venv/.dev
	$(BIN)/pip install --quiet atheris
	$(BIN)/python fuzz/run.py $(ARGS)

benchmark: benchmark-compare

# `python benchmarks/run.py` lists the names. Only the tokenizer of two needs the network.
benchmark-%: .venv/.integration $(JPEGTRAN)
	$(if $(filter converting% packing,$*),,scripts/loopback-only) $(BIN)/python benchmarks/run.py $* \
		$(if $(IMAGES),--images "$(IMAGES)") $(if $(OTHER),--other "$(OTHER)") $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=21.3'

.venv/.core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/.core

.venv/.integration: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev,integration]'
	touch $@ .venv/.dev .venv/.core

# pip cannot build Horovod against a current torch.
.horovod/.created:
	$(call conda_create,.horovod) 'horovod=0.28.1=*mpich*' python=3.9 pytorch=2.1 torchvision mpi4py pip
	touch $@

.horovod/.ready: pyproject.toml .horovod/.created
	"$(HOROVOD_BIN)/python" -m pip install --quiet --editable '.[charts,tables]' 'numpy<2' hypothesis pandas \
		psutil pytest pytest-xdist timm tokenizers
	touch $@

.newest/.created:
	$(call conda_create,.newest) python=$(NEWEST_PYTHON) pytorch-cpu torchvision pip
	touch $@

.newest/.ready: pyproject.toml .newest/.created
	.newest/bin/python -m pip install --quiet --editable '.[charts,tables]' hypothesis pandas psutil pytest \
		pytest-xdist timm tokenizers
	touch $@

.jpegtran/bin/jpegtran:
	$(call conda_create,.jpegtran) libjpeg-turbo
