"""The strangest rows of one unlabelled table: accuracy, reasons and speed."""

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.ensemble import IsolationForest
from sklearn.impute import KNNImputer
from sklearn.metrics import average_precision_score, roc_auc_score

from benchmarks.support.entry_errors import Planter, real_tables
from benchmarks.support.tables import SEEDS, data_path, seeded_rows
from fastsvdd import find_outliers

ROWS = 3000


def unlabelled_tables(seeds=SEEDS):
    """At most 3,000 random rows of each ADBench table, for each seed. A sample without an anomaly is drawn again."""
    for path in sorted(data_path("adbench").glob("*.npz")):
        with np.load(path) as table:
            rows, labels = table["X"], table["y"]
        for seed in seeds:
            rng = np.random.default_rng(seed)
            while not labels[chosen := rng.permutation(len(labels))[:ROWS]].any():
                pass
            yield rows[chosen].astype(np.float64), labels[chosen], seed


def forest_scores(rows, seed=0):
    return -IsolationForest(random_state=seed).fit(rows).score_samples(rows)


def our_scores(rows, seed):
    return [outlier.score for outlier in sorted(find_outliers(rows, top=len(rows), random_state=seed))]


def robust_z_scores(numbers):
    """Each row's largest distance from a column's median, in median deviations, or in mean ones where those are 0."""
    deviations = (numbers - numbers.median()).abs()
    return (deviations / deviations.median().replace(0, np.nan).fillna(deviations.mean())).max(axis=1).fillna(0)


def as_numbers(table):
    """For the peers: times as seconds, and each category as the logarithm of its count."""
    times = table.select_dtypes("datetime").apply(lambda column: column.dt.as_unit("s").astype("int64"))
    counts = table.select_dtypes("str").apply(lambda column: np.log(column.map(column.value_counts())))
    numbers = pd.concat([table.select_dtypes("number"), times, counts], axis=1).astype(float)
    return numbers.fillna(numbers.median())


def planted_errors(half):
    """For each error, whether it is in each method's top 20, and what our first reason makes of it."""
    for number, (collection, _, original) in enumerate(real_tables(half)):
        planter, deviations = Planter(original), original.select_dtypes("number")
        deviations = 1.48 * (deviations - deviations.median()).abs().median()
        for seed in range({"named": 6, "adbench": 2, "macrodata": 1}[collection]):
            table, errors = planter.planted(100 * number + seed)
            ours = {outlier.row: outlier.reasons for outlier in find_outliers(table, top=20)}
            numbers = as_numbers(table)
            forest, z = (np.argsort(-np.array(peer(numbers)))[:20] for peer in (forest_scores, robust_z_scores))
            for kind, row, cells, to_blame in errors:
                is_slight = kind != "broken rule" and all(
                    name in deviations and abs(value - original.at[row, name]) <= deviations[name]
                    for name, value in cells.items()
                )
                blamed = {*str(ours[row][0].column).split(" - ")} & {*to_blame} if ours.get(row) else None
                found = {"ours": row in ours, "forest": row in forest, "z": row in z}
                yield {"collection": collection, "kind": kind, "slight": is_slight, "blamed": bool(blamed), **found}


@pytest.mark.long
def test_entry_errors(compare):
    """On the half of the tables that the method was not chosen on."""
    errors = compare.once(lambda: pd.DataFrame(planted_errors(half=1)))
    groups = [("all", errors), ("those that move a cell by over a deviation", errors[~errors.slight])]
    for name, some in [*groups, *errors.groupby("collection"), *errors.groupby("kind")]:
        ours, forest, z = some[["ours", "forest", "z"]].mean()
        work, note = f"find_outliers, entry errors in the top 20: {name}", f"robust z-score {z:.1%}; of {len(some)}"
        compare.figure(
            work, f"{ours:.1%}", "85%" * (name == "all"), ours >= 0.85, "Isolation forest", f"{forest:.1%}", note
        )
    blamed = errors.blamed[errors.ours].mean()
    compare.figure("find_outliers, entry errors in the top 20 whose first reason is the wrong cell", f"{blamed:.1%}")


