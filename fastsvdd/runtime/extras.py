"""Imports of optional packages."""

import importlib
from typing import Any


def require(module: str) -> Any:
    """Imports the module, or raises an error with the command that installs its package."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        package = module.partition(".")[0]
        raise ModuleNotFoundError(
            f"This needs {error.name}, which is not installed. Run: pip install --upgrade {package}", name=error.name
        ) from error
