"""The central comparison: Deep SVDD beside the kernel solvers, as rows and columns grow."""

import importlib.util
import pickle
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import fastsvdd
from benchmarks.comparison import format_seconds, timed
from benchmarks.growth import crossing, exponent, series
from benchmarks.memory import peak_megabytes
from benchmarks.methods import METHODS
from benchmarks.results import record
from benchmarks.tables import data_path, seeded_rows

EPOCHS = 10
SETTINGS = {
    "DeepSVDD": {"epochs": EPOCHS, "layers": (64, 32)},
    "DeepSVDD, soft boundary": {"epochs": EPOCHS, "layers": (64, 32)},
    "DeepSVDD, default steps": {},
    "FastSVDD": {},
    "OneClassSVM": {},
    "KernelDensity": {},
    "scikit-learn OneClassSVM": {},
    "cvxpy": {},
    "PyOD DeepSVDD": {"epochs": EPOCHS},
}
SOLVERS = ("cvxpy", "scikit-learn OneClassSVM", "OneClassSVM")
NEEDS = {"cvxpy": "cvxpy", "PyOD DeepSVDD": "pyod"}
ROWS = (500, 1000, 2000, 5000, 20_000, 50_000, 200_000, 1_000_000, 10_000_000)


def with_anomalies(columns):
    """5,000 normal rows, and 5,000 in which half of the columns come from another row."""
    rows = seeded_rows(10_000, columns, 1, np.float32)
    rows[5000:, ::2] = rows[:5000, ::2]
    return rows, np.arange(10_000) >= 5000


def measure(name, rows):
    model, (test, labels), fits = METHODS[name](0, **SETTINGS[name]), with_anomalies(rows.shape[1]), []
    megabytes = peak_megabytes(lambda: fits.append(timed(partial(model.fit, rows))[0]))
    fits += [timed(partial(model.fit, rows))[0] for _ in range(2 * (fits[0] < 0.3))]
    scorings = [timed(partial(model.anomaly_score, test))]
    scorings += [timed(partial(model.anomaly_score, test)) for _ in range(2 * (scorings[0][0] < 0.1))]
    return {
        "method": name,
        "rows": len(rows),
        "columns": rows.shape[1],
        "fit": min(fits),
        "scoring": min(seconds for seconds, _ in scorings),
        "memory": megabytes,
        "size": len(pickle.dumps(model)) / 2**20,
        "auc": 100 * roc_auc_score(labels, scorings[0][1]),
    }


def sweep(compare, shapes, axis, patience):
    """Each method goes on while its growth so far predicts a time within ``patience`` seconds."""
    results, names = [], []
    for name in SETTINGS:
        if name in NEEDS and not importlib.util.find_spec(NEEDS[name]):
            compare.figure(f"Scaling, {name}", "skipped: not installed")
        else:
            names.append(name)
            METHODS[name](0, **SETTINGS[name]).fit(seeded_rows(200, 4))  # First-call costs.
    for count, columns in shapes:
        rows = seeded_rows(count, columns, dtype=np.float32)
        for name in names:
            own = [result for result in results if result["method"] == name]
            power = max(1, exponent(*series(own[-2:], name, axis, "fit"))) if len(own) > 1 and axis == "rows" else 1
            growth = rows.size / (own[-1]["rows"] * own[-1]["columns"]) if own else 0
            if (
                not own
                or (own[-1]["fit"] + own[-1]["scoring"]) * growth**power < patience
                or (axis == "columns" and own[-1]["fit"] < patience / 8)
            ):
                results.append(measure(name, rows))
    return results


