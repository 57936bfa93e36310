PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint benchmark

demo: .venv/.core
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 examples/train_ddp.py

test: .venv/.dev
	scripts/loopback-only $(BIN)/python -m pytest $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: .venv/.dev
	$(if $(IMAGES),,$(error Name a folder of JPEGs: make benchmark IMAGES=path))
	$(BIN)/python benchmarks/imagenet.py "$(IMAGES)" $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet 'pip>=21.3'

.venv/.core: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/.core
