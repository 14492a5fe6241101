"""Watches a series through windows of 48 rows. The first half is taken as normal.

Pass a CSV file with the columns timestamp and value, such as nyc_taxi.csv of the Numenta Anomaly Benchmark
(github.com/numenta/NAB). Without one, it makes a daily cycle in which the sensor sticks for two days.
"""

import sys

import numpy as np
import pandas as pd

import fastsvdd

if sys.argv[1:]:
    series = pd.read_csv(sys.argv[1], index_col="timestamp", parse_dates=True).value
else:
    values = np.sin(np.arange(6000) * np.pi / 24) + np.random.default_rng(0).normal(0, 0.1, 6000)
    values[5000:5096] = values[5000]
    series = pd.Series(values, pd.date_range("2025-01-01", periods=6000, freq="30min"))

windows = fastsvdd.sliding_windows(series, 48)
model = fastsvdd.FastSVDD(false_alarm_rate=0.01, random_state=0).fit(windows[: len(windows) // 2])

alarms = pd.Series(model.is_anomaly(windows), series.index[47:]).resample("D").sum()
print("Days with at least ten alarms:", *alarms.index[alarms >= 10].date, sep="\n")
fastsvdd.plot.scores(model, windows, series.index).figure.savefig("series.png")
