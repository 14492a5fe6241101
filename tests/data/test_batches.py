"""Loaders, Arrow datasets and other iterables of batches as X."""

from collections import Counter

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.dataset
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset, SubsetRandomSampler, TensorDataset

from fastsvdd import DeepSVDD, FastSVDD, KernelSVDD
from tests.detectors import every_detector
from tests.support import gaussian

ROWS = torch.from_numpy(gaussian(300, 4)).float()
LABELLED = TensorDataset(ROWS, torch.arange(300))
FRAME = pd.DataFrame({"flow": gaussian(300, 1)[:, 0], "mode": ["a"] * 200 + ["b", "c"] * 50})


class Items(IterableDataset):
    def __init__(self, items):
        self.items = items

    def __iter__(self):
        return iter(self.items)


def one_buffer():
    buffer = np.empty((50, 4), np.float32)
    for batch in ROWS.split(50):
        buffer[:] = batch.numpy()
        yield buffer


ARRAYS = {
    "shuffled loader": lambda: DataLoader(LABELLED, 64, shuffle=True),
    "drop_last": lambda: DataLoader(LABELLED, 64, shuffle=True, drop_last=True),
    "views and one-hot labels": lambda: DataLoader([([row, -row], torch.eye(7)[0]) for row in ROWS], 64),
    "batch sampler": lambda: DataLoader(LABELLED, batch_sampler=[range(100, 300), range(100)]),
    "loader of dicts": lambda: DataLoader([{"pixels": row, "label": 1} for row in ROWS], 64),
    "loader of a stream": lambda: DataLoader(Items(ROWS), 64),
    "generator of pairs": lambda: ((batch.numpy(), None) for batch in ROWS.split(70)),
    "single rows": lambda: iter(ROWS),
    "one buffer": one_buffer,
}
TABLES = {
    "pandas": lambda: (FRAME[start : start + 100] for start in (0, 100, 200)),
    "polars": lambda: pl.from_pandas(FRAME).iter_slices(70),
    "lazy frame": lambda: pl.from_pandas(FRAME).lazy(),
    "arrow batches": lambda: pa.table(FRAME).to_reader(70),
    "arrow dataset": lambda: pyarrow.dataset.dataset(pa.table(FRAME).to_batches(70)),
    "dicts": lambda: iter(FRAME.to_dict("records")),
    "loader of rows as dicts": lambda: DataLoader(FRAME.to_dict("records"), 64),
    "dict with a tensor": lambda: {"flow": torch.tensor(FRAME.flow, requires_grad=True), "mode": FRAME["mode"]},
    "dicts with tensors": lambda: [{"flow": torch.tensor(x, dtype=float), "mode": mode} for x, mode in FRAME.values],
    "dict of dicts": FRAME.to_dict,
    "record array": lambda: np.asarray(FRAME.to_records(index=False)),
}


@pytest.mark.parametrize("name", ARRAYS | TABLES)
def test_batches_give_the_model_of_all_their_rows(name):
    whole, batches = ROWS.numpy() if name in ARRAYS else FRAME, (ARRAYS | TABLES)[name]
    expected = FastSVDD(random_state=0).fit(whole).anomaly_score(whole)
    model = FastSVDD(random_state=0).fit(batches())
    np.testing.assert_array_equal(model.anomaly_score(whole), expected)
    np.testing.assert_array_equal(model.anomaly_score(batches()), expected)


@every_detector
def test_every_detector_reads_a_generator_once(make):
    np.testing.assert_array_equal(make().fit_predict(iter(ROWS.split(70))), make().fit_predict(ROWS))


def test_a_sampler_chooses_the_rows_and_collate_fn_makes_them():
    loader = DataLoader(
        ROWS, 32, sampler=SubsetRandomSampler(range(200)), collate_fn=lambda rows: torch.stack(rows) + 9
    )
    assert FastSVDD(random_state=0).fit(loader).threshold_ == FastSVDD(random_state=0).fit(ROWS[:200] + 9).threshold_


def test_faults_in_batches_are_named():
    with pytest.raises(ValueError, match="read only once"):
        FastSVDD().fit(iter([]))
    with pytest.raises(ValueError, match=r"size 4 .* size 3"):
        FastSVDD().fit(iter([ROWS, ROWS[:, :3]]))
    for items in (ROWS.tolist(), TensorDataset(ROWS[:, 0], torch.arange(300))):
        with pytest.raises(ValueError, match="lists of single values"):
            FastSVDD().fit(DataLoader(items, 50))
    with pytest.raises(ValueError, match="KernelSVDD"):
        KernelSVDD().fit(iter([torch.rand(9, 1, 8, 8)]))


