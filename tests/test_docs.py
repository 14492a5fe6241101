"""The examples and the docs' Python blocks run, and the docs' links lead somewhere."""

import re
import runpy
import sys

import pytest

from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)  # A block marked `py` is a fragment.

pytestmark = pytest.mark.heavy


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib").use("agg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example"])


@pytest.mark.parametrize("page", [page for page in PAGES if BLOCK.search(page.read_text())], ids=lambda page: page.name)
def test_a_pages_code_runs(page):
    pytest.importorskip("onnxruntime")
    exec("\n".join(BLOCK.findall(page.read_text())), {"__name__": "page"})


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("demo", r"soft-boundary +9\d\.\d"),
        ("images", r"good parts flagged: \d%\nscratched parts flagged: 100%"),
        ("sensor_series", "2025-04-16"),
        ("own_loop", r"AUC: 0\.[89]"),
    ],
)
def test_an_example_detects(name, shown, capsys):
    runpy.run_path(ROOT / "examples" / f"{name}.py")
    assert re.search(shown, capsys.readouterr().out)


def test_links_and_mentions_of_pages_lead_somewhere():
    for page in PAGES:
        assert all((page.parent / link).exists() for link in re.findall(r"\]\(([\w./-]+)[)#]", page.read_text())), page
    for source in [*ROOT.glob("fastsvdd/**/*.py"), *ROOT.glob("benchmarks/*.py")]:
        assert all((ROOT / name).exists() for name in re.findall(r"docs/[\w-]+\.md", source.read_text())), source
