# Needs only Python and make. Everything else is installed, pinned, into .tools/.
PYTHON ?= python3
NAMESPACE ?= hyperpod-graceful
# For x86 and Graviton or Grace nodes: linux/amd64,linux/arm64
PLATFORM ?= linux/amd64

BOOT := .tools/boot
DEV := $(CURDIR)/.tools/dev/bin
CHART := charts/hyperpod-graceful
PYTEST := $(DEV)/python -m pytest
SANDBOX := $(DEV)/python -m tools.sandbox
SLURM := $(DEV)/python -m tools.slurm
# Without bytecode every import of torch takes twice as long.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo tools lint test test-unit test-agent test-cluster test-long test-upgrade test-kind test-matrix \
	test-evictions test-acceptance test-sagemaker test-random test-random-torchrun test-preemption \
	test-random-failures test-slurm test-random-slurm demo-slurm sandbox sandbox-slurm sandbox-images bench manifests dist deploy acceptance

demo: tools
	@$(DEV)/python -m tools.demo

demo-slurm: tools
	@$(DEV)/python -m tools.toolchain frameworks
	@$(SLURM) $(DEV)/python -m tools.slurm.demo

$(BOOT)/ready: requirements-dev.txt
	@echo "preparing $(BOOT)" >&2
	@$(PYTHON) -m venv $(BOOT)
	@$(BOOT)/bin/pip install --quiet $$(grep -E '^(uv|py-rattler)==' requirements-dev.txt)
	@touch $@

tools: $(BOOT)/ready
	@$(BOOT)/bin/python -m tools.toolchain dev

lint: tools
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy
	$(DEV)/lint-imports
	$(DEV)/helm lint --strict $(CHART)
	$(DEV)/python -m tools.lint_workflows

test: test-unit test-agent test-slurm test-cluster

test-unit: tools
	$(PYTEST) -q -n 2 -m "not long" tests/unit tests/compat

test-agent: tools
	@$(DEV)/python -m tools.toolchain agent frameworks fine-tuning
	$(PYTEST) -q -n 3 -m "not long" tests/agent

# Each test has a cluster of its own, and spends most of its time waiting for Slurm.
test-slurm: tools
	@$(DEV)/python -m tools.toolchain frameworks
	$(SLURM) $(PYTEST) -q -n 6 -m "not long" tests/slurm

# Tests marked `alone` run after the others, one at a time.
CLUSTER_TESTS := sh -c '"$$@" -n 4 -m "not alone and not long" && "$$@" -m "alone and not long"' \
	- $(PYTEST) -q tests/cluster

test-cluster: tools
	$(SANDBOX) --or-skip --frameworks --tests $(CLUSTER_TESTS)

# Builds and unpacks the images that test-cluster needs, which it would otherwise do itself.
sandbox-images: tools
	$(SANDBOX) --or-skip --frameworks --tests true

# The tests that are too slow for every change. ONLY is a pytest -k expression.
LONG_TESTS := $(PYTEST) -q $(if $(ONLY),-k '$(ONLY)')

test-long: tools
	@$(DEV)/python -m tools.toolchain agent frameworks fine-tuning
	$(LONG_TESTS) -n 3 -m long tests/unit tests/agent || [ $$? = 5 ]  # 5: no test was selected
	$(DEV)/python -c 'from tools import models; models.folder(models.DISTILGPT2)'
	$(SLURM) $(LONG_TESTS) -n 4 -m "long and not alone" tests/slurm || [ $$? = 5 ]
	$(SLURM) $(LONG_TESTS) -m "long and alone" tests/slurm || [ $$? = 5 ]
	$(SANDBOX) --frameworks --tests $(LONG_TESTS) -n 3 -m "long and not alone" tests/cluster || [ $$? = 5 ]
	$(SANDBOX) --frameworks --tests $(LONG_TESTS) -m "long and alone" tests/cluster || [ $$? = 5 ]

# SIZE evictions, and SIZE suspensions in each order, with the operator scaled to zero.
test-evictions: tools
	SIZE=$(or $(SIZE),20) $(SANDBOX) $(PYTEST) -q tests/cluster/test_without_operator.py

# From the last release, or from the version in ONLY.
test-upgrade: tools
	$(SANDBOX) --released=$(or $(ONLY),0.3.0) $(PYTEST) -q tests/upgrade

test-acceptance: tools
	$(SANDBOX) --frameworks $(PYTEST) -q -s -m long tests/cluster/test_acceptance.py

test-kind: tools
	$(SANDBOX) --kind --frameworks $(CLUSTER_TESTS)

test-matrix: tools
	$(DEV)/python -m tools.matrix $(ONLY)

test-sagemaker: tools
	$(PYTEST) -q tests/sagemaker

test-random: tools
	$(DEV)/python -m tests.random_termination $(ARGS)

# ARGS is "TERMINATIONS SEED".
test-random-torchrun: tools
	$(DEV)/python -m tests.random_torchrun $(ARGS)

# ARGS=--help lists its options. FRAMEWORKS_ENVIRONMENT=frameworks-4 runs it on other versions.
test-preemption: tools
	$(DEV)/python -m tests.random_preemption $(ARGS)

# ARGS is "FAULTS SEED".
test-random-failures: tools
	@$(DEV)/python -m tools.toolchain fine-tuning
	$(DEV)/python -m tests.random_failures $(ARGS)

# ARGS is "INTERRUPTIONS SEED".
test-random-slurm: tools
	@$(DEV)/python -m tools.toolchain frameworks
	$(SLURM) $(DEV)/python -m tests.random_slurm $(ARGS)

# Through the environment, so that make leaves CMD's quotes and dollars alone.
unexport CMD
sandbox: export SANDBOX_CMD := $(value CMD)
sandbox: tools
	@$(SANDBOX) bash $${SANDBOX_CMD:+-c "$$SANDBOX_CMD"}

sandbox-slurm: export SANDBOX_CMD := $(value CMD)
sandbox-slurm: tools
	@$(SLURM) bash $${SANDBOX_CMD:+-c "$$SANDBOX_CMD"}

bench: tools
	ROUNDS='$(ROUNDS)' $(DEV)/python -m tools.bench $(ONLY)

manifests: tools
	$(DEV)/python -m tools.plain_install

# What a release publishes, in dist/. IMAGE is the repository that its chart and manifest name.
dist: tools
	$(DEV)/python -m tools.dist --image='$(IMAGE)' $(if $(TAG),--tag='$(TAG)')

# Uses your kubectl context. NAMESPACE's default is where we are installed, so it does not count here.
acceptance: tools
	@PATH="$$PATH:$(DEV)" $(DEV)/python -m tools.acceptance --image='$(IMAGE)' --claim='$(CLAIM)' \
		--namespace='$(if $(filter-out file,$(origin NAMESPACE)),$(NAMESPACE))' $(ARGS)

# Uses your docker, helm and kubectl context.
deploy:
	@PLATFORM='$(PLATFORM)' BASE='$(BASE)' sh tools/deploy.sh '$(IMAGE)' '$(NAMESPACE)' $(HELM_ARGS)
