"""Where benchmarks leave their results for ``python -m benchmarks.report``."""

import json
import platform
import re
from importlib import metadata
from pathlib import Path
from typing import Any

import fastsvdd

FOLDER = Path(__file__).parents[2] / "results"


def record(name: str, results: Any) -> None:
    FOLDER.mkdir(exist_ok=True)
    (FOLDER / f"{name}.json").write_text(json.dumps(results))


def recorded(name: str) -> Any:
    path = FOLDER / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else None


def machine() -> str:
    about, processors = fastsvdd.info(), Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", processors.read_text()) if processors.exists() else None
    installed = {package.name.lower(): package.version for package in metadata.distributions()}
    names = ("torch", "numpy", "scikit-learn", "cvxpy", "pyod", "pandas")
    versions = ", ".join(f"{name} {installed[name]}" for name in names if name in installed)
    hardware = f"{model[1] if model else platform.processor()}, {about['threads']} threads, {about['instruction_set']}"
    return f"{hardware}; Python {platform.python_version()}, fastsvdd {about['version']}, {versions}"
