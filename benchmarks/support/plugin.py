"""Selects the benchmarks, and ends their run with one table of our figures beside the peers'."""

from dataclasses import asdict

import pytest

from benchmarks.support.comparison import Comparison, Line, format_table
from benchmarks.support.results import record, recorded

LINES = pytest.StashKey[dict[str, list[Line]]]()  # By benchmark.
_SECONDS, _LONG_SECONDS = 900, 6 * 3600  # The time limits of a benchmark, and of a long one.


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
    for item in items if benchmarking else ():
        item.add_marker(pytest.mark.timeout(_LONG_SECONDS if item.get_closest_marker("long") else _SECONDS))


@pytest.fixture
def compare(benchmark, request):
    return Comparison(benchmark, request.config.stash[LINES].setdefault(request.node.nodeid, []))


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    if ran := {test: lines for test, lines in config.stash[LINES].items() if lines}:
        # A partial run replaces only its own lines.
        record("lines", (recorded("lines") or {}) | {test: list(map(asdict, lines)) for test, lines in ran.items()})
        terminalreporter.section("fastsvdd beside its peers")
        terminalreporter.write_line(format_table([line for lines in ran.values() for line in lines]))
