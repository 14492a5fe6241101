"""Reads the files that people have, a batch of rows at a time."""

import sys
from typing import Any

import pyarrow as pa


class _WithoutPandas:
    @staticmethod
    def find_spec(name: str, *_: Any) -> None:
        if name == "pandas":
            raise ModuleNotFoundError(name=name)


# On first use Arrow imports pandas, only to learn whether it is installed. That would add a fifth to a short run.
sys.meta_path.insert(0, _WithoutPandas)
try:
    pa.array([0])
finally:
    sys.meta_path.remove(_WithoutPandas)
