PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := $(BIN)/pytest --quiet --numprocesses 2
PACKAGES := api cli collectors common compat conf envs policies specs training

# The tests start many interpreters, and each would compile what it imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test test-all lint bench gpu

train: .venv/.core
	$(BIN)/rollspec train $(ARGS)

# With worksteal a file's tests stay together, so only one process imports what they need.
test: .venv/.test
	$(PYTEST) --dist worksteal -m "not slow" $(ARGS)

# With loadgroup Ray's tests share one cluster, in order.
test-all: test
	$(PYTEST) --dist loadgroup -m slow $(ARGS)

# mypy cannot follow an editable install's mapping of folders, so it is shown the checkout as `rollspec`.
lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	folder=$$(mktemp -d) && trap 'rm -r $$folder' EXIT && ln -s "$(CURDIR)" $$folder/rollspec && cd $$folder && \
	"$(CURDIR)/$(BIN)/mypy" --config-file rollspec/pyproject.toml --cache-dir "$(CURDIR)/.mypy_cache" -m rollspec $(PACKAGES:%=-p rollspec.%)

bench: .venv/.bench
	$(BIN)/python benchmarks/speed.py $(ARGS)

gpu: .venv/.test
	$(BIN)/pytest -m cuda
	$(BIN)/python benchmarks/speed.py --device cuda --workloads Pong --rounds 3 --trials 1 --launches 1
	$(BIN)/python benchmarks/gpu.py

.venv/.core: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) --editable .
	touch $@

# tetris-gymnasium pins a jax that its plain env does not use.
.venv/.test: .venv/.core
	$(INSTALL) --editable ".[test]"
	$(INSTALL) --no-deps tetris-gymnasium
	touch $@

.venv/.bench: .venv/.core
	$(INSTALL) --editable ".[bench]"
	touch $@
