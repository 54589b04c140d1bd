PYTHON ?= python3
LOWEST_PYTHON ?= python3.11
NEWEST_PYTHON ?= python3.13
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
PYTEST := pytest --quiet --numprocesses 2
# With worksteal a file's tests stay together, so only one process imports what they need.
QUICK_TESTS := $(PYTEST) --dist worksteal -m "not slow"
PACKAGES := api cli collectors common compat conf envs policies specs training

# The tests start many interpreters, and each would compile what it imports again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: train test test-all test-versions test-lowest test-newest lint docs bench gpu

train: .venv/.core
	$(BIN)/rollspec train $(ARGS)

test: .venv/.test
	$(BIN)/$(QUICK_TESTS) $(ARGS)

# With loadgroup Ray's tests share one cluster, in order.
test-all: test
	$(BIN)/$(PYTEST) --dist loadgroup -m slow $(ARGS)

# Each of the two has a virtual environment of its own, with a torch of several gigabytes.
test-versions: test-lowest test-newest

test-lowest test-newest: test-%: .venv-%/.test
	.venv-$*/bin/$(QUICK_TESTS) $(ARGS)

# mypy cannot follow an editable install's mapping of folders, so it is shown the checkout as `rollspec`.
lint: .venv/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	folder=$$(mktemp -d) && trap 'rm -r $$folder' EXIT && ln -s "$(CURDIR)" $$folder/rollspec && cd $$folder && \
	"$(CURDIR)/$(BIN)/mypy" --config-file rollspec/pyproject.toml --cache-dir "$(CURDIR)/.mypy_cache" -m rollspec $(PACKAGES:%=-p rollspec.%)

# The API reference is read from a copy of the source, whose folder has the package's name.
docs: .venv/.test
	rm -rf build/source && mkdir -p build/source/rollspec
	cp -R __init__.py $(PACKAGES) build/source/rollspec
	$(BIN)/zensical build --clean --strict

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

# pufferlib-core pins another torch, which its vector envs do not need.
.venv/.bench: .venv/.core
	$(INSTALL) --editable ".[bench]"
	$(INSTALL) --no-deps pufferlib-core
	touch $@

# Each lower bound in pyproject.toml becomes an exact version.
.venv-lowest/.test: pyproject.toml
	$(LOWEST_PYTHON) -m venv --clear $(@D)
	sed -n '/^dependencies/,/^test =/p' $< | grep -oE '[a-z][]a-z0-9[-]*>=[0-9.]+' | sed -E 's/(\[.*\])?>=/==/' > $(@D)/bounds.txt
	$(@D)/bin/pip install --quiet --constraint $(@D)/bounds.txt --editable ".[test]"
	touch $@

.venv-newest/.test: pyproject.toml
	$(NEWEST_PYTHON) -m venv --clear $(@D)
	$(@D)/bin/pip install --quiet --editable ".[test]"
	touch $@
