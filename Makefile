# Every target sets up what it needs in .venv.
PYTHON ?= python3
TORCH := torch==2.13.0
NIXL := nixl==1.5.2 nixl-cu12==1.5.2
# A peer in the benchmarks, without the packages that only its cluster manager needs.
DLROVER := dlrover==0.6.1 deprecated wrapt nvidia-ml-py
VLLM := vllm==0.35.0
# The simulated GPU is compiled against the cuda.h in this package.
CUDA_HEADERS := nvidia-cuda-runtime==13.0.96
# Newer generators write code that the oldest supported protobuf and grpcio refuse to import.
GENERATOR := grpcio-tools==1.63.2
BIN := .venv/bin
PROTOC := .venv-protoc/bin/python -m grpc_tools.protoc -Iprotos spaces_protos/spaces.proto

WORKERS := 2
PYTEST = $(BIN)/python -m pytest --numprocesses $(WORKERS) --dist loadfile --no-loadscope-reorder
SLOW := slow or download
SIMGPU := SIMGPU_BUILD=$(CURDIR)/.venv/simgpu PYTHONPATH=$(CURDIR)/tests/simgpu/site

.PHONY: demo test test-slow test-all test-nixl sweep test-frameworks frameworks test-vllm simgpu test-simgpu test-gpu lint bench chart protos check-waits check-protos check-install check-versions

demo: .venv/run
	$(BIN)/spaces demo

# With neither the Hub nor its cache, a test that lacks its `download` mark fails.
# The quick tests mostly wait for timeouts and other processes, so two cores carry three workers.
test: WORKERS := 3
test: .venv/test
	HF_HUB_OFFLINE=1 HF_HUB_CACHE=$(CURDIR)/.venv/no-models $(PYTEST) -m 'not ($(SLOW) or gpu or simgpu)'

test-slow: .venv/test
	$(PYTEST) -m '($(SLOW)) and not gpu'

test-all: .venv/test
	$(PYTEST)

# NIXL listens on every interface, so it gets a network namespace that has only loopback.
test-nixl: .venv/nixl
	TEST_NIXL=1 UCX_TLS=tcp $(BIN)/python -m benchmarks.hosts $(PYTEST) -k nixl

# Other libraries import these frameworks on sight, so each has a folder outside the environment.
FRAMEWORKS := $(patsubst tests/frameworks/%/requirements.txt,%,$(wildcard tests/frameworks/*/requirements.txt))

frameworks: $(FRAMEWORKS:%=.venv/frameworks/%/ready)

test-frameworks: $(FRAMEWORKS:%=test-framework-%)

# One of Megatron's tests moves a run to DeepSpeed and back.
test-framework-megatron: | .venv/frameworks/deepspeed/ready

test-framework-%: .venv/frameworks/%/ready
	HF_HUB_OFFLINE=1 PYTHONPATH=$(CURDIR)/$(<D) $(BIN)/python -m pytest tests/frameworks/$*

# SGLang's folder goes on top of vLLM's environment, which has most of what it imports.
test-framework-sglang bench-sglang: private BIN := .venv-vllm/bin
test-framework-sglang bench-sglang: .venv-vllm/ready

sweep: .venv/test
	HF_HUB_OFFLINE=1 $(BIN)/python -m tests.architectures.sweep

test-vllm: .venv-vllm/ready .venv/frameworks/sglang/ready
	.venv-vllm/bin/python -m pytest --numprocesses 2 --dist loadfile tests/vllm/test_*.py

simgpu: .venv/cuda-headers
	$(MAKE) --silent --jobs 2 -C tests/simgpu BUILD=$(CURDIR)/.venv/simgpu \
	  PACKAGES=$$($(BIN)/python -c 'import sysconfig; print(sysconfig.get_path("platlib"))')

# NIXL moves GPU memory through the real driver, so its GPU tests are left out.
test-simgpu: simgpu
	$(SIMGPU) $(PYTEST) -m '(gpu or simgpu) and not nixl'

# Run this after a change to code that waits for a device.
check-waits: simgpu
	$(SIMGPU) $(BIN)/python tests/simgpu/mutations.py

# torch's build for CUDA must be there already, so this runs in the environment that PYTHON is in.
test-gpu: export PYTHONPATH := $(CURDIR):$(CURDIR)/core:$(CURDIR)/protos:$(CURDIR)/server:$(CURDIR)/client:$(PYTHONPATH)
test-gpu:
	$(PYTHON) -c 'import torch; assert torch.cuda.is_available(), "torch sees no GPU"'
	$(PYTHON) -m pytest -m gpu
	$(PYTHON) -m benchmarks cuda

bench: .venv/nixl .venv/peers
	$(BIN)/python -m benchmarks

bench-%: .venv/frameworks/%/ready
	PYTHONPATH=$(CURDIR)/$(<D) $(BIN)/python -m benchmarks $*

chart: .venv/chart
	$(BIN)/python -m benchmarks.chart

lint: .venv/lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

protos: .venv-protoc/ready
	$(PROTOC) --python_out=protos --pyi_out=protos

check-protos: .venv-protoc/ready
	out=$$(mktemp -d) && trap 'rm -r $$out' EXIT && \
	$(PROTOC) --python_out=$$out --pyi_out=$$out && \
	for file in $$out/spaces_protos/*; do diff -u protos/spaces_protos/$${file##*/} $$file || exit 1; done

check-install:
	PYTHON=$(PYTHON) TORCH=$(TORCH) bash .ci/check-install

check-versions:
	bash .ci/check-versions

.venv/run: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(TORCH) --editable .
	touch $@

.venv/test .venv/lint .venv/chart: .venv/run
	$(BIN)/pip install --quiet $(TORCH) --editable '.[$(@F)]'
	touch $@

# The extra would add the build for a second release of CUDA.
.venv/nixl: .venv/test
	$(BIN)/pip install --quiet --no-deps $(NIXL)
	touch $@

# DeepSpeed comes as source, and its build imports torch.
.venv/frameworks/%/ready: tests/frameworks/%/requirements.txt .venv/test
	rm -rf $(@D)
	DS_ACCELERATOR=cpu DS_BUILD_OPS=0 $(BIN)/pip install --quiet --no-deps --no-build-isolation --target $(@D) -r $<
	touch $@

# The tests import few of SGLang's modules, so none is compiled ahead.
.venv/frameworks/sglang/ready: tests/frameworks/sglang/requirements.txt .venv/test
	rm -rf $(@D)
	.venv/bin/pip install --quiet --no-deps --no-compile --target $(@D) -r $<
	touch $@

.venv/peers: .venv/test
	$(BIN)/pip install --quiet --no-deps $(DLROVER)
	touch $@

.venv/cuda-headers: .venv/test
	$(BIN)/pip install --quiet --no-deps $(CUDA_HEADERS)
	touch $@

# vLLM's release is built for CUDA. It is installed without the gigabytes that only a GPU needs.
.venv-vllm/ready: pyproject.toml tests/vllm/dependencies.py
	$(PYTHON) -m venv .venv-vllm
	.venv-vllm/bin/pip install --quiet $(TORCH) --editable '.[harness]'
	.venv-vllm/bin/pip install --quiet --no-deps $(VLLM)
	.venv-vllm/bin/python tests/vllm/dependencies.py $(TORCH) accelerate==1.16.0 peft==0.22.0 trl==1.21.0
	touch $@

.venv-protoc/ready:
	$(PYTHON) -m venv .venv-protoc
	.venv-protoc/bin/pip install --quiet $(GENERATOR) 'setuptools<81'
	touch $@
