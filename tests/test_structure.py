"""Imports point one way, and scoring needs none of the slow libraries."""

import ast
import graphlib
import json
import re

import numpy as np
import pytest

import fastsvdd
from tests.command_line import WEEK
from tests.saved_models.write import inputs
from tests.support import ROOT, gaussian, run_python

FLOORS = ["runtime", "ops", "nn", "data", "core", "methods", "plot", "cli", "__main__"]
SLOW = {"torch", "sklearn", "scipy", "pandas"}


def imports_by_module():
    """The package's modules that each one imports, wherever in it the import stands."""
    paths = {path.relative_to(ROOT).with_suffix("").parts: path for path in (ROOT / "fastsvdd").rglob("*.py")}
    paths = {".".join(parts).removesuffix(".__init__"): path for parts, path in paths.items()}
    del paths["fastsvdd"]  # It only names what is public, and imports each name when it is first used.

    def imported(node):
        if isinstance(node, ast.ImportFrom):
            names = (f"{node.module}.{alias.name}" for alias in node.names)
            return [name if name in paths else node.module for name in names]
        return [alias.name for alias in node.names] if isinstance(node, ast.Import) else []

    return {
        module: {name for node in ast.walk(ast.parse(path.read_bytes())) for name in imported(node)} & paths.keys()
        for module, path in paths.items()
    }


def test_imports_point_only_to_lower_floors():
    def floor(module):
        return FLOORS.index(module.split(".")[1])

    arrows = [(module, name) for module, names in imports_by_module().items() for name in names]
    assert len(arrows) > 100
    assert [(module, name) for module, name in arrows if floor(name) > floor(module)] == []


def test_no_modules_import_each_other_in_a_circle():
    imports = imports_by_module()
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) == len(imports)


def test_the_architecture_page_has_the_floors_in_order_and_names_only_what_exists():
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    assert re.findall(r"^\| `(\w+)(?:/|\.py)` \|", page, re.MULTILINE) == FLOORS[-2::-1]
    paths = re.findall(r"`([\w/]+/[\w.]*)`", page)
    assert [path for path in paths if not (ROOT / path).exists() and not (ROOT / "fastsvdd" / path).exists()] == []


def imported_by(script):
    """Which of the slow libraries, and of pyarrow, a new process has imported after the script."""
    ending = f"\nimport sys; print(sorted({SLOW | {'pyarrow'}} & set(sys.modules)))"
    *printed, modules = run_python("-c", script + ending).splitlines()
    return printed, ast.literal_eval(modules)


@pytest.mark.heavy
def test_load_model_scores_arrays_as_load_does_without_any_slow_library(tmp_path):
    rows, names = (
        gaussian(400, 3),
        ["FastSVDD", "DeepSVDD", "KernelSVDD", "OneClassSVM", "KernelDensity", "SeriesDetector"],
    )
    np.save(tmp_path / "rows.npy", 2 * rows)
    expected = []
    for name in names:
        (model := getattr(fastsvdd, name)(false_alarm_rate=0.05).fit(rows)).save(tmp_path / name)
        answers = (getattr(model, method)(2 * rows) for method in ("anomaly_score", "is_anomaly", "p_value"))
        expected.append([model.threshold_, *(answer.tolist() for answer in answers)])
    printed, modules = imported_by(
        f"""import json, pathlib, numpy, fastsvdd
folder = pathlib.Path({str(tmp_path)!r})
rows = numpy.load(folder / "rows.npy")
for name in {names}:
    model = fastsvdd.load_model(folder / name)
    answers = model.anomaly_score(rows), model.is_anomaly(rows), model.p_value(rows)
    print(json.dumps([model.threshold_, *(answer.tolist() for answer in answers)]))
assert model.incidents(rows) and model.watch().update(rows)"""
    )
    assert (list(map(json.loads, printed)), modules) == (expected, [])


@pytest.mark.heavy
def test_released_models_of_tables_and_logs_need_no_slow_library(tmp_path):
    kinds, lines = ("table", "frame", "rows", "export", "log", "fleet"), []
    for kind in kinds:
        rows = inputs(kind, 1)
        np.savetxt(tmp_path / kind, rows, delimiter=",") if isinstance(rows, np.ndarray) else rows.to_csv(
            tmp_path / kind
        )
        paths = sorted((ROOT / "tests" / "saved_models").glob(f"*/*-{kind}.svdd"))
        lines += [["score", str(path), str(tmp_path / kind), "-o", str(tmp_path / "out.csv")] for path in paths]
    printed, modules = imported_by(f"from fastsvdd.cli import main\nprint([main(line) for line in {lines}])")
    assert (printed, modules) == ([str([0] * len(lines))], ["pyarrow"])


@pytest.mark.heavy
def test_the_commands_that_only_score_need_no_slow_library(run, tmp_path):
    WEEK.assign(mode=WEEK["mode"].mask(WEEK.index == 9, "stuck")).to_csv("week.csv", index=False)
    run("fit healthy.csv -o series --method series")
    lines = ["score model week.csv", "outliers week.csv --top 9", "incidents series week.csv", "info model", "info"]
    lines += ["score series week.csv", "info series", "calibrate model week.csv -o other"]
    printed, modules = imported_by(
        f"import os\nfrom fastsvdd.cli import main\nos.chdir({str(tmp_path)!r})\n"
        f"assert not any(main(line.split()) for line in {lines})"
    )
    assert any("oil pressure -400.0, expected about" in line for line in printed)
    assert set(modules) - ({"torch"} if fastsvdd.info()["cuda_compiled"] else set()) == {"pyarrow"}


@pytest.mark.heavy
def test_the_command_fits_its_default_method_without_scikit_learn(run, tmp_path):
    line = ["fit", str(tmp_path / "healthy.csv"), "-o", str(tmp_path / "other")]
    assert imported_by(f"from fastsvdd.cli import main\nassert not main({line})")[1] == ["pyarrow", "torch"]


@pytest.mark.parametrize("name", ["deep-images", "fast-sequences"])
def test_load_model_opens_the_other_models_too(name):
    path, rows = ROOT / "tests" / "saved_models" / "version_2" / f"{name}.svdd", inputs(name.split("-")[1], 1)
    assert np.array_equal(fastsvdd.load_model(path).anomaly_score(rows), fastsvdd.load(path).anomaly_score(rows))
