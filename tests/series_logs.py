"""Made-up series for the tests of SeriesDetector."""

from functools import cache

import numpy as np
import pandas as pd
from scipy.signal import lfilter

import fastsvdd

CHANNELS = ["cycle", "noise", "load", "flow"]
DAY = 1440  # Minutes.


def machine(rows, seed=0):
    """A cycle, plain noise, and two channels that follow one hidden cause."""
    noise = np.random.default_rng(seed).standard_normal((5, rows))
    cause = lfilter([0.44], [1, -0.9], noise[4])
    cycle = np.sin(np.arange(rows) * 2 * np.pi / 50) + 0.1 * noise[0]
    return np.column_stack([cycle, noise[1], cause + 0.2 * noise[2], cause + 0.2 * noise[3]])


def log(rows, seed=0, start="2025-01-06", **options):
    times = pd.date_range(start, periods=rows, **{"freq": "min"} | options)
    return pd.DataFrame(machine(rows, seed), columns=CHANNELS).assign(timestamp=times)


def fleet(rows, seed=0, hosts="abc"):
    """Machines of very different levels and scales, whose rows take turns."""
    parts = [log(rows, seed + at).assign(host=host) for at, host in enumerate(hosts)]
    for part, host in zip(parts, hosts, strict=True):
        size = ord(host) - ord("a")
        part[CHANNELS] = part[CHANNELS] * (1 + size / 2) + 40 * size
    return pd.concat(parts).sort_values("timestamp", kind="stable", ignore_index=True)


@cache
def monitor(kind="array"):
    """Tests must not change it."""
    if kind == "fleet":
        return fastsvdd.SeriesDetector(by="host").fit(fleet(1500))
    return fastsvdd.SeriesDetector().fit(machine(3000) if kind == "array" else log(3000))


def overlapping(incidents, first, last, kind="anomaly"):
    return [each for each in incidents if each.kind == kind and each.first <= last and each.last >= first]


def missing(incidents):
    return [each for each in incidents if each.kind == "missing data"]


def watched(watch, parts):
    """What a watch has closed by the end of these rows, as ``incidents`` would list it."""
    closed = [each for part in parts for each in watch.update(part) if each.last is not None]
    return sorted(closed + watch.close(), key=lambda each: (each.raised, each.kind, each.first))


def noise(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape)


def timed(values, freq="min"):
    return pd.DataFrame({"time": pd.date_range("2025-01-06", periods=len(values), freq=freq), "load": values})


def split(frame, at):
    """A model of the first rows, and the others."""
    return fastsvdd.SeriesDetector().fit(frame[:at]), frame[at:].reset_index(drop=True)
