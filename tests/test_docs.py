"""The examples and the docs' Python blocks and commands run, and the docs' links lead somewhere."""

import io
import re
import runpy
import shlex
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from fastsvdd.cli import main
from tests.photographs import part, write_folder
from tests.support import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)  # A block marked `py` is a fragment.
COMMAND = re.compile(r"^(?:cat (\S+) \| )?fastsvdd (.*)$", re.MULTILINE)

pytestmark = pytest.mark.heavy


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    pytest.importorskip("matplotlib").use("agg")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["example"])


@pytest.mark.parametrize(
    "page", [page for page in PAGES if BLOCK.search(page.read_text("utf-8"))], ids=lambda page: page.name
)
def test_a_pages_code_runs(page):
    pytest.importorskip("onnxruntime")
    code = "\n".join(BLOCK.findall(page.read_text("utf-8")))
    make_photographs(code)
    for name in re.findall(r'"(sentence-transformers/.*)"', code):
        try:
            pytest.importorskip("transformers").AutoConfig.from_pretrained(name)
        except OSError:
            pytest.skip(f"needs {name} from Hugging Face")
    exec(code, {"__name__": "page"})


def make_photographs(text):
    if "good/" in text:
        pytest.importorskip("transformers")
        write_folder(Path("good"), [part(seed) for seed in range(19)])
        write_folder(Path("today"), [part(19, spot=(60, 16, 76, 32))])


def make_input(path, seed):
    """Writes what a documented command reads: a table, or a folder of them."""
    from tests.command_line import readings

    for at, file in enumerate([path] if path.suffix else [path / f"{name}.csv" for name in "abcdef"]):
        file.parent.mkdir(exist_ok=True)
        readings(400, 10 * seed + at).rename(columns={"mode": "payment"}).to_csv(file, index=False)


@pytest.mark.parametrize(
    "page", [page for page in PAGES if COMMAND.search(page.read_text("utf-8"))], ids=lambda page: page.name
)
def test_a_pages_commands_run(page, tmp_path, monkeypatch, capfd):
    make_photographs(page.read_text("utf-8"))
    for seed, (piped, line) in enumerate(COMMAND.findall(page.read_text("utf-8"))):
        words = shlex.split(line, comments=True)
        outputs = {word for option, word in pairwise(words) if option in ("-o", "--plot", "--maps")}
        for word in {*words, piped} - outputs:
            if word.endswith((".csv", "/")) and not (tmp_path / word).exists():
                make_input(tmp_path / word, seed)
        if piped:
            monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO((tmp_path / piped).read_bytes())))
        assert main(words) == 0, capfd.readouterr().err
        assert all((tmp_path / output).exists() for output in outputs)
        assert outputs or capfd.readouterr().out


@pytest.mark.parametrize(
    ("name", "shown"),
    [
        ("demo", r"soft-boundary +9\d\.\d"),
        ("defects", r"good: \[\]\nscratched: \[Defect\(left=(39|4[012])\d, top=1[4-7]\d"),
        ("images", r"good parts flagged: \d%\nscratched parts flagged: 100%"),
        ("sensor_series", r"anomaly +pump-2 +2025-01-24.*: pressure"),
        ("pager", r"20:00:00 web2 anomaly cpu opened"),
        ("own_loop", r"AUC: 0\.[89]"),
    ],
)
def test_an_example_detects(name, shown, capsys):
    if name == "defects":
        pytest.importorskip("transformers")
    runpy.run_path(ROOT / "examples" / f"{name}.py")
    assert re.search(shown, capsys.readouterr().out)


def test_links_and_mentions_of_pages_lead_somewhere():
    for page in PAGES:
        assert all(
            (page.parent / link).exists() for link in re.findall(r"\]\(([\w./-]+)[)#]", page.read_text("utf-8"))
        ), page
    for source in [*ROOT.glob("fastsvdd/**/*.py"), *ROOT.glob("benchmarks/**/*.py")]:
        assert all((ROOT / name).exists() for name in re.findall(r"docs/[\w-]+\.md", source.read_text("utf-8"))), source
