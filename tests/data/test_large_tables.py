"""Tables that are too large to hold. Here a sample has 4,096 rows, so that 40,000 are a large table."""

import tracemalloc
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.dataset
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.utils.data import DataLoader

import fastsvdd
from fastsvdd import DeepSVDD, FastSVDD, KernelSVDD
from fastsvdd.data import batches
from fastsvdd.data.schema import Accepts, Schema
from fastsvdd.runtime.distributed import Group
from tests.support import gaussian, moved

SAMPLE, COLUMNS = 4096, 6
ROWS = gaussian(40_000, COLUMNS)


@pytest.fixture(autouse=True)
def small_samples(monkeypatch):
    monkeypatch.setattr(batches, "_MOST_ROWS", SAMPLE)


def fast(**parameters):
    return FastSVDD(width=64, random_state=0, **parameters)


def table(rows, site=None):
    sites = site or np.random.default_rng(len(rows)).choice(["north", "south"], len(rows))
    return pd.DataFrame(rows, columns=list("abcdef")).assign(site=sites)


def folder_of(*frames, name="parts"):
    Path(name).mkdir()
    for at, frame in enumerate(frames):
        frame.to_parquet(f"{name}/{at:02}.parquet", index=False)
    return name


def kept(rows, cuts=(), **parameters):
    schema, parts = Schema("", rows.shape[1:], Accepts(gaps=True)), [(None, part) for part in np.split(rows, cuts)]
    pieces = ((schema, np.concatenate([part for _, part in each]), None) for each in batches.in_pieces(parts, SAMPLE))
    return batches.Reservoir(1, keeps_rare=True, **parameters).fill(schema, pieces, Group())[1]


