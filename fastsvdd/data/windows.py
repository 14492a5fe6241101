"""A series as overlapping windows."""

from typing import Any

import numpy as np

from fastsvdd.data.frames import column_names, is_frame, read_frame
from fastsvdd.runtime.native import is_tensor
from fastsvdd.runtime.parameters import require_integer


class NamedWindows(np.ndarray):
    """An array that remembers its channels' names, as long as it is cut along its first two axes alone."""

    columns: list[str] | None = None

    def __getitem__(self, key: Any) -> Any:
        part = super().__getitem__(key)
        keys = key if isinstance(key, tuple) else (key,)
        if isinstance(part, NamedWindows) and len(keys) < part.ndim == 3 and not any(each is ... for each in keys):
            part.columns = self.columns
        return part


def sliding_windows(X: Any, length: int) -> Any:
    """Every run of ``length`` rows of a series, as an N×T×C view of it. Window i ends at row i + length − 1.

    ``X`` has a row for each time and a column for each channel, or one dimension for a single channel. The
    windows of a frame keep its column names, which a model then checks.

    >>> sliding_windows(np.arange(4.0), 3)[:, :, 0]
    array([[0., 1., 2.],
           [1., 2., 3.]])
    """
    series: Any = X if is_tensor(X) else read_frame(X, {}) if is_frame(X) else np.asarray(X)
    if series.ndim not in (1, 2):
        raise ValueError(f"A series must have a row for each time, but X has shape {tuple(series.shape)}.")
    require_integer("length", length, 1)
    if length > len(series):
        raise ValueError(f"A window of {length} rows does not fit in a series of {len(series)}.")
    series = series[:, None] if series.ndim == 1 else series
    if is_tensor(series):
        return series.unfold(0, length, 1).transpose(1, 2)
    windows = np.lib.stride_tricks.sliding_window_view(series, length, axis=0).swapaxes(1, 2)
    if not is_frame(X):
        return windows
    named = windows.view(NamedWindows)
    named.columns = column_names(X)
    return named
