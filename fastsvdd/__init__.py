"""Anomaly detection that learns from normal data alone."""

import importlib

TYPE_CHECKING = False  # As in `typing`, which would add a third to the time of `fastsvdd --help`.
__version__ = "0.1.0"

# Names are imported on first use, so that importing the package does not wait for torch.
_SUBMODULES = ("nn", "ops", "plot")
_HOMES = {
    "DeepSVDD": "methods.deep.detector",
    "DefectDetector": "methods.defects.detector",
    "FastSVDD": "methods.fast.detector",
    "KernelDensity": "methods.kernel.detectors",
    "KernelSVDD": "methods.kernel.detectors",
    "OneClassSVM": "methods.kernel.detectors",
    "SeriesDetector": "methods.series.detector",
    "auc_scorer": "core.detector",
    "find_outliers": "methods.outliers.find",
    "info": "runtime.native",
    "load": "methods.loading",
    "load_model": "methods.loading",
    "sliding_windows": "data.reader",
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
    "load_model",
    "nn",
    "ops",
    "plot",
    "sliding_windows",
]

if TYPE_CHECKING:
    from fastsvdd import nn, ops, plot
    from fastsvdd.core.detector import auc_scorer
    from fastsvdd.data.reader import sliding_windows
    from fastsvdd.methods.deep.detector import DeepSVDD
    from fastsvdd.methods.defects.detector import DefectDetector
    from fastsvdd.methods.fast.detector import FastSVDD
    from fastsvdd.methods.kernel.detectors import KernelDensity, KernelSVDD, OneClassSVM
    from fastsvdd.methods.loading import load, load_model
    from fastsvdd.methods.outliers.find import find_outliers
    from fastsvdd.methods.series.detector import SeriesDetector
    from fastsvdd.runtime.native import info


def __getattr__(name: str) -> object:
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    if name in _HOMES:
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
