"""Learns from the first half of a log, lists the incidents of the second, and draws them.

Pass a CSV file with a column of times, such as nyc_taxi.csv of the Numenta Anomaly Benchmark (github.com/numenta/NAB).
Without one, it makes up four weeks of two pumps that slowly warm. One has a stuck sensor, and the other an outage.
"""

import sys

import numpy as np
import pandas as pd

import fastsvdd


def pump(name: str, seed: int) -> pd.DataFrame:
    times = pd.date_range("2025-01-06", "2025-02-03", freq="10min", inclusive="left", name="time")
    days, noise = np.arange(len(times)) / 144, np.random.default_rng(seed).standard_normal((3, len(times)))
    flow = 30 + 8 * np.sin(2 * np.pi * days) + noise[0]
    pressure, temperature = 5 - 0.1 * flow + 0.1 * noise[1], 60 + days / 4 + 0.3 * noise[2]
    return pd.DataFrame({"pump": name, "flow": flow, "pressure": pressure, "temperature": temperature}, times)


if sys.argv[1:]:
    log, by = pd.read_csv(sys.argv[1]), None
else:
    first, second = pump("pump-1", 1), pump("pump-2", 2)
    first = first.drop(first["2025-01-28 03:00":"2025-01-28 11:00"].index)
    second.loc["2025-01-24 09:00":"2025-01-24 21:00", "pressure"] = 1.7
    log, by = pd.concat([first, second]).sort_index(), "pump"

healthy, later = log[: len(log) // 2], log[len(log) // 2 :]
monitor = fastsvdd.SeriesDetector(by=by).fit(healthy)

for incident in monitor.incidents(later):
    print(f"{incident.kind:13} {incident.series or '':7} {incident.start} to {incident.end}:", *incident.channels)
fastsvdd.plot.incidents(monitor, later).savefig("incidents.png")