@pytest.mark.filterwarnings("ignore:The network has collapsed")
def test_growth_with_rows(compare, request):
    long = request.config.getoption("long")
    shapes = [(count, 10) for count in ROWS if long or count <= 200_000]
    results = compare.once(lambda: sweep(compare, shapes, "rows", 60 if long else 14))
    record("rows", results)
    for name in dict.fromkeys(result["method"] for result in results):
        last = [result for result in results if result["method"] == name][-1]
        power, deep = (
            exponent(*series(results, name, "rows", "fit")),
            name.startswith("DeepSVDD") and "epochs" in SETTINGS[name],
        )
        work = f"{name}: fit time's growth, up to {last['rows']:,} rows ({format_seconds(last['fit'])})"
        compare.figure(work, f"n^{power:.2f}", "n^1.1" * deep, power <= 1.1)
    by_rows = {(result["method"], result["rows"]): result for result in results}
    for solver in (name for name in SOLVERS if (name, ROWS[0]) in by_rows):
        most = max(count for name, count in by_rows if name == solver)
        ours, theirs = by_rows["DeepSVDD", most], by_rows[solver, most]
        note = f"AUC {ours['auc']:.1f} and {theirs['auc']:.1f}; faster {crossing(results, 'DeepSVDD', solver)}"
        compare.times(f"DeepSVDD.fit, {most:,}×10", ours["fit"], solver, theirs["fit"], None, note)
        compare.times("The same models scoring 10,000 rows", ours["scoring"], solver, theirs["scoring"], None)


@pytest.mark.long
def test_growth_with_columns(compare):
    shapes = [(2000, columns) for columns in (2, 16, 128, 784, 3072)]
    results = compare.once(lambda: sweep(compare, shapes, "columns", 60))
    record("columns", results)
    for name in dict.fromkeys(result["method"] for result in results):
        compare.figure(
            f"{name}: fit time's growth with columns", f"d^{exponent(*series(results, name, 'columns', 'fit')):.2f}"
        )


@pytest.mark.long
def test_a_million_rows_exactly(compare):
    rows, model = seeded_rows(1_000_000, 10), fastsvdd.OneClassSVM(nu=0.01)
    seconds, megabytes = compare.once(lambda: timed(lambda: peak_megabytes(partial(model.fit, rows))))
    compare.figure("OneClassSVM.fit, 1M×10, ν = 0.01", format_seconds(seconds), "converged", model.fit_status_ == 0)
    compare.figure("The same, memory above the data", f"{megabytes:.0f} MB", "1 GB", megabytes < 1000)


DIMENSIONED = ("DeepSVDD", "DeepSVDD, soft boundary", "FastSVDD", "KernelSVDD", "KernelDensity")


def aucs(train, test, labels, **key):
    """Every method with its defaults. The kernel methods see an image as one row of pixels."""
    for name in DIMENSIONED:
        parts = [part.reshape(len(part), -1) if name.startswith("Kernel") else part for part in (train, test)]
        yield {
            "method": name,
            "auc": 100 * roc_auc_score(labels, METHODS[name](0).fit(parts[0]).anomaly_score(parts[1])),
            **key,
        }


def show_last(compare, results, what):
    most = max(result["columns"] for result in results)
    for name in DIMENSIONED:
        compare.figure(f"AUC {what}, {most:,} columns, {name}", f"{series(results, name, 'columns', 'auc')[1][-1]:.1f}")


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_noise_columns(compare):
    def study():
        rng, (test, labels) = np.random.default_rng(0), with_anomalies(10)
        for noise in (0, 10, 30, 100, 300, 1000):
            parts = (
                np.column_stack([part, rng.normal(size=(len(part), noise))]) for part in (seeded_rows(5000, 10), test)
            )
            yield from aucs(*parts, labels, columns=10 + noise)

    results = compare.once(lambda: list(study()))
    record("noise", results)
    show_last(compare, results, "with noise")


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_image_resolution(compare):
    """CIFAR-10: 1,000 training images of each of the first five classes in turn, and 2,000 test images."""
    with np.load(data_path("cifar10.npz")) as data:
        images, labels, test, test_labels = (data[part] for part in ("x_train", "y_train", "x_test", "y_test"))

    def study():
        for side, normal in product((4, 8, 16, 32), range(5)):
            parts = images[labels == normal][:1000], test[:2000]
            shrunk = (
                torch.nn.functional.avg_pool2d(torch.from_numpy(part) / 255, 32 // side).numpy() for part in parts
            )
            yield from aucs(*shrunk, test_labels[:2000] != normal, columns=3 * side**2)

    results = compare.once(lambda: list(study()))
    record("resolution", results)
    show_last(compare, results, "on CIFAR-10")
