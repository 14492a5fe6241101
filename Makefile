# Each target sets up what it needs in .venv. They need Python 3.11 or later, make and a C++20 compiler.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/python -m pip install --quiet --constraint constraints.txt
NATIVE_SOURCES := CMakeLists.txt $(shell find csrc)

.PHONY: demo test bench lint format clean

demo: .venv/package.stamp
	$(BIN)/python examples/demo.py

test: .venv/tools.stamp
	$(BIN)/pytest $(ARGS)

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

.venv/package.stamp: $(NATIVE_SOURCES) pyproject.toml constraints.txt | $(BIN)/python
	$(INSTALL) --editable .
	touch $@

# The extras are read from pyproject.toml, so that installing them does not compile the package again.
.venv/tools.stamp: .venv/package.stamp
	$(BIN)/python -c "import tomllib; extras = tomllib.load(open('pyproject.toml', 'rb'))['project']['optional-dependencies']; print(*sum(extras.values(), []), sep='\n')" > .venv/extras.txt
	$(INSTALL) --requirement .venv/extras.txt
	touch $@
