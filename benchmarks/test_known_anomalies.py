"""FastSVDD with a few known anomalies, beside CatBoost. Its constants were chosen without every second table."""

from functools import partial

import numpy as np
import pytest
from sklearn.cluster import KMeans

import fastsvdd
from benchmarks.support.results import record, recorded
from benchmarks.support.tables import Split, macrodata, seeded_rows, splits, with_known_anomalies

pytestmark = pytest.mark.filterwarnings("ignore")
COLLECTIONS = {"ADBench": partial(splits, (0,)), "MacrOData": macrodata}
LEAST_LEAD = {3: 2, 10: 1, 50: -0.5}  # Over CatBoost's mean AUC, by the number of known anomalies.


def ours(rows, known=None):
    return fastsvdd.FastSVDD(random_state=0).fit(rows, anomalies=known)


def catboost(rows, known):
    model = pytest.importorskip("catboost").CatBoostClassifier(
        300, random_seed=0, thread_count=fastsvdd.info()["threads"], verbose=0, allow_writing_files=False
    )
    return model.fit(np.concatenate([rows, known]), np.repeat([0, 1], [len(rows), len(known)]))


def means(results):
    """Of all tables' results, and of those of the tables that were set aside. Each begins with its table's number."""
    results = np.array(results)
    return results[:, 1:].mean(axis=0), results[results[:, 0] % 2 == 1, 1:].mean(axis=0)


@pytest.mark.parametrize("columns", [5, 20, 60])
def test_fit(compare, columns):
    rows, known = seeded_rows(2000, columns), seeded_rows(10, columns, 1) + 1
    work = f"FastSVDD.fit, 2,000×{columns} and 10 known anomalies"
    compare.speed(work, partial(ours, rows, known), {"CatBoost, 300 trees": partial(catboost, rows, known)}, 10)


@pytest.mark.parametrize(("count", "columns"), [(200_000, 20), (1, 20), (20_000, 400)])
def test_scoring(compare, count, columns):
    train, rows = seeded_rows(2000, columns, 1), seeded_rows(count, columns, dtype=np.float32)
    taught, plain = (partial(ours(train, known).anomaly_score, rows) for known in (train[:10] + 1, None))
    compare.speed(f"FastSVDD scoring with known anomalies, {count:,}×{columns}", taught, {"without": plain}, 1 / 1.2)


@pytest.mark.long
@pytest.mark.parametrize("count", LEAST_LEAD)
@pytest.mark.parametrize("collection", COLLECTIONS)
def test_accuracy(compare, collection, count):
    """CatBoost's AUCs take minutes, so they are kept in results/catboost.json."""
    kept = recorded("catboost") or {}

    def study():
        for number, whole in enumerate(COLLECTIONS[collection]()):
            if whole.labels.sum() >= count + 15:
                split, known = with_known_anomalies(whole, count)
                if (key := f"{split.name} {count}") not in kept:
                    kept[key] = split.auc(catboost(split.train, known).predict(split.test, "RawFormulaVal"))
                model = ours(split.train, known)
                scores = model.anomaly_score(split.test)
                yield number, split.auc(scores), kept[key], (scores[split.labels == 0] > model.threshold_).mean()

    (auc, theirs, rate), (unseen_auc, unseen_theirs, _) = means(compare.once(lambda: list(study())))
    record("catboost", kept)
    compare.figure(
        f"Mean AUC on {collection} with {count} known anomalies",
        f"{auc:.1f}",
        f"{LEAST_LEAD[count]:+}",
        auc - theirs >= LEAST_LEAD[count],
        "CatBoost, 300 trees",
        f"{theirs:.1f}",
        f"{unseen_auc:.1f} and {unseen_theirs:.1f} on the tables set aside; {rate:.1%} false alarms for 5%",
    )


def other_clusters(split):
    """k-means finds three kinds of anomaly. Up to ten of one kind are known, and the other kinds are to be found."""
    anomalies = split.test[split.labels == 1][:1000]
    kinds = KMeans(3, random_state=0).fit_predict(anomalies.clip(-4, 4))
    for kind in range(3):
        if (kinds == kind).sum() >= 5 and (kinds != kind).sum() >= 8:
            yield anomalies[kinds == kind][:10], anomalies[kinds != kind]


def moved_columns(split):
    """Ten real anomalies are known. Normal rows with one column moved by three deviations are to be found."""
    rng, rows = np.random.default_rng(0), split.test[split.labels == 0][-300:].copy()
    columns = rng.choice(np.flatnonzero(split.train.std(axis=0)), len(rows))
    rows[np.arange(len(rows)), columns] += rng.choice([-3, 3], len(rows))
    yield with_known_anomalies(split, 10)[1], rows


@pytest.mark.long
@pytest.mark.parametrize("tasks", [other_clusters, moved_columns])
@pytest.mark.parametrize("collection", COLLECTIONS)
def test_faults_of_other_kinds(compare, collection, tasks):
    def study():
        for number, split in enumerate(COLLECTIONS[collection]()):
            train, normal, aucs = split.train[:2000], split.test[split.labels == 0][:2000], []
            plain = ours(train)
            for known, others in tasks(split) if split.labels.sum() >= 25 else ():
                rows = np.concatenate([normal, others])
                task = Split(split.name, 0, train, rows, np.arange(len(rows)) >= len(normal))
                aucs.append([task.auc(model.anomaly_score(rows)) for model in (ours(train, known), plain)])
            if aucs:
                yield number, *np.mean(aucs, axis=0)

    (auc, plain), (unseen, unseen_plain) = means(compare.once(lambda: list(study())))
    work = f"Mean AUC on faults unlike the known ones, {collection}, {tasks.__name__.replace('_', ' ')}"
    note = f"{unseen:.1f} and {unseen_plain:.1f} on the tables set aside"
    compare.figure(work, f"{auc:.1f}", "at most 2 below", auc >= plain - 2, "without labels", f"{plain:.1f}", note)


@pytest.mark.long
def test_a_wrong_label(compare):
    def study():
        for number, whole in enumerate(macrodata()):
            if whole.labels.sum() >= 25:
                split, known = with_known_anomalies(whole, 10)
                models = (ours(split.train[1:], each) for each in (np.vstack([known, split.train[0]]), known))
                yield number, *(split.auc(model.anomaly_score(split.test)) for model in models)

    (wrong, right), _ = means(compare.once(lambda: list(study())))
    work = "Mean AUC on MacrOData with a normal row beside 10 known anomalies"
    compare.figure(work, f"{wrong:.1f}", peer="without that row", theirs=f"{right:.1f}")
