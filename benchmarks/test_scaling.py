"""The central comparison: Deep SVDD beside the kernel solvers, as rows and columns grow."""

import importlib.util
import pickle
from functools import partial
from itertools import product

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

import fastsvdd
from benchmarks.support.comparison import format_seconds, timed
from benchmarks.support.growth import crossing, exponent, series
from benchmarks.support.memory import peak_megabytes
from benchmarks.support.methods import METHODS
from benchmarks.support.results import record, recorded
from benchmarks.support.tables import data_path, seeded_rows

EPOCHS = 10
SETTINGS = {
    "DeepSVDD": {"epochs": EPOCHS},
    "DeepSVDD, 64-32": {"epochs": EPOCHS},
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
DETECTS = 70  # A fit with a lower AUC meets no target, however quick it is.
LARGEST = ("11_donors", "16_http", "33_skin", "8_celeba")
TIMED = ("DeepSVDD", "KernelSVDD", "OneClassSVM", "scikit-learn OneClassSVM", "cvxpy")
TESTED = 3000  # Normal rows, and at most as many anomalies.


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


def sweep(name, shapes, axis, patience):
    """The method goes on while its growth so far predicts a time within ``patience`` seconds.

    Its results replace its earlier ones, so that the methods can be run one at a time.
    """
    pytest.importorskip(NEEDS.get(name, "fastsvdd"))
    METHODS[name](0, **SETTINGS[name]).fit(seeded_rows(200, 4))  # First-call costs.
    own, others = [], [result for result in recorded(axis) or [] if result["method"] != name]
    for count, columns in shapes:
        if own:
            power = max(1, exponent(*series(own[-2:], name, axis, "fit"))) if len(own) > 1 and axis == "rows" else 1
            growth = count * columns / (own[-1]["rows"] * own[-1]["columns"]) if axis == "rows" else 8
            if own[-1]["fit"] * growth**power + own[-1]["scoring"] > patience:
                break
        own.append(measure(name, seeded_rows(count, columns, dtype=np.float32)))
        record(axis, sorted(others + own, key=lambda result: list(SETTINGS).index(result["method"])))
    return own


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[] if name in ("DeepSVDD, 64-32", *SOLVERS) else pytest.mark.long) for name in SETTINGS],
)
def test_growth_with_rows(compare, request, name):
    long, is_judged = request.config.getoption("long"), name.startswith("DeepSVDD") and "epochs" in SETTINGS[name]
    patience = request.config.getoption("patience") or (6 if not long else 600 if is_judged else 60)
    shapes = [(count, 10) for count in ROWS if long or count <= 200_000]
    results = compare.once(lambda: sweep(name, shapes, "rows", patience))
    last, power = results[-1], exponent(*series(results, name, "rows", "fit"))
    work = f"{name}: fit time's growth, up to {last['rows']:,} rows"
    note = f"{format_seconds(last['fit'])} for an AUC of {last['auc']:.1f}"
    compare.figure(work, f"n^{power:.2f}", "n^1.1" * is_judged, power <= 1.1 and last["auc"] > DETECTS, note=note)
    if is_judged:
        aucs = np.array([result["auc"] for result in results if result["rows"] >= 20_000])
        fall, course = (np.maximum.accumulate(aucs) - aucs).max(), ", ".join(f"{auc:.1f}" for auc in aucs)
        compare.figure("The same, AUC's largest fall from 20,000 rows on", f"{fall:.1f}", "1", fall <= 1, note=course)
        compare.figure("The same, the last AUC", f"{aucs[-1]:.1f}", "83" * (last["rows"] == ROWS[-1]), aucs[-1] >= 83)
    ours = {result["rows"]: result for result in recorded("rows") if result["method"] == "DeepSVDD, 64-32"}
    if name in SOLVERS and (deep := ours.get(last["rows"])):
        faster = crossing(recorded("rows"), "DeepSVDD, 64-32", name)
        note = f"AUC {deep['auc']:.1f} and {last['auc']:.1f}; faster {faster}"
        compare.times(f"DeepSVDD.fit, 64-32, {last['rows']:,}×10", deep["fit"], name, last["fit"], None, note)
        compare.times("The same models scoring 10,000 rows", deep["scoring"], name, last["scoring"], None)


@pytest.mark.long
@pytest.mark.parametrize("name", SETTINGS)
def test_growth_with_columns(compare, request, name):
    shapes = [(2000, columns) for columns in (2, 16, 128, 784, 3072)]
    results = compare.once(lambda: sweep(name, shapes, "columns", request.config.getoption("patience") or 60))
    last, power = results[-1], exponent(*series(results, name, "columns", "fit"))
    note = f"{format_seconds(last['fit'])} for an AUC of {last['auc']:.1f}"
    compare.figure(f"{name}: fit time's growth, up to {last['columns']:,} columns", f"d^{power:.2f}", note=note)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("table", LARGEST)
def test_auc_against_fit_time(compare, request, table):
    """Each method at its defaults, on ever more of a table's normal rows. Others test, beside anomalies."""
    with np.load(data_path(f"adbench/{table}.npz")) as data:
        order = np.random.default_rng(0).permutation(len(data["y"]))
        rows, labels = data["X"][order].astype(np.float64), data["y"][order] == 1
    normal, patience = rows[~labels], request.config.getoption("patience") or 60
    scaler = StandardScaler().fit(normal[TESTED:])
    train, test = (
        scaler.transform(normal[TESTED:]),
        scaler.transform(np.vstack([normal[:TESTED], rows[labels][:TESTED]])),
    )

    def course(name):
        METHODS[name](0).fit(train[:100])  # First-call costs.
        for count in sorted({min(count, len(train)) for count in (1000, 4000, 16_000, 64_000, 256_000, len(train))}):
            model = METHODS[name](0)
            fit, _ = timed(partial(model.fit, train[:count]))
            scoring, scores = timed(partial(model.anomaly_score, test))
            auc = 100 * roc_auc_score(np.arange(len(test)) >= TESTED, scores)
            yield {"table": table, "method": name, "rows": count, "fit": fit, "scoring": scoring, "auc": auc}
            if (fit + scoring) * (4 if name.startswith("Deep") else 16) > patience:
                return

    names = [name for name in TIMED if importlib.util.find_spec(NEEDS.get(name, "fastsvdd"))]
    results = compare.once(lambda: [result for name in names for result in course(name)])
    record("fit_time", [result for result in recorded("fit_time") or [] if result["table"] != table] + results)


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
