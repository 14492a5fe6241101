"""A pytest plugin for machines that lack some packages: `pytest -p tests.missing_packages`.

A file or a test that fails for want of a package is skipped, with that package as the reason. Ordinary runs do not use
this, so that there a missing package is an error.
"""

import re
import sys
from importlib.util import find_spec
from unittest.mock import MagicMock

import pytest

ESSENTIAL = {"benchmarks", "fastsvdd", "numpy", "scipy", "sklearn", "tests", "torch"}

# The files that test the operators also hold a few property tests, and only those should be skipped.
if find_spec("hypothesis") is None:
    stand_in = MagicMock(given=lambda *_, **__: pytest.mark.skip(reason="needs hypothesis"))
    stand_in.settings.return_value = stand_in.example.return_value = lambda test: test
    sys.modules.update({f"hypothesis{part}": stand_in for part in ("", ".strategies", ".extra", ".extra.numpy")})
    sys.modules["hypothesis.strategies"] = stand_in.strategies


def skip_if_a_package_is_missing(report):
    """The failure's text is searched, so that a package which a child process missed counts too."""
    names = re.findall(r"No module named '(\w+)", report.longreprtext) if report.failed else []
    if missing := [name for name in names if name not in ESSENTIAL and find_spec(name) is None]:
        report.outcome, report.longrepr = "skipped", (report.fspath, 1, f"Skipped: needs {missing[0]}")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed:  # pytest leaves a module that it could not finish where the next importer would find it.
        sys.modules.pop(".".join(collector.path.relative_to(collector.config.rootpath).with_suffix("").parts), None)
    return skip_if_a_package_is_missing(report)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    return skip_if_a_package_is_missing((yield))
