PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: quickstart test test-slow lint benchmark gpu-check

quickstart: $(VENV)/.has-quickstart
	$(BIN)/isoflop run quickstart --out runs/quickstart

test: $(VENV)/.has-test $(VENV)/.has-quickstart
	$(PYTEST)

test-slow: $(VENV)/.has-test $(VENV)/.has-quickstart $(VENV)/.has-peers
	$(PYTEST) -m "(slow or peer) and not hub"
	XLA_FLAGS= $(PYTEST) -m hub

lint: $(VENV)/.has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# `make benchmark OPTIONS="'bert-*' --together"` times some rows. NEEDS= installs nothing, as on a machine with no network.
NEEDS = $(VENV)/.has-peers $(VENV)/.has-test $(if $(shell command -v nvidia-smi),$(VENV)/.has-cuda13)
benchmark: $(NEEDS)
	$(BIN)/python -m benchmarks.side_by_side $(OPTIONS)

# Part 1 is the tests, and the others are rows of the benchmark. Each is stopped before it has taken 10 minutes.
PART = 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16
DEVICE = cuda
ROWS_2 = electra-small-mlm electra-small-rtd
ROWS_3 = electra-small-rtd-fused modern-tiny modern-small
ROWS_4 = bert-base-128 bert-base-512
ROWS_5 = electra-base-128 electra-base-512
ROWS_6 = bert-base-512-fused electra-base-512-fused
ROWS_7 = t5-small loop-small commands
ROWS_8 = llama-135m
ROWS_9 = finetuning-sweep
ROWS_10 = 'prediction-*'
ROWS_11 = 't5-small-*'
ROWS_12 = 'llama-135m-greedy-*'
ROWS_13 = 'llama-135m-beam-*'
ROWS_14 = pretrain:modern-tiny pretrain:electra-small-rtd 'finetune:*'
ROWS_15 = pretrain:bert-base-128 pretrain:llama-135m
ROWS_16 = 'predict:*' 'generate:*'

gpu-check: $(addprefix gpu-check-,$(PART))

gpu-check-1: $(NEEDS)
	TEST_DEVICE=$(DEVICE) timeout 590 $(BIN)/python -m pytest -m gpu tests/devices tests/decoding tests/training

gpu-check-%: $(NEEDS)
	timeout 590 $(BIN)/python -m benchmarks.side_by_side $(or $(ROWS_$*),$(error There is no part $*)) $(OPTIONS)

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Installs isoflop with the extra that the target names.
$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
