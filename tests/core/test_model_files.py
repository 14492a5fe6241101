"""Saving and loading, the files of every released format, and damaged files."""

import errno
import json
import os
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch
from scipy import sparse

import fastsvdd
from fastsvdd.runtime import files
from tests.command_line import table
from tests.detectors import every_detector
from tests.saved_models.write import WATCHED_ROWS, export_text, incident_rows, inputs
from tests.support import ROOT, gaussian

SAVED = sorted((ROOT / "tests" / "saved_models").glob("*/*.svdd"))
every_saved_model = pytest.mark.parametrize("path", SAVED, ids=lambda path: f"{path.parent.name}/{path.stem}")
ROWS = gaussian(200, 3)


def fresh_rows(path):
    return inputs(path.stem.split("-")[1], 1)[:10]


pytestmark = pytest.mark.filterwarnings("ignore:X .* feature names")


@every_saved_model
def test_a_released_model_gives_its_recorded_scores(path):
    model, (threshold, *scores) = fastsvdd.load(path), np.loadtxt(path.with_suffix(".txt"))
    assert model.threshold_ == pytest.approx(threshold)
    tolerance = 0.1 if path.stem.startswith("defects") else 1e-3  # Its scores were recorded in bfloat16.
    np.testing.assert_allclose(model.anomaly_score(fresh_rows(path)), scores, rtol=tolerance, atol=1e-6)


@every_saved_model
def test_a_released_model_explains_and_saves_again_with_the_same_scores(path, tmp_path):
    model, rows = fastsvdd.load(path), fresh_rows(path)
    model.save(tmp_path / "model")
    assert np.array_equal(fastsvdd.load(tmp_path / "model").anomaly_score(rows), model.anomaly_score(rows))
    assert sum(shares.sum() for shares in model.explain(rows)) == pytest.approx(len(rows))


@pytest.mark.parametrize("name", ["stream-table", "fast-frame", "window-sequences", "stream-rows"])
def test_a_released_stream_goes_on(name):
    model = fastsvdd.load(next(path for path in SAVED if path.stem == name))
    before, rows = model.model_.scorer.stream, inputs(name.split("-")[1], 0)
    stream = model.partial_fit(rows).model_.scorer.stream
    assert stream.seen == before.seen + len(before.waiting) + len(rows)
    assert stream.sample.positions[-1] >= before.seen
    assert len(stream.sample.rows) >= len(before.sample.rows) + (not model.half_life)


@pytest.mark.parametrize(
    "path", [path for path in SAVED if path.stem == "series-fleet"], ids=lambda path: path.parent.name
)
def test_a_released_series_model_keeps_its_alarm_score_and_its_watch_goes_on(path):
    model, log, recorded = fastsvdd.load(path), inputs("fleet", 1), json.loads(path.with_suffix(".json").read_text())
    np.testing.assert_allclose(model.alarm_score(log), recorded["alarm_score"], rtol=1e-3, atol=1e-4)
    watch = model.watch(resume=path.with_suffix(".watch"))
    assert watch.rows_seen == WATCHED_ROWS
    assert watch.open_incidents
    assert incident_rows(watch.update(log[WATCHED_ROWS:]) + watch.close()) == recorded["later_incidents"]


@pytest.mark.parametrize(
    "path", [path for path in SAVED if path.stem == "command-export"], ids=lambda path: path.parent.name
)
def test_a_released_model_of_the_command_still_knows_its_units_and_decimal_commas(path, run):
    # Without the header and the other rows, only the model can say what "1.500" means.
    Path("one.csv").write_text(export_text(1).splitlines()[1].replace(" €", "") + "\n", encoding="utf-8")
    scored = table(run(["score", str(path), "one.csv"]))
    assert scored.anomaly_score[0] == pytest.approx(np.loadtxt(path.with_suffix(".txt"))[1], rel=1e-3)


def test_the_present_format_has_saved_models():
    assert f"version_{files.VERSION}" in {path.parent.name for path in SAVED}


