"""What DeepSVDD detects on real data with one configuration, and what more training does to it."""

from functools import partial

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score
from torch import nn

import fastsvdd
from benchmarks import reproduce
from benchmarks.support.comparison import timed
from benchmarks.support.methods import METHODS
from benchmarks.support.results import FOLDER
from benchmarks.support.tables import SEEDS, data_path, macrodata, splits

pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore")]
STEP_ROWS = 128


def auc(name, split, **settings):
    return split.auc(METHODS[name](split.seed, **settings).fit(split.train).anomaly_score(split.test))


def test_adbench(compare):
    """PyOD is so slow that it gets one seed."""
    targets = {"DeepSVDD": 87, "DeepSVDD, soft boundary": 86.5}

    def seconds_and_auc(name, seeds=SEEDS):
        METHODS[name](0).fit(np.eye(20))  # First-call costs.
        return np.mean([timed(partial(auc, name, split)) for split in splits(seeds)], axis=0)

    *ours, theirs = compare.once(lambda: [*map(seconds_and_auc, targets), seconds_and_auc("PyOD DeepSVDD", SEEDS[:1])])
    for (name, target), (seconds, mean) in zip(targets.items(), ours, strict=True):
        compare.figure(
            f"Mean AUC on ADBench, {name}", f"{mean:.2f}", str(target), mean >= target, "PyOD", f"{theirs[1]:.1f}"
        )
        compare.times(f"{name}, fitting and scoring a table", seconds, "PyOD", theirs[0], 8)


def test_macrodata(compare):
    names = ("DeepSVDD", "5 nearest neighbours")
    ours, theirs = np.transpose(compare.once(lambda: [[auc(name, split) for name in names] for split in macrodata()]))
    lead, unseen = (ours - theirs).mean(), (ours - theirs)[2::3].mean()
    note = f"{lead:+.1f}; {unseen:+.1f} on every third table"
    work = "Mean AUC on MacrOData, DeepSVDD"
    compare.figure(work, f"{ours.mean():.1f}", "1.5 above", lead >= 1.5, names[1], f"{theirs.mean():.1f}", note)


@pytest.mark.parametrize("factor", [10, 50])
def test_more_steps(compare, factor):
    """One seed. No rows are held out, so that an epoch's steps are known."""

    def both(split):
        default = METHODS["DeepSVDD"](0, false_alarm_rate=None).fit(split.train)
        per_pass = -(-len(split.train) // STEP_ROWS)
        epochs = round(factor * len(default.loss_curve_) * min(per_pass, 50) / per_pass)  # A default epoch's limit.
        return split.auc(default.anomaly_score(split.test)), auc(
            "DeepSVDD", split, epochs=epochs, false_alarm_rate=None
        )

    results = compare.once(lambda: {split.name: both(split) for split in splits(seeds=(0,))})
    changes = {name: longer - default for name, (default, longer) in results.items()}
    mean, worst = np.mean([*changes.values()]), min(changes, key=changes.get)
    work = f"DeepSVDD at {factor} times the default steps, {len(changes)} ADBench tables"
    compare.figure(f"{work}: change in mean AUC", f"{mean:+.1f}", "no lower", mean >= 0)
    note = ", ".join(f"{name} {change:+.1f}" for name, change in changes.items() if abs(change) > 3)
    compare.figure("The same, on the worst table", f"{changes[worst]:+.1f}", "−3", changes[worst] >= -3, note=note)


def test_mnist(compare):
    data_path("mnist.npz")
    train, train_labels, test, test_labels = reproduce.read_images("mnist")

    def digit_auc(digit, **settings):
        model = fastsvdd.DeepSVDD(random_state=0, **settings).fit(train[train_labels == digit])
        return 100 * roc_auc_score(test_labels != digit, model.anomaly_score(test))

    trained, untrained = np.mean(compare.once(lambda: [(digit_auc(d), digit_auc(d, epochs=0)) for d in range(10)]), 0)
    work, note = "DeepSVDD() on MNIST, mean AUC of ten classes", f"{untrained:.1f} before training"
    compare.figure(work, f"{trained:.1f}", "98", trained >= 98, "the paper", "94.8", note)


def own_loop_aucs(wrap, normal, test, is_anomaly, steps=(600, 6000)):
    """The AUC of a small convolutional network with bias terms, after each number of steps in a plain loop."""
    torch.manual_seed(0)
    blocks = nn.Conv2d(1, 8, 5, 2), nn.ReLU(), nn.Conv2d(8, 16, 5, 2), nn.ReLU()
    network, loss = wrap(nn.Sequential(*blocks, nn.Flatten(), nn.Linear(256, 32))), fastsvdd.nn.SVDDLoss()
    optimizer = torch.optim.Adam(network.parameters(), 1e-3, weight_decay=1e-6, fused=True)
    for step in range(1, steps[-1] + 1):
        optimizer.zero_grad()
        loss(network(normal[torch.randint(len(normal), (32,))])).backward()
        optimizer.step()
        if step in steps:
            yield 100 * roc_auc_score(is_anomaly, loss.anomaly_score(network(test).detach()))


def test_a_frozen_branch_in_a_callers_loop(compare):
    with np.load(data_path("mnist.npz")) as data:
        train, test = (
            torch.from_numpy(data[part][:count]) / 255 for part, count in (("x_train", None), ("x_test", 3000))
        )
        digits, test_digits = data["y_train"], data["y_test"][:3000]

    def mean_aucs(wrap):
        return np.mean([[*own_loop_aucs(wrap, train[digits == d], test, test_digits != d)] for d in (0, 3, 5, 8)], 0)

    ours, plain = compare.once(lambda: [mean_aucs(wrap) for wrap in (fastsvdd.nn.WithFrozenBranch, nn.Sequential)])
    for at, steps in enumerate(("600", "6,000")):
        work = f"WithFrozenBranch in a plain loop, {steps} steps, mean AUC of four MNIST digits"
        compare.figure(work, f"{ours[at]:.1f}", "no lower" * at, ours[1] >= ours[0], "plain", f"{plain[at]:.1f}")


def test_the_papers_table(compare):
    """Reports what ``python -m benchmarks.reproduce mnist`` has left, with or without ``--shorten``."""
    logs = compare.once(lambda: sorted((FOLDER / "reproduction").glob("mnist-paper-*.jsonl")))
    if not logs:
        pytest.skip("needs a run of `python -m benchmarks.reproduce mnist`")
    for log in logs:
        shorten = log.stem.rpartition("-")[2]
        for method, published in zip(reproduce.METHODS, reproduce.EXPERIMENTS["mnist"].published, strict=True):
            if (mean := reproduce.mean_auc(reproduce.read_log(log), method, range(10))) is not None:
                work = f"The paper's recipe on MNIST, {method}" + f", --shorten {shorten}" * (shorten != "1")
                paper = np.mean(published)
                compare.figure(
                    work, f"{mean:.1f}", f"{paper - 0.5:.1f}", mean >= paper - 0.5, "the paper", f"{paper:.1f}"
                )
