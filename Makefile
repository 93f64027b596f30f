PYTHON ?= python3
VENV ?= .venv
# More for pip to install with the project, such as "jax==0.10.2". The tests need Flax NNX, and
# that of Flax 0.12.12 cannot be imported with JAX 0.12.2.
WITH ?= "jax<0.12.2"
BIN = $(VENV)/bin
# Any text. It chooses the cases that `test` and `core` run.
SAMPLE ?= fixed
PYTEST = $(BIN)/python -m pytest -q -n auto

.PHONY: demo test test-all core lint bench

demo: $(VENV)/.demo
	@$(BIN)/python examples/demo.py

test: $(VENV)/.test $(VENV)/old-hosts
	$(PYTEST) --sample="$(SAMPLE)"

test-all: $(VENV)/.test $(VENV)/old-hosts
	$(PYTEST)

# For another JAX. MORE adds other tests.
core: $(VENV)/.test-core
	$(PYTEST) --sample="$(SAMPLE)" tests/jax_contract tests/conformance $(MORE)

lint: $(VENV)/.lint $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench
	for name in checks overlap unchecked origins summaries filtering long_runs rivals; do \
		$(BIN)/python benchmarks/$$name.py || exit; \
	done

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# The oldest pytest and IPython that we support, for the tests that run them.
$(VENV)/old-hosts: | $(BIN)/python
	$(BIN)/python -m pip install --quiet --no-warn-conflicts --target $@ \
		pytest==7.2.2 pluggy==1.0.0 ipython==7.34.0

# One stamp for each extra in pyproject.toml.
$(VENV)/.%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]" $(WITH)
	@touch $@
