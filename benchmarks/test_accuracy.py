"""Detection, false alarms and explanations on the real tables, by the protocol of benchmarks/support/tables.py."""

from functools import partial
from itertools import chain

import numpy as np
import pytest
from sklearn.cluster import KMeans

from benchmarks.support.comparison import timed
from benchmarks.support.methods import METHODS, OURS
from benchmarks.support.results import record
from benchmarks.support.tables import contaminated, macrodata, splits

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore")]
AUC_TARGETS = {"FastSVDD": 86.6, "KernelSVDD": 85.5, "KernelDensity": 85.5}
COMPARED = [*OURS, "5 nearest neighbours", "Isolation forest", "LOF", "SGDOneClassSVM, Nyström"]


def trial(name, split, **settings):
    model = METHODS[name](split.seed, **settings)
    fit, _ = timed(partial(model.fit, split.train))
    scoring, scores = timed(partial(model.anomaly_score, split.test))
    return {
        "method": name,
        "table": split.name,
        "seed": split.seed,
        "auc": split.auc(scores),
        "fit": fit,
        "scoring": scoring,
    }


def mean(results, name, field):
    return np.mean([result[field] for result in results if result["method"] == name])


def test_accuracy_against_time(compare):
    results = compare.once(lambda: [trial(name, split) for split in splits() for name in COMPARED])
    record("accuracy", results)
    for name, target in AUC_TARGETS.items():
        auc = mean(results, name, "auc")
        compare.figure(f"Mean AUC on ADBench, {name}", f"{auc:.1f}", str(target), auc >= target)


@pytest.mark.parametrize("name", AUC_TARGETS)
def test_heavy_tailed_tables(compare, name):
    """``FastSVDD``'s features were chosen without every third table."""

    def study():
        return [(trial(name, split)["auc"], trial("5 nearest neighbours", split)["auc"]) for split in macrodata()]

    ours, theirs = np.transpose(compare.once(study))
    lead, unseen = (ours - theirs).mean(), (ours - theirs)[2::3].mean()
    compare.figure(
        f"Mean AUC on MacrOData, {name}",
        f"{ours.mean():.1f}",
        "2.5 above" * (name == "FastSVDD"),
        lead >= 2.5,
        "5 nearest neighbours",
        f"{theirs.mean():.1f}",
        f"{lead:+.1f}; {unseen:+.1f} on every third table",
    )


def test_anomalies_among_the_training_rows(compare):
    def study():
        for split in map(contaminated, splits()):
            yield trial("FastSVDD", split, nu=0.1)["auc"], trial("5 nearest neighbours", split)["auc"]

    ours, theirs = np.mean(compare.once(lambda: list(study())), axis=0)
    compare.figure(
        "Mean AUC with 5% anomalies in training, nu=0.1", f"{ours:.1f}", "83", ours >= 83, "neighbours", f"{theirs:.1f}"
    )


ORDERS = {
    "as given": lambda rows: np.arange(len(rows)),
    "sorted by the first column": lambda rows: rows[:, 0],
    "sorted by cluster": lambda rows: KMeans(min(10, len(rows)), random_state=0).fit_predict(rows),
}


@pytest.mark.parametrize("name", OURS)
@pytest.mark.parametrize("order", ORDERS)
@pytest.mark.parametrize("rate", [0.05, 0.01])
def test_false_alarms(compare, name, order, rate):
    """Every fit counts, even one that warned of too few rows for the rate."""

    def flagged(split):
        train = split.train[np.argsort(ORDERS[order](split.train), kind="stable")]
        model = METHODS[name](split.seed, false_alarm_rate=rate).fit(train)
        return model.is_anomaly(split.test[split.labels == 0][:10_000]).mean()

    rates = compare.once(lambda: {split.name: flagged(split) for split in chain(splits(seeds=(0,)), macrodata())})
    (median, high), worst = np.percentile([*rates.values()], [50, 90]), max(rates, key=rates.get)
    compare.figure(
        f"False alarms at {rate:.0%}, {name}, rows {order}: median; 90th percentile",
        f"{median:.2%}; {high:.2%}",
        "±20%; under twice",
        abs(median / rate - 1) <= 0.2 and high < 2 * rate,
        note=f"worst {rates[worst]:.1%}, on {worst}",
    )


@pytest.mark.parametrize("name", OURS)
def test_explanations(compare, name):
    def study():
        for split in splits(seeds=(0,)):
            model = METHODS[name](0, false_alarm_rate=0.05).fit(split.train[:5000])
            yield moved_column_first(model, split), broken_pair_first(model, split)

    moved, broken = np.nanmean(compare.once(lambda: list(study())), axis=0)
    is_fast = name == "FastSVDD"
    work, met = f"explain ranks first a moved column; a broken pair, {name}", moved >= 0.9 and broken >= 0.8 * is_fast
    compare.figure(work, f"{moved:.0%}; {broken:.0%}", "90%; 80%" if is_fast else "90%", met)


def moved_column_first(model, split):
    """Each of 200 normal rows has a random column moved by 6 deviations, up or down."""
    rng, rows = np.random.default_rng(0), split.test[split.labels == 0][:200].copy()
    columns = rng.choice(np.flatnonzero(split.train.std(axis=0)), len(rows))
    rows[np.arange(len(rows)), columns] += rng.choice([-6, 6], len(rows))
    return np.mean(model.explain(rows).argmax(axis=1) == columns)


def broken_pair_first(model, split):
    """The most correlated pair, if above 0.7: one column takes its value from the opposite quantile, in rows where
    that moves it by a deviation or more."""
    correlations = np.abs(np.triu(split.train.T @ split.train / len(split.train), 1))
    pair = np.unravel_index(correlations.argmax(), correlations.shape)
    rows, ordered = split.test[split.labels == 0][:400].copy(), np.sort(split.train[:, pair[0]])
    opposite = ordered[::-1][np.searchsorted(ordered, rows[:, pair[0]]).clip(0, len(ordered) - 1)]
    far = np.abs(opposite - rows[:, pair[0]]) >= 1
    if correlations[pair] < 0.7 or not far.any():
        return np.nan
    rows[:, pair[0]] = opposite
    return np.isin(model.explain(rows[far]).argmax(axis=1), pair).mean()
