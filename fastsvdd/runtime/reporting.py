"""Warnings that point at the caller's code."""

import importlib
import inspect
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warns at the line that called into the package."""
    level, frame = 1, inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith(("fastsvdd.", "contextlib")):
        level, frame = level + 1, frame.f_back
    warnings.warn(message, category, stacklevel=level)


DELAY_SECONDS = 1.5

Advance = Callable[[int], object]


def progress(description: str, total: int | None, verbose: bool | None) -> AbstractContextManager[Advance]:
    """Gives a function that adds to the work done. Unless ``verbose`` decides, slow work on a terminal gets a bar."""
    is_shown = sys.stderr is not None and sys.stderr.isatty() if verbose is None else verbose
    return _bar(description, total, verbose) if is_shown else nullcontext(lambda done: None)


@contextmanager
def _bar(description: str, total: int | None, verbose: bool | None) -> Iterator[Advance]:
    from tqdm import tqdm

    with tqdm(desc=description, total=total, delay=0 if verbose else DELAY_SECONDS, leave=bool(verbose)) as bar:
        yield bar.update


def require(module: str) -> Any:
    """Imports the module, or raises an error with the command that installs its package."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise ModuleNotFoundError(
            f"This needs {error.name}, which is not installed. Run: pip install --upgrade {package}", name=error.name
        ) from error