@settings(max_examples=5, derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 12_000), max_size=9).map(sorted))
def test_the_sample_is_even_and_does_not_depend_on_the_batches(cuts):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(batches, "_MOST_ROWS", SAMPLE)
        sample = kept(ROWS[:12_000], cuts)
        assert np.array_equal(sample.positions, kept(ROWS[:12_000]).positions)
    assert np.array_equal(sample.values, ROWS[sample.positions])
    np.testing.assert_allclose(np.bincount(sample.positions // 1000), SAMPLE / 12, atol=3)


ORDINARY = {
    "Gaussian": ROWS,
    "heavy tails": np.exp(ROWS),
    "counts": np.random.default_rng(0).geometric(0.3, ROWS.shape),
    "rare switches": ROWS > 2,
    "a column's sentinel": moved(ROWS, 2, 9999 * (np.arange(len(ROWS)) % 200 == 0)),
}


@pytest.mark.parametrize("rows", ORDINARY.values(), ids=ORDINARY)
def test_tails_and_bad_cells_are_no_rare_kinds(rows):
    assert kept(rows.astype(float)).is_extra.sum() < 20


@pytest.mark.parametrize("shift", [4, [8, 8, 0, 0, 0, 0], 1e6])
@pytest.mark.parametrize("order", ["first", "last", "shuffled"])
def test_a_far_cluster_is_kept_whole_wherever_its_rows_are(shift, order):
    rows, places = np.vstack([gaussian(300, COLUMNS, 1) + shift, ROWS]), np.arange(300 + len(ROWS))
    places = {"first": places, "last": places[::-1], "shuffled": np.random.default_rng(0).permutation(places)}[order]
    assert (places[kept(rows[places]).positions] < 300).sum() > 270


@pytest.mark.parametrize("make", [fast, lambda: DeepSVDD(layers=(64, 32), random_state=0)], ids=["fast", "deep"])
@pytest.mark.parametrize(("shift", "site"), [(8, None), (0, "east")])
def test_a_rare_kind_in_the_last_file_is_learned_and_the_rate_holds(run, make, shift, site):
    frame = table(ROWS)
    model = make().fit(folder_of(frame[:25_000], frame[25_000:], table(gaussian(500, COLUMNS, 1) + shift, site)))
    assert model.is_anomaly(table(gaussian(500, COLUMNS, 2) + shift, site)).mean() < 0.4
    assert 0.03 < model.is_anomaly(table(gaussian(10_000, COLUMNS, 3))).mean() < 0.07
    assert model.is_anomaly(table(gaussian(100, COLUMNS, 4) - 8)).all()


def test_a_cluster_that_touches_the_tails_is_a_kind():
    rows = np.vstack([ROWS, gaussian(300, COLUMNS, 1) + np.array([6, 6, 0, 0, 0, 0])])
    assert (kept(rows).positions >= len(ROWS)).sum() > 270


def test_gaps_hide_no_far_cluster():
    rows = np.vstack([ROWS, gaussian(100, COLUMNS, 1) + 8]) + 1000
    rows[np.random.default_rng(0).random(rows.shape) < 0.3] = np.nan
    assert (kept(rows).positions >= len(ROWS)).sum() > 90


def test_with_nu_a_rare_kind_stays_suspect():
    model = fast(nu=0.01).fit(iter([ROWS, gaussian(250, COLUMNS, 1) + 8]))
    assert model.is_anomaly(gaussian(100, COLUMNS, 2) + 8).all()


def test_every_source_gives_one_model(run):
    frame = pd.concat([table(ROWS[:12_000].round(3)), table(ROWS[:90].round(3), "east")], ignore_index=True)
    frame.to_csv("all.csv", index=False)
    folder, fresh = folder_of(frame[:5001], frame[5001:][frame.columns[::-1]]), table(gaussian(50, COLUMNS, 1), "east")
    expected = fast(missing="impute").fit(frame).anomaly_score(fresh)
    chunks = (frame[start : start + 777] for start in range(0, len(frame), 777))
    for X in ("all.csv", folder, pyarrow.dataset.dataset(folder), chunks, iter(frame.to_dict("records"))):
        assert np.array_equal(fast(missing="impute").fit(X).anomaly_score(fresh), expected)
    assert "on 12,090 rows of 2 files" in run(f"fit {folder} -o other --set width=64").out
    assert np.array_equal(fastsvdd.load("other").anomaly_score(fresh), expected)
    assert "These are the training rows" in run("score other all.csv -o out.csv").err


def test_the_command_leaves_out_labels_and_groups_in_every_piece(run):
    frame = table(ROWS).assign(bad=np.arange(len(ROWS)) % 100 == 0, shop=np.arange(len(ROWS)) // 400)
    frame.loc[frame.bad, list("abcdef")] += 8
    frame.loc[30_001, "c"] = np.nan
    report = run(
        f"fit {folder_of(frame, frame[:9].assign(late=1))} -o other --label bad --group shop --set width=64"
    ).out
    for text in ("401 labelled", "Groups: 100", "imputed: c (1)", "late (not in the first file)", "Sample: 4,"):
        assert text in report
    assert fastsvdd.load("other").is_anomaly(frame[frame.bad]).all()


def test_groups_follow_the_sample():
    groups = np.arange(len(ROWS)) % 80
    offsets = 3 * gaussian(480, COLUMNS, 1)
    model = fast().fit(iter([ROWS / 10 + offsets[groups]]), groups=groups)
    assert model.is_anomaly(ROWS[:400] / 10 + offsets[80:]).mean() < 0.15


def test_rows_in_time_keep_their_rate():
    def series(seed):
        return pd.DataFrame(gaussian(40_000, COLUMNS, seed)).ewm(alpha=0.01).mean()[500:].to_numpy()

    model = FastSVDD(random_state=0).fit(iter([series(0)]))
    assert 0.015 < model.is_anomaly(series(1)[::10]).mean() < 0.1


@pytest.mark.parametrize("half_life", [200, 2000])
def test_a_half_life_counts_all_rows(half_life):
    model = fast(half_life=half_life).fit(iter([moved(ROWS[:15_000], 0, 9), ROWS[15_000:]]))
    assert model.is_anomaly(moved(ROWS[:200], 0, 9)).mean() > 0.9
    assert 0.02 < model.is_anomaly(gaussian(4000, COLUMNS, 1)).mean() < 0.09


def test_a_low_rate_gets_a_larger_sample():
    scores = fast(false_alarm_rate=1e-3).fit(iter([ROWS, -ROWS])).model_.calibration.scores
    assert len(scores) == pytest.approx(20 / 1e-3, rel=0.01)


def test_a_sample_of_narrow_rows_embeddings_or_photographs_takes_bounded_memory(monkeypatch):
    monkeypatch.undo()
    megabytes = [batches.sample_rows(width) * width * 4 / 1e6 for width in (20, 768, 3 * 224 * 224)]
    assert np.less(megabytes, [11, 70, 620]).all()


def test_a_bad_cell_in_a_later_piece_is_named_by_its_row():
    rows = ROWS.copy()
    rows[30_000, 2] = np.nan
    with pytest.raises(ValueError, match="column 2 is NaN in row 30000"):
        fast().fit(iter(np.split(rows, 40)))


def test_memory_does_not_grow_with_the_rows():
    def peak(passes):
        tracemalloc.start()
        fast().fit(ROWS[:8000] + at / 100 for at in range(passes))
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert peak(15) < 1.3 * peak(3)


def test_an_epoch_over_a_large_loader_has_all_rows_that_are_not_held_out():
    seen, network = [], nn.Linear(2, 3, bias=False)
    network.register_forward_pre_hook(lambda layer, inputs: seen.extend(inputs[0][:, 0].tolist() * layer.training))
    loader = DataLoader(torch.stack([torch.randperm(9000).float(), torch.randn(9000)], 1), 500)
    model = DeepSVDD(network=network, epochs=2, batch_size=500, standardize=False, random_state=0).fit(loader)
    others = 9000 - len(model.model_.calibration.scores)
    assert (len(set(seen)), len(seen)) == (others, 2 * others)


def test_a_kernel_method_learns_all_rows_or_refuses_before_it_reads_them(run, monkeypatch):
    folder = folder_of(table(ROWS[:9000]), table(ROWS[:9]))
    monkeypatch.setattr("os.sysconf", lambda name: 1500, raising=False)  # Its square is the memory.
    assert KernelSVDD(nu=0.01, gamma=0.1).fit(folder).model_.scorer.shape_fit[0] == 9009
    table(ROWS).assign(a="a word, which is never read").to_parquet(f"{folder}/99.parquet")
    with pytest.raises(MemoryError, match=r"about 49,009 rows.*FastSVDD"):
        KernelSVDD().fit(folder)
    assert "49,009 rows" in run(f"fit {folder} -o other --method kernel-density", 1).err
    np.save("rows.npy", ROWS)
    with pytest.raises(MemoryError, match="40,000 rows"):
        KernelSVDD().fit(np.load("rows.npy", mmap_mode="r"))


def test_the_bar_counts_the_rows_of_all_files(run, capfd):
    fast(verbose=True).fit(folder_of(table(ROWS[:9000]), table(ROWS[:900])))
    assert "9900/9900" in capfd.readouterr().err


def test_a_column_that_is_new_in_a_later_chunk_is_named_once():
    model = fast().partial_fit(table(ROWS[:300]).drop(columns="site"))
    with pytest.warns(UserWarning, match=r"leaves out site \(not in the first batch\)") as caught:
        model.partial_fit(table(ROWS[300:400])).partial_fit(table(ROWS[400:500]))
    assert len(caught) == 1


@pytest.mark.parametrize("early", [None, "1"])
def test_a_category_whose_words_come_late_is_kept(early):
    frame = table(ROWS[:6000], [early] * 5000 + ["A", "B"] * 500)
    known = fast(missing="impute").fit(frame).model_.schema.categories
    assert {*known[COLUMNS]} == {early, "A", "B"} - {None}
    frame = frame.astype({"site": "category"}) if early else frame
    model = fast(missing="impute").fit(iter([frame[:3000], frame[3000:]]), columns=list(frame))
    assert model.model_.schema.categories == known
