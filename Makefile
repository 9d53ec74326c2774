# Each target sets up what it needs in .venv, from the versions in constraints.txt.
PYTHON ?= python3
CONDA ?= micromamba
VERBS_UCX ?= .tools/ucx
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --disable-pip-version-check --constraint constraints.txt
export PATH := $(CURDIR)/.tools/bin:$(PATH)

.PHONY: demo test pytest lint test-gpu test-rdma test-engines test-vllm test-vllm-oldest test-sglang chaos simulate
.PHONY: test-frameworks test-trl test-verl

demo: .venv/demo-ready
	$(BIN)/rl-bridge demo $(ARGS)

# Side by side, so that mypy's first run uses the time that the tests spend waiting.
test: .venv/test-ready
	$(MAKE) --jobs=2 --keep-going --no-print-directory lint pytest

# Hundreds of processes start, and each would compile the source again.
pytest: export PYTHONDONTWRITEBYTECODE :=
pytest: .venv/test-ready
	.ci/install-etcd
	$(BIN)/pytest -m "not gpu" -n 3 --dist worksteal -q $(ARGS)

lint: .venv/test-ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	nice -n 19 $(BIN)/mypy
	$(BIN)/lint-imports

# Uses $(PYTHON) as it is, since a GPU machine has its own torch and may have no network.
test-gpu:
	PYTHON=$(PYTHON) tests/gpu/run.sh

# In an emulated guest with a Soft-RoCE device. tests/rdma/guest says which Debian packages it needs.
test-rdma: .venv/test-ready $(VERBS_UCX)/lib/libucp.so
	tests/rdma/guest tests/rdma/run $(BIN)/pytest $(abspath $(VERBS_UCX)) "$$($(BIN)/python -m tests.rdma.model)"

# The UCX that pip installs has no verbs. To use one that is installed already, pass its prefix.
$(VERBS_UCX)/lib/libucp.so:
	$(CONDA) create --yes --quiet --prefix $(abspath $(VERBS_UCX)) --channel conda-forge ucx=1.22

test-engines: test-vllm test-vllm-oldest test-sglang

test-vllm test-vllm-oldest test-sglang: test-%: .venv-%/ready
	tests/engines/run.sh .venv-$*/bin/pytest tests/engines --timeout 900 -q $(ARGS)

test-frameworks: test-trl test-verl

test-trl test-verl: test-%: .venv-%/ready
	PATH=$(CURDIR)/.venv-$*/bin:$$PATH tests/engines/run.sh pytest tests/frameworks/test_$*.py --timeout 900 -q $(ARGS)

chaos: .venv/test-ready
	.ci/install-etcd
	$(BIN)/python -m tests.chaos --faults 600 $(ARGS)

simulate: .venv/test-ready
	$(BIN)/python -m tests.simulation --schedules 10000 $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/demo-ready: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable ".[models]"
	touch $@

.venv/test-ready: pyproject.toml constraints.txt | $(BIN)/pip
	$(INSTALL) --editable ".[test]"
	touch $@

# An engine or a framework brings its own torch, so it cannot share .venv or constraints.txt.
.venv-%/ready: pyproject.toml tests/engines/install.py
	$(PYTHON) -m venv .venv-$*
	.venv-$*/bin/python tests/engines/install.py $*
	touch $@
