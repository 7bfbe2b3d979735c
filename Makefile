PYTHON ?= python3
CXX ?= c++
VENV := .venv
export PATH := $(CURDIR)/$(VENV)/bin:$(PATH)
# Ninja cannot use the job server of GNU Make before 4.4, and reports that as an error.
unexport MAKEFLAGS

PIP := $(VENV)/bin/python -m pip install --constraint constraints.txt
# Without isolation the build folder stays valid, so only changed kernels are compiled again.
EDITABLE := $(PIP) --no-build-isolation --config-settings build-dir=build/kernels --editable
CPP_SOURCES := $(shell find kernels tests -name '*.cpp' -o -name '*.h')

.PHONY: serve test test-monitoring test-cluster test-engines test-cross test-arm test-x86 test-threads sanitize lint format clean

serve: $(VENV)/.installed  ## make serve ARGS="--quantize int8"
	$(VENV)/bin/tokometer serve $(ARGS)

test: $(VENV)/.dev
	$(VENV)/bin/pytest --numprocesses 2 --dist loadfile --ignore tests/monitoring --ignore tests/cluster \
	  --ignore tests/engines $(ARGS)

test-monitoring: $(VENV)/.dev  ## needs prometheus, promtool, chromium, chromedriver, docker-compose, otel-tui and tmux
	$(VENV)/bin/pytest tests/monitoring

test-cluster: $(VENV)/.dev  ## needs prometheus
	$(VENV)/bin/pytest tests/cluster

test-engines: $(VENV)/.dev  ## needs llama-server; also tests ollama and vllm if they are on the path
	$(VENV)/bin/pytest tests/engines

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

$(VENV)/.tools: constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
	  echo "Tokometer needs Python 3.11 or later, and '$(PYTHON)' is not. Install it, then: make PYTHON=python3.11"; exit 1; }
	@echo '#include <latch>' | $(CXX) -std=c++20 -fsyntax-only -x c++ - 2>/dev/null || { \
	  echo "Tokometer needs a C++20 compiler. Install g++ 11 or later (apt install g++, dnf install gcc-c++)."; exit 1; }
	@$(PYTHON) -c 'import ensurepip, os, sys, sysconfig; sys.exit(not os.path.exists(sysconfig.get_path("include") + "/Python.h"))' 2>/dev/null || { \
	  echo "Tokometer needs Python's venv module and headers (apt install python3-venv python3-dev, dnf install python3-devel)."; exit 1; }
	test -d $(VENV) || $(PYTHON) -m venv $(VENV)
	$(PIP) --quiet 'pip>=24' scikit-build-core nanobind cmake ninja
	@touch $@

$(VENV)/.installed: $(VENV)/.tools pyproject.toml kernels/CMakeLists.txt $(filter kernels/%,$(CPP_SOURCES))
	$(EDITABLE) .
	@touch $@

$(VENV)/.dev: $(VENV)/.installed
	$(EDITABLE) '.[dev,ray]' --quiet
	@touch $@
