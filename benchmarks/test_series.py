"""SeriesDetector with its defaults, on the public series that docs/performance.md lists, and beside its peers.

The defaults were tuned without every third series of each set, in the order of their names, and checked on all.
The figures for rows of the servers and the pump are at a false alarm rate of 1%.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import count, starmap
from typing import NamedTuple

import numpy as np
import pandas as pd
import pytest
from scipy.signal import lfilter
from sklearn.ensemble import IsolationForest

import fastsvdd
from benchmarks.support.comparison import median_seconds, timed
from benchmarks.support.series_measures import Tally, vus_pr
from benchmarks.support.tables import data_path


class Labelled(NamedTuple):
    name: str
    values: np.ndarray
    labels: np.ndarray
    train: int
    window: int


def labelled_series(folder: str) -> Iterator[Labelled]:
    for path in sorted(data_path(f"series/{folder}").glob("*.npz")):
        with np.load(path) as file:
            yield Labelled(path.stem, file["X"], file["y"].astype(bool), int(file["train"]), int(file.get("window", 0)))


def machine(rows: int, channels: int, seed: int = 0) -> np.ndarray:
    """Noisy cycles with a harmonic, of another period in each channel."""
    rng = np.random.default_rng(seed)
    phases = np.arange(rows)[:, None] * 2 * np.pi / (97 + 31 * np.arange(channels))
    return np.sin(phases) + 0.4 * np.sin(3 * phases + 1) + 0.2 * rng.standard_normal((rows, channels))


@pytest.mark.long
def test_ranking_of_single_channels(compare):
    def study():
        results = []
        for series in labelled_series("tsb_ad"):
            model = fastsvdd.SeriesDetector().fit(series.values[: series.train])
            scores = model.anomaly_score(series.values), model.alarm_score(series.values)
            results.append([vus_pr(series.labels, each, series.window) for each in scores])
        return np.array(results)

    both_ways, back = compare.once(study).T
    published = pd.read_csv(data_path("series/tsb_ad/published.csv"), index_col="series").mean()
    peer = {"peer": f"{published.idxmax()}, as published", "theirs": f"{published.max():.3f}"}
    note = f"{both_ways[2::3].mean():.3f} on the third that was set aside"
    compare.figure(
        f"VUS-PR, {len(back)} series of TSB-AD",
        f"{both_ways.mean():.3f}",
        "0.72",
        both_ways.mean() >= 0.72,
        **peer,
        note=note,
    )
    compare.figure("The same, looking only back", f"{back.mean():.3f}")


@pytest.mark.long
def test_servers(compare):
    def study():
        ranking, tally = {"asd": [], "smd": []}, Tally()
        for series in labelled_series("servers"):
            model = fastsvdd.SeriesDetector(false_alarm_rate=0.01).fit(series.values[: series.train])
            later, labels = series.values[series.train :], series.labels[series.train :]
            ranking[series.name[:3]].append(vus_pr(labels, model.anomaly_score(later), series.window))
            tally.add(labels, model.incidents(later))
        return ranking, tally

    ranking, tally = compare.once(study)
    for name, target in (("asd", 0.70), ("smd", 0.58)):
        mean = np.mean(ranking[name])
        compare.figure(
            f"VUS-PR, {len(ranking[name])} servers of {name.upper()}", f"{mean:.3f}", f"{target:.2f}", mean >= target
        )
    share = tally.caught / tally.faults
    compare.figure(
        "Servers: faults caught", f"{share:.1%}", "70%", share >= 0.7, note=f"{tally.caught} of {tally.faults}"
    )
    compare.figure(
        "Servers: false incidents", str(tally.false), f"{tally.true} (the true ones)", tally.false <= tally.true
    )
    compare.figure("Servers: normal rows inside one", f"{tally.rate:.1%}", "5%", tally.rate <= 0.05)


@pytest.mark.long
def test_pump(compare):
    def study():
        tally = Tally()
        for path in sorted(data_path("series/skab").glob("[ov]*/*.csv")):
            log = pd.read_csv(path, sep=";")
            labels, log = log.anomaly.to_numpy(bool), log.drop(columns=["anomaly", "changepoint"])
            tally.add(labels[400:], fastsvdd.SeriesDetector(false_alarm_rate=0.01).fit(log[:400]).incidents(log[400:]))
        healthy = pd.read_csv(data_path("series/skab/anomaly-free/anomaly-free.csv"), sep=";")
        half = len(healthy) // 2
        return tally, fastsvdd.SeriesDetector(false_alarm_rate=0.01).fit(healthy[:half]).is_anomaly(
            healthy[half:]
        ).mean()

    tally, flagged = compare.once(study)
    best = "Conv-AE, as published"
    compare.figure("SKAB: F1", f"{tally.f1:.3f}", "0.80", tally.f1 >= 0.8, best, "0.78")
    compare.figure(
        "SKAB: normal rows inside an incident", f"{tally.rate:.1%}", "13%", tally.rate <= 0.13, best, "13.6%"
    )
    compare.figure(f"SKAB: faults caught, of {tally.faults}", str(tally.caught), "31", tally.caught >= 31)
    compare.figure("SKAB: false incidents", str(tally.false), "8", tally.false <= 8)
    compare.figure("SKAB's healthy run: rows inside an incident", f"{flagged:.1%}", "3%", flagged <= 0.03)


def labelled_logs() -> Iterator[tuple[str, pd.DataFrame, pd.DataFrame, np.ndarray]]:
    """A collection's name, a training log, the rest of it, and the labels of the rest."""
    for folder in ("metrics", "servers"):
        for series in labelled_series(folder):
            collection = series.name.partition("_")[0]
            with np.load(data_path(f"series/{folder}/{series.name}.npz")) as file:
                step = {"asd": 300, "smd": 60}.get(collection) or int(file["step"])
            times = pd.date_range("2025-01-06", periods=len(series.values), freq=f"{step}s", tz="UTC")
            log = pd.DataFrame(series.values.astype(float), times).add_prefix("channel_")
            yield collection, log[: series.train], log[series.train :], series.labels[series.train :]
    for path in sorted(data_path("series/skab").glob("[ov]*/*.csv")):
        log = pd.read_csv(path, sep=";")
        labels, log = log.anomaly.to_numpy(bool), log.drop(columns=["anomaly", "changepoint", "datetime"])
        yield "skab", log[:400], log[400:], labels[400:]


