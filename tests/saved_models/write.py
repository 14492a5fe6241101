"""Writes the models of the present file format, with their scores. It leaves the files that exist alone."""

import json
import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import fastsvdd
from fastsvdd.cli import main
from fastsvdd.runtime.files import VERSION
from tests.photographs import write_backbone

WATCHED_ROWS = 305  # The saved watch has seen so many rows of the faulty fleet, and has an incident open.


def inputs(kind: str, seed: int):
    """Formulas, and no generator, so that every NumPy gives the same rows."""
    values = np.sin(np.arange(80 * 36).reshape(80, 36) ** 2 * (0.37 + seed)) * (1 + seed)
    if kind == "frame":
        gappy = np.where(values[:, 1] > 0.9, np.nan, np.exp(4 * values[:, 0]))
        return pd.DataFrame({"a": gappy, "b": values[:, 2], "c": np.where(values[:, 3] > 0, "on", "off")})
    if kind == "log":
        hours = np.arange(len(noise := values.ravel()[:120]))
        daily = np.sin(hours * np.pi / 12) + noise / 9
        times, states = pd.Timestamp("2025-01-06") + pd.to_timedelta(hours, "h"), np.where(hours % 9 < 4, "on", "off")
        return pd.DataFrame({"at": times, "a": daily, "b": daily + noise[::-1] / 9, "state": states})
    if kind == "fleet":
        rows, noise = np.arange(600), values.ravel()[:600] / (1 + seed)
        load = 5 * (rows % 2) + np.sin(rows // 2 * np.pi / 12) + noise / 9 + 4 * seed * (abs(rows - 302) < 4)
        times = pd.Timestamp("2025-01-06", tz="Europe/Berlin") + pd.to_timedelta(rows // 2 + 336 * seed, "h")
        return pd.DataFrame({"at": times, "host": np.where(rows % 2, "web", "db"), "load": load, "fan": noise[::-1]})
    if kind == "export":
        numbers = {"level": (60 + 9 * values[:, 0]).round(1), "price": (1500 + 90 * values[:, 1]).round()}
        return pd.DataFrame({**numbers, "mode": np.where(values[:, 2] > 0, "on", "off")})
    if kind == "photographs":
        return (values.reshape(80, 1, 6, 6) / (1 + seed) + 1) / 2
    tables = {"table": values[:, :3], "rows": values.reshape(960, 3), "wide": values.reshape(20, 144)}
    return {**tables, "sequences": values.reshape(80, 18, 2), "images": values.reshape(80, 1, 6, 6)}[kind]


def export_text(seed: int) -> str:
    """The export as a spreadsheet writes it: with semicolons, decimal commas, units and an identifier."""
    rows = enumerate(inputs("export", seed).itertuples(index=False))
    lines = [f"A-{at};{level}%;{price:_.0f} €;{mode}" for at, (level, price, mode) in rows]
    return "\n".join(["id;level;price;mode", *lines, ""]).replace(".", ",").replace("_", ".")


def fit_by_command(_):
    Path("export.csv").write_text(export_text(0), encoding="utf-8")
    main(["fit", "export.csv", "-o", "export.svdd", "--set", "width=12"])
    return fastsvdd.load("export.svdd")


def fit_as_stream(rows):
    """It ends with a burst that is held, and rows that wait."""
    model = fastsvdd.FastSVDD(12, half_life=150, random_state=0)
    for part in (*np.array_split(rows, 6), rows[:40] + 9, rows[:3]):
        model.partial_fit(part)
    return model


def incident_rows(incidents):
    return [[each.series, each.kind, each.first, each.raised, each.last, each.channels] for each in incidents]


def write_alarms(model, path: Path):
    """A series model's ``alarm_score``, the state of a watch, and the incidents that the watch goes on to give."""
    log, watch = inputs("fleet", 1), model.watch()
    watch.update(log[:WATCHED_ROWS])
    watch.save(path.with_suffix(".watch"))
    later = incident_rows(watch.update(log[WATCHED_ROWS:]) + watch.close())
    scores = [float(f"{score:.6g}") for score in model.alarm_score(log)]
    path.with_suffix(".json").write_text(json.dumps({"alarm_score": scores, "later_incidents": later}) + "\n")


if __name__ == "__main__":
    folder = Path(__file__).resolve().parent / f"version_{VERSION}"
    folder.mkdir(exist_ok=True)
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "mlp_ratio": 1, "patch_size": 4, "image_size": 8}
    os.chdir(tempfile.mkdtemp())
    backbone = write_backbone(Path("backbone"), **sizes)
    models = {
        "command-export": fit_by_command,
        "deep-frame": fastsvdd.DeepSVDD("soft-boundary", layers=(8, 4), epochs=9, missing="impute").fit,
        "deep-images": fastsvdd.DeepSVDD(layers=(2, 4), epochs=2, standardize="contrast").fit,
        "deep-sequences": fastsvdd.DeepSVDD(layers=(2, 4), epochs=2).fit,
        "defects-photographs": fastsvdd.DefectDetector(backbone, size=8).fit,
        "fast-frame": fastsvdd.FastSVDD(12, missing="impute").partial_fit,
        "fast-images": fastsvdd.FastSVDD(12).fit,
        "fast-sequences": fastsvdd.FastSVDD(12).fit,
        "known-rows": lambda rows: fastsvdd.FastSVDD(12).fit(rows, anomalies=rows[:3] + 1),
        "known-wide": lambda rows: fastsvdd.FastSVDD(12).fit(rows, anomalies=rows[:3] + 1),
        "series-fleet": fastsvdd.SeriesDetector(by="host").fit,
        "series-log": fastsvdd.SeriesDetector().fit,
        "stream-rows": fit_as_stream,
        "svdd-table": fastsvdd.KernelSVDD().fit,
        "svm-table": fastsvdd.OneClassSVM(kernel="poly", coef0=1).fit,
        "svdd-frame": fastsvdd.KernelSVDD(missing="impute").fit,
        "density-frame": fastsvdd.KernelDensity(missing="impute").fit,
        "density-table": fastsvdd.KernelDensity().fit,
        "whitened-rows": fastsvdd.DeepSVDD(layers=(8, 4)).fit,
    }
    for name, fit in models.items():
        if (folder / f"{name}.svdd").exists():
            continue
        kind = name.split("-")[1]
        model = fit(inputs(kind, 0))
        model.save(folder / f"{name}.svdd")
        np.savetxt(folder / f"{name}.txt", [model.threshold_, *model.anomaly_score(inputs(kind, 1)[:10])], "%.9g")
        if kind == "fleet":
            write_alarms(model, folder / name)
