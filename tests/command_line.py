"""What the tests of the fastsvdd command share."""

import io

import numpy as np
import pandas as pd

from tests.support import gaussian


def readings(count, seed=0):
    values = np.round(gaussian(count, 3, seed) * [2, 10, 1] + [60, 300, 0], 2)
    return pd.DataFrame(
        {
            "time": pd.date_range("2024-03-01", periods=count, freq="2h"),
            "id": 1000 + np.arange(count),
            "température": values[:, 0],
            "oil pressure": values[:, 1],
            "mode": np.where(values[:, 2] > 0, "idle", "load"),
            "note": [f"checked, part {7919 * at % 1009}" for at in range(count)],
        }
    )


HEALTHY, WEEK = readings(400), readings(60, 1)
WEEK.loc[5, "oil pressure"] = -400


def table(printed, **options):
    return pd.read_csv(io.StringIO(printed.out), **options)


def text(frame, **options):
    return frame.to_csv(**{"index": False, "lineterminator": "\n", **options})
