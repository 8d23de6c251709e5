PYTHON ?= python3
VENV ?= .venv
PIP = $(VENV)/bin/python -m pip install --quiet --constraint constraints.txt

.PHONY: run test lint benchmark

run: $(VENV)/.installed
	$(VENV)/bin/forelens run

test: $(VENV)/.developing
	OMP_NUM_THREADS=1 $(VENV)/bin/pytest --numprocesses auto --dist loadfile --no-loadscope-reorder

lint: $(VENV)/.developing
	$(VENV)/bin/ruff check
	$(VENV)/bin/ruff format --check
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

benchmark: $(VENV)/.installed $(VENV)-peer/.installed
	$(PIP) --editable ".[benchmark]"
	$(VENV)/bin/python -m benchmarks --peer-python $(VENV)-peer/bin/python $(ARGS)

$(VENV)/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv $(VENV)
	$(PIP) --editable .
	touch $@

# The tests read real chat templates from trl's wheel, and need none of its dependencies.
$(VENV)/.developing: $(VENV)/.installed
	$(PIP) --editable ".[dev]"
	$(PIP) --no-deps trl
	touch $@

# TransformerLens needs an older transformers.
$(VENV)-peer/.installed:
	$(PYTHON) -m venv $(VENV)-peer
	$(VENV)-peer/bin/python -m pip install --quiet torch==2.13.0 transformer_lens==4.5.0
	touch $@
