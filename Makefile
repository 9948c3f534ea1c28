PYTHON ?= python3
BOOT := .tools/boot
DEV := $(CURDIR)/.tools/dev/bin
CHART := charts/hyperpod-graceful

.PHONY: tools lint

$(BOOT)/ready: requirements-dev.txt
	$(PYTHON) -m venv $(BOOT)
	$(BOOT)/bin/pip install --quiet $$(grep -E '^(uv|py-rattler)==' requirements-dev.txt)
	@touch $@

tools: $(BOOT)/ready
	@$(BOOT)/bin/python -m scripts.toolchain dev

lint: tools
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy
