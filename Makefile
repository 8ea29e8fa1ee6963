PYTHON ?= python3
BIN := .venv/bin

.PHONY: run test test-arm test-slow quick lint

run: .venv/installed
	$(BIN)/onnxprof resnet18 --batch 1 2 8 16

# The tests often wait for a child process, so four at a time keep two cores busy.
# That crowding can change what a real measurement finds, so a test that fails runs once more, alone.
test: lint
	$(BIN)/pytest -n 4 --dist loadfile --no-loadscope-reorder -m 'not arm and not slow' \
	  || { [ $$? = 1 ] && $(BIN)/pytest --last-failed -m 'not arm and not slow'; }

test-arm: .venv/installed-dev
	$(BIN)/pytest -m arm

test-slow: .venv/installed-dev
	$(BIN)/pytest -n 2 -m slow

quick: .venv/installed-dev
	$(BIN)/pytest -n 3 --dist worksteal -m 'not extra and not slow' --few-reports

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
