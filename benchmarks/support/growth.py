"""Growth exponents and crossing points, from measured points alone."""

import numpy as np


def series(results: list[dict], method: str, axis: str, field: str) -> tuple[np.ndarray, np.ndarray]:
    """A method's sizes, and its mean figure at each."""
    own = [result for result in results if result["method"] == method]
    sizes = sorted({result[axis] for result in own})
    return np.array(sizes), np.array(
        [np.mean([result[field] for result in own if result[axis] == size]) for size in sizes]
    )


def exponent(sizes: np.ndarray, values: np.ndarray) -> float:
    """The slope in logarithms over the three largest sizes, where fixed costs matter least."""
    return float(np.polyfit(np.log(sizes[-3:]), np.log(values[-3:]), 1)[0]) if len(sizes) > 1 else float("nan")


def crossing(results: list[dict], method: str, other: str) -> str:
    """From which measured number of rows on the method fits faster."""
    (sizes, ours), (_, theirs) = (series(results, name, "rows", "fit") for name in (method, other))
    count = min(len(ours), len(theirs))
    slower = np.flatnonzero(ours[:count] >= theirs[:count])
    if not len(slower):
        return "at every size"
    return (
        f"at no size up to {sizes[count - 1]:,} rows"
        if slower[-1] == count - 1
        else f"from {sizes[slower[-1] + 1]:,} rows"
    )