@every_detector
def test_a_loaded_model_is_the_saved_one(make, tmp_path):
    model = make().fit(ROWS).calibrate(2 * ROWS, 0.2)
    model.save(tmp_path / "model")
    loaded = fastsvdd.load(tmp_path / "model")
    assert loaded.get_params() == model.get_params()
    assert {name for name in vars(loaded) if name[0] != "_"} == {name for name in vars(model) if name[0] != "_"}
    for method in ("anomaly_score", "is_anomaly", "p_value", "explain"):
        assert np.array_equal(getattr(loaded, method)(3 * ROWS), getattr(model, method)(3 * ROWS))


@pytest.mark.parametrize(
    ("kernel", "rows"), [("rbf", sparse.csr_array(ROWS * (ROWS > 1))), ("precomputed", ROWS @ ROWS.T)]
)
def test_sparse_and_precomputed_models_are_saved(kernel, rows, tmp_path):
    model = fastsvdd.OneClassSVM(kernel=kernel).fit(rows)
    model.save(tmp_path / "model")
    assert np.array_equal(fastsvdd.load(tmp_path / "model").decision_function(rows), model.decision_function(rows))


def test_foreign_and_newer_files_are_named(tmp_path):
    torch.save({"a": 1}, tmp_path / "pickled")
    safetensors.torch.save_file({"a": torch.ones(1)}, tmp_path / "weights")
    safetensors.torch.save_file({}, tmp_path / "newer", {"format": "fastsvdd", "version": "999"})
    for name, cause in (("pickled", "not a fastsvdd model"), ("weights", "not a fastsvdd model"), ("newer", "newer")):
        with pytest.raises(ValueError, match=cause):
            fastsvdd.load(tmp_path / name)


def test_a_full_disk_leaves_the_old_file(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / "model").write_text("old")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(OSError, match="No space left"):
        fastsvdd.load(SAVED[0]).save(tmp_path / "model")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("model", "old")]


@every_saved_model
def test_cut_or_changed_bytes_are_refused(path, tmp_path):
    whole, rng = path.read_bytes(), np.random.default_rng(0)
    for at in [0, 3, 7, *rng.integers(len(whole), size=40)]:
        for damaged in (whole[:at], whole[:at] + bytes([whole[at] ^ 0x41]) + whole[at + 1 :]):
            (tmp_path / "model").write_bytes(damaged)
            with pytest.raises(ValueError, match=r"damaged|not a fastsvdd model"):
                fastsvdd.load(tmp_path / "model")


def leaves(node):
    """Of weights that differ only in the number of their block, it yields those of the first."""
    kinds = {re.sub(r"\b(blocks|layers?)\.\d+", "block", key): key for key in sorted(node, reverse=True)}
    for key in kinds.values():
        yield from leaves(node[key]) if isinstance(node[key], dict) else [(node, key)]


@every_saved_model
def test_wrong_shapes_and_sizes_behind_a_right_checksum_are_errors(path, tmp_path, monkeypatch):
    """Whatever is wrong, the result is a ValueError or some score: no crash, no other error, no huge allocation."""
    monkeypatch.setattr(os, "fsync", lambda _: None)
    (version, state), rows, refused = files.read(path), fresh_rows(path), 0
    monkeypatch.setattr(files, "VERSION", version)
    for node, key in list(leaves(state)):
        value = node[key]
        array = isinstance(value, np.ndarray | torch.Tensor) and value.ndim
        for wrong in (value[:-1], value[:0], value[None], value > 0) if array else (-1, 10**12, "x", None, [10**6] * 3):
            node[key] = wrong
            files.write(tmp_path / "model", state)
            refused += 1
            with suppress(ValueError):
                fastsvdd.load(tmp_path / "model").is_anomaly(rows)
                refused -= 1
            (tmp_path / "model").unlink()  # Some file systems write a file to the disk when it replaces another.
        node[key] = value
    assert refused > 50
