VENV := .venv
CXX ?= c++
# The PyTorch of constraints.txt has wheels for these.
IS_SUPPORTED := -c 'import sys; sys.exit(not (3, 11) <= sys.version_info < (3, 15))' 2>/dev/null
# An environment keeps its Python until another is named.
PYTHON ?= $(shell $(VENV)/bin/python $(IS_SUPPORTED) && echo $(VENV)/bin/python || echo python3)
# Other tools read a PYTHON variable too, so only the command line's replaces a finished environment.
ifeq ($(origin PYTHON),environment)
KEEP_FINISHED := --keep-finished
ifneq ($(wildcard $(VENV)/.installed),)
PYTHON := $(if $(shell $(PYTHON) $(IS_SUPPORTED) && echo yes),$(PYTHON),$(VENV)/bin/python)
endif
endif
OUTER_PATH := $(PATH)
export PATH := $(abspath $(VENV))/bin:$(PATH)
# Ninja cannot use the job server of GNU Make before 4.4, and reports that as an error.
unexport MAKEFLAGS

PIP := $(VENV)/bin/python -m pip install --constraint constraints.txt
# Without isolation the build folder stays valid, so only changed kernels are compiled again.
EDITABLE := $(PIP) --no-build-isolation --config-settings build-dir=build/kernels --editable
CPP_SOURCES := $(shell find kernels tests -name '*.cpp' -o -name '*.h')

.PHONY: serve install test test-monitoring test-cluster test-engines test-forms test-cross test-arm test-x86 test-threads sanitize lint format clean always

serve: $(VENV)/.installed  ## make serve ARGS="--quantize int8"
	$(VENV)/bin/tokometer serve $(ARGS)

install: $(VENV)/.installed

# Tests spend a third of their time waiting for servers, so there is one worker more than two cores need.
# Under PYTHONDONTWRITEBYTECODE, each of those servers would compile the sources again.
test: $(VENV)/.dev
	$(VENV)/bin/python -m compileall -q server exporter kernels
	$(VENV)/bin/pytest --numprocesses 3 --dist loadfile --ignore tests/monitoring --ignore tests/cluster \
	  --ignore tests/engines $(ARGS)

test-monitoring: $(VENV)/.dev  ## needs prometheus, promtool, chromium, chromedriver, docker-compose, otel-tui and tmux
	$(VENV)/bin/pytest tests/monitoring

test-cluster: $(VENV)/.dev  ## needs prometheus
	$(VENV)/bin/pytest tests/cluster

test-engines: $(VENV)/.dev  ## needs llama-server; also tests ollama and vllm if they are on the path
	$(VENV)/bin/pytest tests/engines

test-forms: $(VENV)/.dev  ## compiles every form of the GPU's kernels, for many hours; it may be stopped and run again
	TRITON_INTERPRET=0 $(VENV)/bin/python -m tests.cuda.matrix $(ARGS)

test-cross: test-arm test-x86  ## on x86-64; needs qemu-user and g++-aarch64-linux-gnu

test-arm: $(VENV)/.tools
	cmake -S kernels -B build/arm -G Ninja -DCMAKE_BUILD_TYPE=Release -DCMAKE_SYSTEM_NAME=Linux \
	  -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_EXE_LINKER_FLAGS=-static
	cmake --build build/arm --target cross_check
	qemu-aarch64 -cpu neoverse-n1 build/arm/cross_check neon
	qemu-aarch64 -cpu cortex-a53 build/arm/cross_check portable

# It links the installed objects of every instruction set, so an old processor meets any that leak out.
test-x86: $(VENV)/.installed
	cmake --build build/kernels --target cross_check
	qemu-x86_64 -cpu Nehalem,+avx,+avx2,+fma,+f16c,+xsave build/kernels/cross_check avx2
	qemu-x86_64 -cpu Nehalem build/kernels/cross_check portable

# ThreadSanitizer cannot map its shadow memory under the widest address randomisation.
test-threads: $(VENV)/.tools
	cmake -S kernels -B build/threads -G Ninja -DSANITIZE=thread -DINSTRUCTION_SETS=portable
	cmake --build build/threads --target race_check
	$(shell setarch -R true 2>/dev/null && echo setarch -R) build/threads/race_check

# -S keeps the editable install from shadowing the sanitised one. Python itself leaks by design.
sanitize: $(VENV)/.dev
	$(PIP) --quiet --no-build-isolation --no-deps --upgrade --target build/sanitized \
	  --config-settings build-dir=build/sanitize --config-settings cmake.define.SANITIZE=address,undefined .
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	  ASAN_OPTIONS=detect_leaks=0 PYTHONPATH=build/sanitized:$$(echo $(VENV)/lib/*/site-packages) \
	  $(VENV)/bin/python -S -m pytest --quiet --capture=sys tests/kernels

lint: $(VENV)/.dev
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports --no-cache
	$(VENV)/bin/python -m tests.lint.imports tokometer tokometer_exporter tokometer_kernels grafana
	$(VENV)/bin/clang-format --dry-run --Werror $(CPP_SOURCES)

format: $(VENV)/.dev
	$(VENV)/bin/ruff format .
	$(VENV)/bin/clang-format -i $(CPP_SOURCES)

clean:
	rm -rf $(VENV) build

$(VENV)/.python: export PATH := $(OUTER_PATH)
$(VENV)/.python: always
	@$(PYTHON) $(IS_SUPPORTED) || { \
	  echo "Tokometer needs Python 3.11 to 3.14, for which its PyTorch has wheels, and '$(PYTHON)' is not one of them." \
	    "Install one, and name it: make PYTHON=python3.14" >&2; exit 1; }
	@$(PYTHON) -m install.environment $(VENV) --compiler '$(CXX)' --stale build/kernels build/sanitize build/sanitized \
	  $(KEEP_FINISHED)

$(VENV)/.tools: $(VENV)/.python constraints.txt
	$(PIP) --quiet 'pip>=24' scikit-build-core nanobind cmake ninja
	@touch $@

# make TORCH_BACKEND=cpu, or cuda, overrules the choice by the machine, and is remembered.
$(VENV)/.torch: $(VENV)/.tools always
	@$(VENV)/bin/python -m install.pytorch $(TORCH_BACKEND) --stamp $@

$(VENV)/.installed: $(VENV)/.tools $(VENV)/.torch pyproject.toml kernels/CMakeLists.txt $(filter kernels/%,$(CPP_SOURCES))
	$(EDITABLE) .
	@touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(EDITABLE) '.[dev,ray]' --quiet
	@touch $@
