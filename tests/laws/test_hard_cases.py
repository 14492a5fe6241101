"""Cases of the laws that generated tables seldom reach."""

import json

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


@pytest.fixture
def german(tmp_path):
    """A model of a file with decimal commas, whose weights are about 5 and whose temperatures are about 60."""
    table = pd.DataFrame(gaussian(300, 2) * [0.5, 2] + [5, 60], columns=["weight", "heat"])
    table.round(2).to_csv(tmp_path / "german.csv", sep=";", decimal=",", index=False)
    return fastsvdd.FastSVDD(random_state=0, missing="impute").fit(tmp_path / "german.csv")


def test_a_word_among_python_numbers_leaves_the_others_as_they_are(german):
    sound = {"weight": 5.123, "heat": 60.125}
    assert german.anomaly_score([sound, sound | {"weight": "N/A"}])[0] == german.anomaly_score(sound)[0]


def test_a_key_may_change_its_letter_case_between_rows(german, tmp_path):
    rows = [{"weight": 5, "heat": 60}, {"Weight": 5, "HEAT": 60}]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    for X in rows, tmp_path / "rows.jsonl":
        assert (german.anomaly_score(X) == german.anomaly_score(rows[0])).all()


def test_rows_between_two_stray_quotation_marks_are_named(german, tmp_path):
    lines = ["weight;heat;note", *["5;60;fine"] * 30]
    lines[5], lines[20] = '5;60;"check the valve', '5;60;pipe 3"'
    (tmp_path / "notes.csv").write_text("\n".join(lines))
    with pytest.warns(UserWarning, match="line 6: one quoted cell holds 16 lines"):
        german.anomaly_score(tmp_path / "notes.csv")


def test_a_factor_on_some_cells_is_no_unit():
    views = [f"{count / 1000:.1f}K" if count >= 1000 else str(count) for count in range(500, 2000, 5)]
    with pytest.warns(UserWarning, match=r"views \(numbers with several units\)"):
        fastsvdd.FastSVDD().fit(pd.DataFrame({"views": views, "heat": gaussian(300, 1)[:, 0]}))


def test_points_that_may_group_thousands_are_doubted_in_training_too(tmp_path):
    (tmp_path / "counts.csv").write_text("count;heat\n" + "987;61\n1.200;60\n1.045;58\n" * 30)
    with pytest.warns(UserWarning, match="as in 1.500"):
        fastsvdd.FastSVDD().fit(tmp_path / "counts.csv")


def test_a_list_of_arrows_batches_is_one_table_and_one_of_uneven_frames_is_refused():
    frame = pd.DataFrame(gaussian(600, 2), columns=["flow", "heat"])
    whole, parts = (fastsvdd.FastSVDD(random_state=0).fit(X) for X in (frame, pa.table(frame).to_batches(100)))
    assert parts.threshold_ == pytest.approx(whole.threshold_)
    with pytest.raises(ValueError, match=r"pass iter\(X\)"):
        fastsvdd.FastSVDD().fit([frame[:100], frame[100:]])


def test_a_sorted_measurement_with_some_ties_is_no_counter():
    costs = np.sort(np.r_[(distinct := gaussian(350, 1)[:, 0]), distinct[:20].repeat(2)])
    assert (
        fastsvdd.find_outliers(pd.DataFrame({"cost": costs, "size": gaussian(390, 1)[:, 0]})).roles["cost"] == "number"
    )


def test_a_files_row_of_totals_is_named_in_python_too(german, tmp_path):
    (tmp_path / "week.csv").write_text("day;weight;heat\n" + "Monday;5;60\n" * 7 + "Total;35;420\n")
    with pytest.warns(UserWarning, match="line 9 is a summary"):
        assert len(german.anomaly_score(tmp_path / "week.csv")) == 8
