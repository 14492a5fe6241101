# Each target sets up what it needs in .venv. They need Python 3.11 or later, make and a C++20 compiler.
SHELL := bash -o pipefail
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --constraint constraints.txt
NATIVE_SOURCES := CMakeLists.txt $(shell find csrc)

# The CUDA code takes longer to compile than all the rest, so it is built only for the GPUs that this machine has.
ifeq ($(shell nvidia-smi --list-gpus 2> /dev/null | grep ^GPU),)
export FASTSVDD_CUDA ?= OFF
else
export CMAKE_CUDA_ARCHITECTURES ?= native
endif

.PHONY: demo test bench lint format clean

demo: .venv/package.stamp
	$(BIN)/python examples/demo.py

# There is a process for each core, so idle threads must sleep and not spin. The tests start dozens more, which would
# each compile the package again if no bytecode were kept.
test: .venv/tools.stamp
	OMP_WAIT_POLICY=passive OPENBLAS_NUM_THREADS=1 PYTHONDONTWRITEBYTECODE= \
	  $(BIN)/pytest --numprocesses auto --dist worksteal $(ARGS)

bench: .venv/tools.stamp
	$(BIN)/pytest --benchmark-only $(ARGS)

C_SOURCES = $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

lint: .venv/tools.stamp
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(C_SOURCES)

format: .venv/tools.stamp
	$(BIN)/ruff check --fix .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(C_SOURCES)

clean:
	rm -rf .venv build dist fastsvdd/*.so

$(BIN)/python:
	$(PYTHON) -m venv .venv

# The requirements are read from pyproject.toml, so that installing them neither waits for the compiler nor runs it again.
PROJECT := import tomllib; project = tomllib.load(open('pyproject.toml', 'rb'))['project']
PROGRESS := /\] (Building|Linking)/ { print; fflush() }

.venv/package.stamp: $(NATIVE_SOURCES) pyproject.toml constraints.txt | $(BIN)/python
	@$(BIN)/python -c "$(PROJECT); print(*project['dependencies'], sep='\n')" > .venv/dependencies.txt
	@echo "Compiling fastsvdd, and meanwhile installing torch and its other dependencies into .venv"
	@$(INSTALL) --quiet --requirement .venv/dependencies.txt & \
	  $(INSTALL) --verbose --no-deps --editable . 2>&1 | tee .venv/build.log | awk '$(PROGRESS)'; compiled=$$?; \
	  ((compiled == 0)) || cat .venv/build.log; \
	  echo "Waiting for the dependencies"; wait $$! && exit $$compiled
	@touch $@

.venv/tools.stamp: .venv/package.stamp
	@$(BIN)/python -c "$(PROJECT); print(*sum(project['optional-dependencies'].values(), []), sep='\n')" > .venv/extras.txt
	$(INSTALL) --quiet --requirement .venv/extras.txt
	@touch $@
