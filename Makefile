PYTHON ?= python3
# Real JPEGs for the benchmark, beside the one it generates.
PHOTOS ?= $(wildcard ../shared/corpus/photos)

VENV := .venv
BIN := $(VENV)/bin
PIP_INSTALL := python -W ignore -m pip install --quiet --disable-pip-version-check
PIP := $(BIN)/$(PIP_INSTALL)
ROOTS := protos:contract:preprocessing:server:client
NATIVE := $(wildcard preprocessing/native/*)
# Stubs refuse a runtime older than their generator, so it is pinned to the oldest runtime allowed.
GENERATOR := $(VENV)/stub-generator
PROTOC = $(GENERATOR)/bin/python -m grpc_tools.protoc -Iprotos \
	--python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1) protos/patchwire/v1/*.proto
# torchvision and torchcodec need the full build of torch, which takes 6 GB.
PEERS := $(VENV)/benchmark-peers

.PHONY: demo test lint benchmark benchmark-images benchmark-videos stubs install clean

demo: install
	@$(BIN)/python examples/demo.py $(if $(FILE),"$(FILE)")

test: lint
	$(BIN)/python -m pytest $(PYTEST_ARGS)

lint: install $(VENV)/.test $(GENERATOR)/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=$(ROOTS) $(BIN)/lint-imports --no-logo
	$(CC) -std=c11 -O3 -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Werror -shared -fPIC \
		-isystem "$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
		$(if $(filter Darwin,$(shell uname)),-undefined dynamic_lookup) \
		$(filter %.c,$(NATIVE)) -o $(VENV)/warnings-check.so
	@rm -rf $(GENERATOR)/out && mkdir $(GENERATOR)/out && $(call PROTOC,$(GENERATOR)/out)
	@diff -rq -x '*.proto' -x '__*' protos/patchwire $(GENERATOR)/out/patchwire \
		|| { echo "The committed stubs are out of date: run make stubs"; exit 1; }

benchmark: benchmark-images benchmark-videos

benchmark-images: install $(PEERS)/.installed
	$(PEERS)/bin/python -m benchmarks.images $(if $(PHOTOS),--photos "$(PHOTOS)") $(BENCHMARK_ARGS)

benchmark-videos: install $(PEERS)/.installed
	@command -v ffmpeg >/dev/null || { echo "torchcodec needs FFmpeg's libraries: apt-get install ffmpeg"; exit 1; }
	$(PEERS)/bin/python -m benchmarks.videos $(BENCHMARK_ARGS)
	$(PEERS)/bin/python -m benchmarks.memory

stubs: $(GENERATOR)/.installed
	$(call PROTOC,protos)

install: $(VENV)/.installed
	@scripts/install-turbojpeg $(BIN)/python

clean:
	rm -rf $(VENV) build dist demo-output *.egg-info preprocessing/patchwire/preprocessing/_kernels/*.so

$(VENV)/.created:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "patchwire needs Python 3.11 or later: pass PYTHON=python3.11 to make")'
	$(PYTHON) -m venv $(VENV)
	$(PIP) 'pip>=25.1'
	@touch $@

$(VENV)/.installed: $(VENV)/.created pyproject.toml setup.py $(NATIVE)
	$(PIP) --editable '.[server]'
	@touch $@

$(VENV)/.test: $(VENV)/.created pyproject.toml
	$(PIP) --group test
	@touch $@

$(PEERS)/.installed: $(VENV)/.created pyproject.toml
	$(BIN)/python -m venv $(PEERS)
	$(PEERS)/bin/$(PIP_INSTALL) 'pip>=25.1'
	$(PEERS)/bin/$(PIP_INSTALL) --editable '.[server]' --group benchmark
	@touch $@

$(GENERATOR)/.installed: $(VENV)/.created
	$(BIN)/python -m venv $(GENERATOR)
	$(GENERATOR)/bin/$(PIP_INSTALL) grpcio-tools==1.71.2
	@touch $@
