"""Imports of optional packages."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """The module, or an error with the command that installs it."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"This needs {error.name}, which is not installed. Run: pip install 'fastsvdd[{extra}]'", name=error.name
        ) from error
