PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
# Runs a command in a network namespace with only loopback, where the machine allows that.
OFFLINE := scripts/offline.sh

.PHONY: install frameworks run test test-quick test-slow test-slurm lint format docs benchmark pins

install: $(VENV)/.installed

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[flower,nvflare,hub,slurm,dev]'
	touch $@

frameworks: install
	$(BIN)/fltest install appfl pfl fluke

run: install
	$(BIN)/fltest diff config/config.yaml

# Many tests start processes, which would each compile the package where Python may not write bytecode.
test: install
	$(BIN)/python -m compileall -q fltest
	$(OFFLINE) $(BIN)/pytest --numprocesses 2 --dist loadgroup

test-quick: install
	$(OFFLINE) $(BIN)/pytest --numprocesses 2 tests/unit

test-slow: install
	$(BIN)/pytest -m slow --numprocesses 2

test-slurm: install
	PATH="$(CURDIR)/$(BIN):$$PATH" $(OFFLINE) scripts/slurm_check.sh

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/snakefmt --check Snakefile workflow/rules
	$(BIN)/snakemake --lint

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/python docs/generate.py
	$(BIN)/snakefmt Snakefile workflow/rules

docs: install
	$(BIN)/sphinx-build --quiet --fresh-env --fail-on-warning --nitpicky docs build/manual

benchmark: frameworks
	$(BIN)/hf download --quiet distilbert/distilgpt2 config.json generation_config.json model.safetensors tokenizer.json tokenizer_config.json
	$(OFFLINE) $(BIN)/python benchmarks/audit.py
	$(OFFLINE) $(BIN)/python benchmarks/changes.py
	$(OFFLINE) $(BIN)/python benchmarks/speed.py
	$(OFFLINE) $(BIN)/python benchmarks/apps.py
	$(OFFLINE) $(BIN)/python benchmarks/scripts.py
	$(OFFLINE) $(BIN)/python benchmarks/privacy.py
	$(OFFLINE) $(BIN)/python benchmarks/hunt.py
	$(OFFLINE) $(BIN)/python benchmarks/rounds.py
	$(OFFLINE) $(BIN)/python benchmarks/frameworks.py
	$(OFFLINE) $(BIN)/python benchmarks/tables.py
	$(OFFLINE) $(BIN)/python benchmarks/page.py

pins:
	$(BIN)/python -m pip list --format freeze --exclude fltest --exclude pip > constraints.txt
