# make demo      set up .venv and train on the built-in sample of MNIST
# make test      set up .venv, then run the fast tier of tests, in under 4 minutes; ARGS="-k store" goes to pytest
# make test-all  add the slow tier, in under 30 minutes: real hosts, Azurite, Ray, MLflow, Chromium and Bicep
# make bench     time it beside hand-written loops, for over an hour; ARGS=mnist picks a part
# make lint      check style, types, the import rules and the dashboard's scripts

PYTHON ?= python3
# More requirements for pip, such as PINS="torch==2.14.1".
PINS ?=
# Microsoft's indexer and Durable 2 need Python 3.13. Asking for its path passes over a pyenv shim that is not active.
PYTHON313 ?= $(shell python3.13 -c 'import sys; print(sys.executable)' 2>/dev/null)
# The tiers that test-all runs. After `make test`, TIER=slow runs only the rest.
TIER := all

BIN := .venv/bin
INDEXER := .venv-indexer
DURABLE2 := .venv-durable2
PYTEST := $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: demo test test-all bench lint

demo: .venv/.installed
	$(BIN)/steptrain run --set data=mnist-sample

test: .venv/.installed-dev
	$(PYTEST) --tier=fast $(ARGS)

test-all: .venv/.installed-dev-all tests/node_modules/.installed $(INDEXER)/.installed $(DURABLE2)/.installed
	$(PYTEST) --tier=$(TIER) $(ARGS)

bench: .venv/.installed-bench
	$(BIN)/python -m benchmarks.speed $(ARGS)

lint: .venv/.installed-dev-all tests/node_modules/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports
	tests/node_modules/.bin/biome ci --error-on-warnings

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		echo "steptrain needs Python 3.11 or later, but $(PYTHON) is $$(command -v $(PYTHON) >/dev/null && $(PYTHON) -V 2>&1 || echo missing)."; \
		echo "Name another, as in: make $(or $(MAKECMDGOALS),demo) PYTHON=python3.12"; \
		exit 1; } >&2
	$(PYTHON) -m venv .venv

.venv/.installed: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --upgrade pip
	$(BIN)/python -m pip install --editable . $(PINS)
	@touch $@

.venv/.installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --upgrade pip
	$(BIN)/python -m pip install --editable '.[dev]' $(PINS)
	@touch $@ .venv/.installed

.venv/.installed-dev-all: pyproject.toml | $(BIN)/pip
	$(BIN)/python -m pip install --upgrade pip
	$(BIN)/python -m pip install --editable '.[dev-all]' $(PINS)
	@touch $@ .venv/.installed-dev .venv/.installed

.venv/.installed-bench: .venv/.installed
	$(BIN)/python -m pip install --editable '.[bench]' $(PINS)
	@touch $@

tests/node_modules/.installed: tests/package.json tests/package-lock.json
	@if command -v npm >/dev/null; then \
		npm ci --prefix tests --ignore-scripts --no-audit --no-fund --loglevel error && touch $@; \
	else \
		echo "npm is missing, so the Blob tests will be skipped and make lint will fail. Install Node.js 20 or later."; \
	fi

# Without torch, so that indexing also proves that the Functions worker does not need it.
$(INDEXER)/.installed: requirements.txt
	@if [ -n "$(PYTHON313)" ]; then \
		"$(PYTHON313)" -m venv --clear $(INDEXER) && \
		grep -v '^torch' requirements.txt > $(INDEXER)/requirements.txt && \
		$(INDEXER)/bin/python -m pip install --quiet -r $(INDEXER)/requirements.txt azure-functions-runtime && \
		touch $@; \
	else \
		echo "Python 3.13 is missing, so the indexer tests will be skipped. PYTHON313=PATH names one."; \
	fi

# The next major version of the Durable SDK, which brings Microsoft's own in-memory engine.
$(DURABLE2)/.installed: requirements.txt
	@if [ -n "$(PYTHON313)" ]; then \
		"$(PYTHON313)" -m venv --clear $(DURABLE2) && \
		grep -v -e '^torch' -e '^azure-functions-durable' requirements.txt > $(DURABLE2)/requirements.txt && \
		$(DURABLE2)/bin/python -m pip install --quiet -r $(DURABLE2)/requirements.txt azure-functions-durable==2.0.0rc3 && \
		touch $@; \
	else \
		echo "Python 3.13 is missing, so the tests on Microsoft's engine will be skipped. PYTHON313=PATH names one."; \
	fi
