"""Cases of the laws that generated tables seldom reach."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import fastsvdd
from fastsvdd.core.dependence import neighbour_lag
from fastsvdd.data.rows import ArrayRows
from fastsvdd.data.times import TimeReader
from tests.support import gaussian

DETECTORS = pytest.mark.parametrize("make", [fastsvdd.FastSVDD, fastsvdd.KernelDensity])


@pytest.mark.parametrize("rows", [2000, 30_000])
def test_a_table_that_is_sorted_by_all_its_columns_is_no_series(rows):
    table = np.random.default_rng(0).integers(0, 3, (rows, 9)).astype(float)
    assert neighbour_lag(ArrayRows(table[np.lexsort(table.T[::-1])]), np.random.default_rng(0)) == 0


def test_a_log_that_is_sorted_by_machine_and_time_is_a_series():
    slow = pd.DataFrame(gaussian(4000, 3)).ewm(span=20).mean().to_numpy()
    log = np.column_stack([*np.divmod(np.arange(4000), 1000), slow])
    assert neighbour_lag(ArrayRows(log), np.random.default_rng(0)) > 3


@DETECTORS
@pytest.mark.parametrize(("rows", "rate"), [(38, 0.05), (150, 0.01), (1500, 0.001)])
def test_one_wild_cell_never_sets_the_threshold(make, rows, rate):
    table = gaussian(rows, 3)
    table[5, 2] = 9999
    model = make(false_alarm_rate=rate).fit(table)
    assert model.is_anomaly(gaussian(200, 3, 1) + np.array([10, 0, 0])).all()


@DETECTORS
def test_one_wild_cell_leaves_a_constant_column_constant(make):
    table = np.column_stack([gaussian(1000, 3), np.full(1000, 5.0)])
    table[100, 3] = 65535
    assert make().fit(table).is_anomaly([[0, 0, 0, 50], [0, 0, 0, 5]]).tolist() == [True, False]


def test_a_wild_cell_does_not_make_a_category_look_like_machines():
    log = pd.DataFrame({"level": gaussian(300, 1)[:, 0], "state": np.where(gaussian(300, 1, 1)[:, 0] > 0, "a", "b")})
    log.loc[:4] = [
        [np.nan, "a"],
        [0, "b"],
        [1e9, "a"],
        [0, "b"],
        [np.nan, "a"],
    ]  # Among its state's rows, gaps hide it.
    log["time"] = pd.date_range("2026-01-01", periods=300, freq="min")
    assert fastsvdd.SeriesDetector().fit(log).n_features_in_ == 2


def test_an_infinite_cell_of_a_log_is_named_by_its_line(tmp_path):
    (tmp_path / "log.csv").write_text("level\n1.5\ninf\n" + "2.5\n3.5\n" * 200)
    with pytest.raises(ValueError, match="line 3: column 'level' holds numbers, but here has 'inf'"):
        fastsvdd.SeriesDetector().fit(tmp_path / "log.csv")


def test_a_garbled_time_does_not_crash_the_interpreter():
    """Every spelling is tried on it, and that of a time without a date is empty."""
    times = ["2025-01-06 10:00", "garbage", "2025-01-06 10:02"]
    for _ in range(100):
        assert np.isnan(TimeReader().read(pa.array(times)).ticks).tolist() == [False, True, False]
