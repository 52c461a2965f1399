PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test tutorial examples devices architectures lint reports

.venv/installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: .venv/installed
	$(BIN)/ffnmem probe 法国的首都是 --out out/demo

test: .venv/installed
	$(BIN)/pytest --numprocesses auto --maxprocesses 4 --dist worksteal -m "not tutorial"

tutorial: .venv/installed
	$(BIN)/pytest -m tutorial tests/test_docs.py

examples: .venv/installed
	$(BIN)/python -m tests.examples

devices: .venv/installed
	$(BIN)/python -m tests.on_devices
	$(BIN)/python -m tests.device_traffic

architectures: .venv/installed
	$(BIN)/python -m tests.every_verb

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

reports: .venv/installed
	for study in analyses/[a-z]*.py; do $(BIN)/python $$study --fresh || exit 1; done