class Augmented(Dataset):
    """A row is its index, and noise that is new each time."""

    def __init__(self):
        self.reads = Counter()

    def __len__(self):
        return 300

    def __getitem__(self, index):
        self.reads[index] += 1
        return torch.tensor([index * 7 % 300, *torch.randn(3)]), 0


def trained_on(X, epochs=4):
    """The rows of each step of training."""
    seen, network = [], nn.Linear(4, 3, bias=False)
    network.register_forward_pre_hook(lambda layer, inputs: seen.extend(inputs[0].tolist() * layer.training))
    model = DeepSVDD(network=network, epochs=epochs, standardize=False, random_state=0).fit(X)
    return np.array(seen), len(model.model_.calibration.scores)


@pytest.mark.parametrize("workers", [0, pytest.param(1, marks=pytest.mark.heavy)])
@pytest.mark.filterwarnings("ignore:X's column 0 only counts")
def test_deep_svdd_augments_anew_each_epoch_and_holds_out_by_index(workers):
    loader = DataLoader(Augmented(), 32, shuffle=True, num_workers=workers, persistent_workers=bool(workers))
    seen, held = trained_on(loader)
    times = Counter(seen[:, 0])
    assert set(times.values()) == {4}
    assert 0 < len(times) <= 300 - held
    assert len(np.unique(seen, axis=0)) == len(seen)
    assert workers or set(loader.dataset.reads.values()) == {1, 4}
    assert sum(len(rows) for rows, _ in loader) == 300  # The caller's loader is as it was.


@pytest.mark.parametrize("change", [lambda rows: rows.flip(0), lambda rows: rows.repeat(2, 1), lambda rows: rows[1:]])
@pytest.mark.filterwarnings("ignore:X's column 0 only counts")
def test_no_collate_fn_brings_a_held_out_item_into_training(change):
    calls = []

    def collate(items):
        calls.append({int(row[0]) for row, _ in items})
        return change(torch.stack([row for row, _ in items]))

    seen, _ = trained_on(DataLoader(Augmented(), 300, shuffle=True, collate_fn=collate))
    _, fitted, held, *later = (call for call in calls if len(call) > 1)  # Views are first read item by item.
    assert len(held) >= 50
    assert not held & fitted.union(*later, seen[:, 0])


class Reshuffled:
    passes = 0

    def __iter__(self):
        self.passes += 1
        return iter(ROWS[torch.randperm(300)].split(50))


def test_deep_svdd_holds_other_iterables_rows_out_by_content():
    seen, held = trained_on(batches := Reshuffled())
    assert batches.passes == 4
    assert np.unique(seen, axis=0, return_counts=True)[1].tolist() == [4] * (300 - held)


def test_a_loader_over_a_spent_generator_trains_on_its_first_pass():
    seen, held = trained_on(DataLoader(Items(iter(ROWS)), 64))
    assert np.unique(seen, axis=0, return_counts=True)[1].tolist() == [4] * (300 - held)


def test_a_built_in_network_keeps_its_rate_on_a_loader():
    rows = torch.from_numpy(gaussian(2000, 4))
    model = DeepSVDD(random_state=0).fit(DataLoader(rows, 100, shuffle=True))
    assert 0.02 < model.is_anomaly(gaussian(4000, 4, 1)).mean() < 0.09
    assert model.is_anomaly([[0, 9, 0, 0]])


@pytest.mark.parametrize("make", [FastSVDD, KernelSVDD])
def test_two_views_of_each_item_keep_the_false_alarm_rate(make):
    generator = torch.Generator().manual_seed(0)

    def views(items):
        rows = torch.stack(list(items)).repeat(2, 1)
        return rows + 0.05 * torch.randn(rows.shape, generator=generator)

    items, fresh = (torch.from_numpy(gaussian(count, 8, count)) for count in (2000, 3000))
    model = make(random_state=0).fit(DataLoader(items, 64, shuffle=True, collate_fn=views))
    assert 0.025 < model.is_anomaly(views(fresh)).float().mean() < 0.075


def test_the_order_of_a_dict_does_not_choose_its_rows():
    with pytest.raises(ValueError, match=r"\['label', 'x'\] holds the rows"):
        FastSVDD().fit(DataLoader([{"label": torch.eye(3)[0], "x": row} for row in ROWS], 64))
    with pytest.raises(ValueError, match="holds the rows"):
        FastSVDD().fit(DataLoader([{"a": row[0], "b": row[1], "label": torch.ones(1)} for row in ROWS], 64))
    windows = DataLoader([{"label": torch.eye(3)[0], "x": rows} for rows in ROWS.split(5)], 64)
    assert FastSVDD(width=64).fit(windows).model_.schema.row_shape == (5, 4)