@pytest.mark.long
def test_pager(compare):
    """The threshold was chosen on each collection's first, third, fifth … series. These are the others."""

    def study():
        tallies, seen = defaultdict(Tally), Counter()
        for collection, healthy, later, labels in labelled_logs():
            seen[collection] += 1
            if seen[collection] % 2 == 0:
                tallies[collection].add(labels, fastsvdd.SeriesDetector().fit(healthy).incidents(later), apart=64)
        return tallies

    tallies = compare.once(study)
    f1s = {name: 2 * each.caught / (each.faults + each.caught + each.false) for name, each in tallies.items()}
    f1, note = np.mean([*f1s.values()]), ", ".join(f"{name} {own:.2f}" for name, own in f1s.items())
    caught = np.mean([each.caught / each.faults for each in tallies.values()])
    inside = np.median([each.rate for each in tallies.values()])
    compare.figure("Pager: mean F1 over incidents, six collections", f"{f1:.3f}", "0.70", f1 >= 0.7, note=note)
    compare.figure("Pager: faults caught, their mean", f"{caught:.1%}", "70%", caught >= 0.7)
    compare.figure("Pager: normal rows inside an incident, their median", f"{inside:.1%}", "1%", inside <= 0.01)


@pytest.mark.parametrize("kind", ["Gaussian", "Poisson", "seasonal", "autoregressive", "Student's t₃"])
def test_pager_on_healthy_logs(compare, kind):
    def count_for(rows: int, channels: int) -> int:
        rng, shape = np.random.default_rng(rows + channels), (2 * rows, channels)
        values = {
            "Gaussian": lambda: rng.standard_normal(shape),
            "Poisson": lambda: rng.poisson(5 * np.arange(1, channels + 1), shape),
            "seasonal": lambda: machine(*shape),
            "autoregressive": lambda: lfilter([1], [1, -0.9], rng.standard_normal(shape), axis=0),
            "Student's t₃": lambda: rng.standard_t(3, shape),
        }[kind]()
        return len(fastsvdd.SeriesDetector().fit(values[:rows]).incidents(values[rows:]))

    sizes = [(2000, 1), (2000, 20), (20_000, 1), (20_000, 5), (200_000, 1)]
    counts, most = compare.once(lambda: list(starmap(count_for, sizes))), 3 if "Student" in kind else 1
    mean, work = np.mean(counts), f"Pager: false incidents in a healthy stretch as long as training, {kind}"
    compare.figure(work, f"{mean:.1f}", str(most), mean < most, note=f"at most {max(counts)}")


@pytest.mark.long
def test_fit_and_score(compare):
    stumpy = pytest.importorskip("stumpy")
    values = machine(2_200_000, 1)[:, 0]

    def ours(scale: int = 1):
        train, test = values[: 20_000 * scale], values[20_000 * scale : 220_000 * scale]
        return fastsvdd.SeriesDetector().fit(train).anomaly_score(test)

    def study():
        stumpy.stump(values[:2000], 100, values[2000:4000], ignore_trivial=False)  # It compiles on its first call.
        theirs = timed(lambda: stumpy.stump(values[20_000:220_000], 100, values[:20_000], ignore_trivial=False))[0]
        return theirs, *median_seconds({"short": ours, "long": lambda: ours(10)}).values()

    theirs, short, long = compare.once(study)
    compare.times("Fit 20,000 rows, score 200,000", short, "STUMPY, one window length", theirs, 20)
    compare.figure("The same with ten times the rows", f"{long / short:.1f}× the time", "10×", long / short <= 10.5)


@pytest.mark.parametrize("kind", ["array", "frame", "frame with times"])
def test_update_of_one_row(compare, kind):
    values = machine(24_096, 8)
    plain = values if kind == "array" else pd.DataFrame(values).add_prefix("sensor_")
    log = plain.assign(at=pd.date_range("2025-01-01", periods=len(values), freq="s")) if "times" in kind else plain
    watch, forest = fastsvdd.SeriesDetector().fit(log[:20_000]).watch(), IsolationForest().fit(plain[:20_000])
    watch.update(log[19_000:20_000])
    rows, turn, one = [log[at : at + 1] for at in range(20_000, len(log))], count(), plain[:1]

    def ours():
        """Long windows are due only now and then, so one row's median time would leave them out."""
        for _ in range(128):
            watch.update(rows[next(turn) % len(rows)])

    seconds = compare.once(lambda: median_seconds({"ours": ours, "theirs": lambda: forest.score_samples(one)}))
    compare.times(
        f"watch.update, one row of 8 channels, {kind}", seconds["ours"] / 128, "IsolationForest", seconds["theirs"], 20
    )
