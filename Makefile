# Every target sets up what it needs. Only make and Python 3.11 or newer must be installed.
#   make test ARGS="-k cli"    make bench ARGS="silero --rounds 5"    make demo PYTHON=python3.12

PYTHON ?= python3
DEVICE ?= cuda
VENV := .venv
# The peers and PyTorch are large, so they stay out of the environment for everyday work.
BENCH_VENV := .venv-bench
# The packages that depend on onnxruntime ask for older versions of what the benchmarks use.
PACKAGES_VENV := .venv-packages

.PHONY: demo test conformance lint bench agreement zoo packages gpu
# Two pips must not write to one environment at once.
.NOTPARALLEL:

demo: $(VENV)/demo.stamp
	$(VENV)/bin/python examples/demo.py

# Many tests start a process, which would compile plait again wherever Python is told to write no bytecode.
test: $(VENV)/dev.stamp
	$(VENV)/bin/python -m compileall -q src
	$(VENV)/bin/python -m pytest -n auto --dist worksteal $(ARGS)

# ONNX's own node tests, in two halves at once.
conformance: $(VENV)/dev.stamp
	printf '1/2 2/2' | xargs -n 1 -P 2 $(VENV)/bin/python tests/onnx_import/node_sweep.py --part

lint: $(VENV)/dev.stamp
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports

bench: $(BENCH_VENV)/bench.stamp
	@$(BENCH_VENV)/bin/python -m benchmarks $(ARGS)

agreement: $(BENCH_VENV)/bench.stamp
	@$(BENCH_VENV)/bin/python -m benchmarks.agreement $(ARGS)

zoo: $(BENCH_VENV)/bench.stamp
	@$(BENCH_VENV)/bin/python -m pip install --quiet --editable ".[zoo]"
	@$(BENCH_VENV)/bin/python -m benchmarks.zoo $(ARGS)

packages: $(PACKAGES_VENV)/packages.stamp
	@$(PACKAGES_VENV)/bin/python -m benchmarks.packages $(ARGS)

gpu: $(BENCH_VENV)/bench.stamp
	$(BENCH_VENV)/bin/python -m pip install --quiet --editable ".[cuda,dev]"
	PLAIT_TEST_DEVICE=$(DEVICE) PLAIT_TEST_ALL=1 $(BENCH_VENV)/bin/python -m pytest tests/cuda $(ARGS)
	$(BENCH_VENV)/bin/python -m benchmarks.gpu --device $(DEVICE)

$(VENV)/demo.stamp: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/python -m pip install --quiet --editable ".[demo]"
	@touch $@

$(VENV)/dev.stamp: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/python -m pip install --quiet --editable ".[demo,dev]"
	@touch $@

# With it, `make test` also compares layers, training and resizing with PyTorch.
$(VENV)/torch.stamp: $(VENV)/dev.stamp
	$(VENV)/bin/python -m pip install --quiet torch==2.13.0
	@touch $@

# OpenVINO comes without its dependencies, which are NumPy and a telemetry client.
$(BENCH_VENV)/bench.stamp: pyproject.toml | $(BENCH_VENV)/bin/pip
	$(BENCH_VENV)/bin/python -m pip install --quiet --editable ".[bench]"
	$(BENCH_VENV)/bin/python -m pip install --quiet --no-deps openvino
	@touch $@

$(PACKAGES_VENV)/packages.stamp: pyproject.toml benchmarks/packages/requirements.txt | $(PACKAGES_VENV)/bin/pip
	$(PACKAGES_VENV)/bin/python -m pip install --quiet --editable . --requirement benchmarks/packages/requirements.txt
	@touch $@

# pip is the last thing that venv writes, so an attempt that failed halfway is made again.
$(VENV)/bin/pip $(BENCH_VENV)/bin/pip $(PACKAGES_VENV)/bin/pip:
	@$(PYTHON) -c 'import sys; sys.exit(0 if sys.version_info >= (3, 11) else \
	"plait needs Python 3.11 or newer. Name one, as in: make PYTHON=python3.11")'
	$(PYTHON) -m venv $(@:/bin/pip=)
