PYTHON ?= python3
VENV ?= .venv
READY := $(VENV)/.installed

.PHONY: run test lint install

run: $(READY)
	$(VENV)/bin/twopfl run $(ARGS)

# The deployment's tests mostly wait, so other files run beside them.
test: $(READY)
	$(VENV)/bin/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(READY)
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy

install: $(READY)

# The tested releases. `make TORCH=` takes whichever pip picks.
TORCH ?= torch==2.16.0 torchvision==0.29.2

$(READY): pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(VENV)/bin/pip install --quiet $(TORCH) --editable '.[dev]'
	touch $@
