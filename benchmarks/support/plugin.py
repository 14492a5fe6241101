"""Selects the benchmarks, and ends their run with one table of our figures beside the peers'."""

import pytest

from benchmarks.support.comparison import Comparison, Line, format_table
from benchmarks.support.results import machine

LINES = pytest.StashKey[dict[str, list[Line]]]()  # By benchmark.
_SECONDS, _LONG_SECONDS = 900, 6 * 3600  # The time limits of a benchmark, and of a long one.
_FIRST = ("test_kernel_methods", "test_scaling")  # The summary opens with the gain over the kernel QP's usual solvers.


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="with --benchmark-only, also run the long benchmarks")
    parser.addoption("--patience", type=float, help="the longest fit, in seconds, that a scaling study starts")


def pytest_configure(config):
    config.addinivalue_line("markers", "long: a benchmark that runs only with --long")
    config.stash[LINES] = {}


def pytest_collection_modifyitems(config, items):
    benchmarking = config.getoption("benchmark_only", False)

    def wanted(item):
        if "benchmark" not in getattr(item, "fixturenames", ()):
            return not benchmarking
        return benchmarking and (config.getoption("long") or not item.get_closest_marker("long"))

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)
    if benchmarking:
        items.sort(key=lambda item: _FIRST.index(item.path.stem) if item.path.stem in _FIRST else len(_FIRST))
    for item in items if benchmarking else ():
        item.add_marker(pytest.mark.timeout(_LONG_SECONDS if item.get_closest_marker("long") else _SECONDS))


@pytest.fixture
def compare(benchmark, request):
    return Comparison(benchmark, request.config.stash[LINES].setdefault(request.node.nodeid, []))


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if ran := {test: lines for test, lines in config.stash[LINES].items() if lines}:
        terminalreporter.section("fastsvdd beside its peers")
        terminalreporter.write_line(machine())
        terminalreporter.write_line(format_table([line for lines in ran.values() for line in lines]))