@pytest.mark.long
def test_accuracy(compare):
    def study():
        return [
            [[100 * measure(labels, each) for measure in (roc_auc_score, average_precision_score)] for each in both]
            for rows, labels, seed in unlabelled_tables()
            for both in [(our_scores(rows, seed), forest_scores(rows, seed))]
        ]

    means = np.mean(compare.once(study), axis=0).T
    for name, target, (ours, theirs) in zip(("AUC", "average precision"), (80.5, 50), means, strict=True):
        work = f"find_outliers, mean {name} on unlabelled tables"
        compare.figure(work, f"{ours:.1f}", str(target), ours >= target, "Isolation forest", f"{theirs:.1f}")


def test_taxi_trips_of_no_distance(compare):
    trips = pd.read_csv(data_path("messy/taxis.csv"))
    wrong = set(np.flatnonzero((trips.distance == 0) & (trips.fare > 30)))
    top = [outlier for outlier in compare.once(lambda: find_outliers(trips, top=100)) if outlier.row in wrong]
    blamed = sum(outlier.reasons[0].column in ("distance", "fare") for outlier in top)
    theirs = len(wrong.intersection(np.argsort(-forest_scores(trips.select_dtypes("number")))[:100]))
    work = f"find_outliers, of {len(wrong)} costly taxi trips of no distance, in the top 100 with that first reason"
    compare.figure(work, str(blamed), "8", blamed >= 8, "Isolation forest", str(theirs), f"{len(top)} with any reason")


@pytest.mark.long
def test_expected_values(compare):
    """The peer is told which cell is wrong. Cells at their column's median are not counted: nothing can be nearer."""

    def nearer_than_the_median(original, seed):
        rng, median = np.random.default_rng(seed), np.median(original, axis=0)
        rows = rng.choice(len(original), max(1, len(original) // 100), replace=False)
        columns, changed, gaps = rng.integers(original.shape[1], size=len(rows)), original.copy(), original.copy()
        changed[rows, columns] *= 10
        gaps[rows, columns] = np.nan
        scale = np.where(original.std(axis=0) > 0, original.std(axis=0), 1)
        imputed = KNNImputer().fit_transform(gaps / scale) * scale
        found = {outlier.row: outlier.reasons for outlier in find_outliers(changed, random_state=seed)}
        for row, column in zip(rows, columns, strict=True):
            if row in found and original[row, column] not in (0, median[column]):
                ours = next((reason.expected for reason in found[row] if reason.column == column), np.inf)
                errors = np.abs(np.array([ours, imputed[row, column], median[column]]) - original[row, column])
                yield errors[:2] < errors[2]

    def study():
        tables = ((rows[labels == 0], seed) for rows, labels, seed in unlabelled_tables(SEEDS[:2]))
        return [result for table in tables for result in nearer_than_the_median(*table)]

    ours, theirs = np.mean(results := compare.once(study), axis=0)
    work = "find_outliers, cells times 10 whose expected value beats the median"
    compare.figure(work, f"{ours:.1%}", "80%", ours >= 0.8, "KNNImputer", f"{theirs:.1%}", f"of {len(results)} found")


@pytest.mark.parametrize(
    ("count", "columns", "target"),
    [
        (1000, 20, None),
        *(
            pytest.param(*each, marks=pytest.mark.long)
            for each in [(200_000, 32, None), (5000, 400, None), (4000, 2000, None), (1_000_000, 20, 2)]
        ),
    ],
)
def test_speed(compare, count, columns, target):
    """Only ours gives reasons."""
    rows, ecod = seeded_rows(count, columns), pytest.importorskip("pyod.models.ecod").ECOD

    def forest():
        with joblib.parallel_config("threading", n_jobs=-1 if count > 10_000 else 1):  # Scoring ignores n_jobs.
            return forest_scores(rows)

    peers = {"Isolation forest": forest, "PyOD's ECOD": lambda: ecod().fit(rows)}
    compare.speed(f"find_outliers, {count:,}×{columns:,}", lambda: find_outliers(rows), peers, target)
