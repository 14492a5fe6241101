"""Writes the models of the present file format, with their scores. It leaves the files that exist alone."""

import os
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd

import fastsvdd
from fastsvdd.storage.model_file import VERSION
from tests.photographs import write_backbone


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
    if kind == "photographs":
        return (values.reshape(80, 1, 6, 6) / (1 + seed) + 1) / 2
    return {"table": values[:, :3], "sequences": values.reshape(80, 18, 2), "images": values.reshape(80, 1, 6, 6)}[kind]


if __name__ == "__main__":
    folder = Path(__file__).parent / f"version_{VERSION}"
    folder.mkdir(exist_ok=True)
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "mlp_ratio": 1, "patch_size": 4, "image_size": 8}
    os.chdir(tempfile.mkdtemp())
    backbone = write_backbone(Path("backbone"), **sizes)
    models = {
        "deep-frame": fastsvdd.DeepSVDD("soft-boundary", layers=(8, 4), epochs=9, missing="impute").fit,
        "deep-images": fastsvdd.DeepSVDD(layers=(2, 4), epochs=2, standardize="contrast").fit,
        "deep-sequences": fastsvdd.DeepSVDD(layers=(2, 4), epochs=2).fit,
        "defects-photographs": fastsvdd.DefectDetector(backbone, size=8).fit,
        "fast-frame": fastsvdd.FastSVDD(12, missing="impute").partial_fit,
        "fast-images": fastsvdd.FastSVDD(12).fit,
        "fast-sequences": fastsvdd.FastSVDD(12).fit,
        "series-log": fastsvdd.SeriesDetector().fit,
        "svdd-table": fastsvdd.KernelSVDD().fit,
        "svm-table": fastsvdd.OneClassSVM(kernel="poly", coef0=1).fit,
        "svdd-frame": fastsvdd.KernelSVDD(missing="impute").fit,
        "density-frame": fastsvdd.KernelDensity(missing="impute").fit,
        "density-table": fastsvdd.KernelDensity().fit,
    }
    for name, fit in models.items():
        if (folder / f"{name}.svdd").exists():
            continue
        kind = name.split("-")[1]
        model = fit(inputs(kind, 0))
        model.save(folder / f"{name}.svdd")
        np.savetxt(folder / f"{name}.txt", [model.threshold_, *model.anomaly_score(inputs(kind, 1)[:10])], "%.9g")
