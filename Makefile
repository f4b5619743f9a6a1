# Each target does its own set-up, in .venv. `make PYTHON=python3.12 ...` picks the interpreter.
PYTHON ?= python3
BIN := $(CURDIR)/.venv/bin
READY := .venv/ready
GPU_READY := .venv/gpu-ready
HAS_GPU := $(shell nvidia-smi --list-gpus 2>/dev/null | grep -m 1 -o '^GPU')
PEERS := build/benchmarks/peers
export PATH := $(BIN):$(PATH)

# The versions that the project is developed and measured with. The package itself only bounds them.
PINS := torch==2.13.0 onnx==1.24.0 onnxruntime==1.32.0 onnxscript==0.7.2 transformers==5.27.1 diffusers==0.43.0 \
	openvino==2026.4.1 tritonclient==2.75.0 ruff==0.17.8 mypy==2.5.0
GPU_PIN := $(subst onnxruntime,onnxruntime-gpu,$(filter onnxruntime==%,$(PINS)))

.PHONY: demo test gpu-check test-models lint example stored-format bench sweep

$(READY): pyproject.toml Makefile
	test -x "$(BIN)/python" || $(PYTHON) -m venv .venv
	"$(BIN)/python" -m pip install --quiet --no-compile $(PINS) --editable ".[dev,examples]"
# pip would compile on one core, the libraries' own tests too. Like pip, pass over files that do not compile.
	-"$(BIN)/python" -m compileall -qq -j 0 -x '/tests/' .venv/lib
	touch $@

# onnxruntime-gpu has the same files as onnxruntime, so it is installed last.
$(GPU_READY): $(READY)
	"$(BIN)/python" -m pip install --quiet $(PINS) $(GPU_PIN) --editable ".[gpu]"
	"$(BIN)/python" -m pip install --quiet --force-reinstall --no-deps $(GPU_PIN)
	touch $@

demo: $(READY) $(if $(HAS_GPU),$(GPU_READY))
	"$(BIN)/aitune-triton" build examples/text_embedding/model.py --name embed --out build/model_repository

test: $(READY)
	"$(BIN)/pytest" --numprocesses 2 --dist loadgroup

# It installs nothing: it takes .venv's Python if there is one, or else yours. `make gpu-check PYTHON=...` names another.
gpu-check:
	$(PYTHON) -m tests.gpu $(FLAGS)

test-models: $(READY)
	"$(BIN)/pytest" -m models

example: $(READY)
	"$(BIN)/aitune-triton" build examples/tiny_text/model.py --name tiny_text --out model_repository \
		--backend onnxruntime --device cpu --no-perf --no-cache --report-dir build
	"$(BIN)/python" scripts/link_runtime.py

stored-format: $(READY)
	"$(BIN)/python" scripts/store_format.py

$(PEERS): benchmarks/peers.txt | $(READY)
	"$(BIN)/python" -m pip install --quiet --no-deps --upgrade --target $@ --requirement $<
	touch $@

bench: $(READY) $(PEERS)
	"$(BIN)/python" -m benchmarks.served
	"$(BIN)/python" -m benchmarks.generation
	"$(BIN)/python" -m benchmarks.generation.conversations
	"$(BIN)/python" -m benchmarks.engines

sweep: $(READY)
	"$(BIN)/python" -m benchmarks.sweep

lint: $(READY)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .
	"$(BIN)/mypy"
	"$(BIN)/lint-imports"
