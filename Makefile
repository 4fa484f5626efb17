# Each target sets up what it needs in $(VENV).
VENV ?= .venv
PYTHON ?= python3
BIN := $(VENV)/bin

.PHONY: demo test lint device

demo: device
	$(BIN)/faltung find convfp16 -n 8 -c 64 -H 56 -W 56 -k 64 -y 3 -x 3 -p 1 -q 1 -F 1

test: device $(VENV)/has-test
	$(BIN)/pytest -n auto $(ARGS)

lint: $(VENV)/has-lint $(VENV)/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Without a GPU, the cpu extra brings a runtime. Where it has no wheel, the last line names the package to install.
device: $(VENV)/has-package
	@$(BIN)/faltung devices 2>/dev/null | grep -q ' GPU ' || $(MAKE) --no-print-directory $(VENV)/has-cpu
	@$(BIN)/faltung devices >/dev/null

$(VENV)/has-package: pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -e .
	@touch $@

$(VENV)/has-cpu $(VENV)/has-test $(VENV)/has-lint: $(VENV)/has-%: $(VENV)/has-package
	$(BIN)/pip install -q -e '.[$*]'
	@touch $@
