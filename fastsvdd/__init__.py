"""Anomaly detection that learns from normal data alone."""

import importlib

TYPE_CHECKING = False  # As in `typing`, which would add a third to the time of `fastsvdd --help`.
__version__ = "0.1.0"

# Names are imported on first use, so that importing the package does not wait for torch.
_SUBMODULES = ("nn", "ops", "plot")
_HOMES = {
    "DeepSVDD": "deep.detector",
    "DefectDetector": "defects.detector",
    "FastSVDD": "fast.detector",
    "KernelDensity": "kernel.kde",
    "KernelSVDD": "kernel.svdd",
    "OneClassSVM": "kernel.svm",
    "SeriesDetector": "series.detector",
    "auc_scorer": "scoring",
    "find_outliers": "outliers.find",
    "info": "ops.native",
    "load": "storage.loading",
    "sliding_windows": "inputs.windows",
}
__all__ = [
    "DeepSVDD",
    "DefectDetector",
    "FastSVDD",
    "KernelDensity",
    "KernelSVDD",
    "OneClassSVM",
    "SeriesDetector",
    "auc_scorer",
    "find_outliers",
    "info",
    "load",
    "nn",
    "ops",
    "plot",
    "sliding_windows",
]

if TYPE_CHECKING:
    from fastsvdd import nn, ops, plot
    from fastsvdd.deep.detector import DeepSVDD
    from fastsvdd.defects.detector import DefectDetector
    from fastsvdd.fast.detector import FastSVDD
    from fastsvdd.inputs.windows import sliding_windows
    from fastsvdd.kernel.kde import KernelDensity
    from fastsvdd.kernel.svdd import KernelSVDD
    from fastsvdd.kernel.svm import OneClassSVM
    from fastsvdd.ops.native import info
    from fastsvdd.outliers.find import find_outliers
    from fastsvdd.scoring import auc_scorer
    from fastsvdd.series.detector import SeriesDetector
    from fastsvdd.storage.loading import load


def __getattr__(name: str) -> object:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
