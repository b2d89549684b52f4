PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: quickstart test test-slow lint benchmark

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

benchmark: $(VENV)/.has-peers
	$(BIN)/python -m benchmarks.side_by_side

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

# Installs isoflop with the extra that the target names.
$(VENV)/.has-%: pyproject.toml constraints.txt | $(BIN)/pip
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
