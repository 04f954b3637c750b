PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses=2 --dist=loadfile --no-loadscope-reorder
READY := .venv/.ready

# The tests start hundreds of processes. Without cached bytecode, each takes a second longer.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-system test-multinode lint install constraints

demo: $(READY)
	$(BIN)/expertgate demo
	@echo "To put expertgate on your PATH: . $(BIN)/activate"

test: $(READY)
	$(PYTEST) -m "not system and not multinode"

test-system: $(READY)
	$(PYTEST) -m system

test-multinode: $(READY)
	$(PYTEST) -m multinode

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(READY)

# Pins whatever .venv holds now.
constraints:
	$(BIN)/pip freeze --exclude-editable > constraints.txt

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[dev]'
	touch $@
