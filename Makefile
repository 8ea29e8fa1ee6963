PYTHON ?= python3
BIN := .venv/bin
# The tests start many processes, each of which would otherwise compile all that it imports.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: docs run test test-arm test-slow quick lint

run: .venv/installed
	$(BIN)/onnxprof resnet18 --batch 1 2 8 16

# The tests often wait for a child process, so three at a time keep two cores busy.
test: lint
	$(BIN)/pytest -n 3 --dist loadfile --no-loadscope-reorder -m 'not arm and not slow'

test-arm: .venv/installed-dev
	$(BIN)/pytest -m arm

test-slow: .venv/installed-dev
	$(BIN)/pytest -n 2 -m slow

quick: .venv/installed-dev
	$(BIN)/pytest -n 2 --dist worksteal -m 'not e2e and not extra and not slow'

docs: .venv/installed-dev
	$(BIN)/python docs/write_reference.py

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable .
	touch $@

.venv/installed-dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable '.[dev]'
	touch $@ .venv/installed
