"""Two real processes on loopback."""

import pickle
import socket

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import fastsvdd
from tests.detectors import SPHERES
from tests.distributed_job import FRAME, FRESH, ROWS, write_folders
from tests.support import gaussian, moved, run_python

pytestmark = [pytest.mark.heavy, pytest.mark.parametrize("name", SPHERES)]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    write_folders(folder)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    run_python("-m", "torch.distributed.run", *options, "-m", "tests.distributed_job", folder, GLOO_SOCKET_IFNAME="lo")
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(2)]


@pytest.mark.parametrize("case", ["uneven", "empty", "few"])
def test_every_rank_ends_with_the_same_model(ranks, name, case):
    first, second = (results[name, case] for results in ranks)
    assert (first.threshold_, first.radius_) == (second.threshold_, second.radius_)
    assert np.array_equal(first.anomaly_score(FRESH), second.anomaly_score(FRESH))


@pytest.mark.parametrize("case", ["uneven", "empty"])
def test_the_model_knows_all_ranks_rows(ranks, name, case):
    model = ranks[0][name, case]
    assert 0.02 < model.is_anomaly(FRESH).mean() < 0.09
    assert model.is_anomaly(moved(FRESH, 1, 7)).mean() > 0.9
    if name == "fast":
        alone = fastsvdd.FastSVDD(random_state=0).fit(ROWS)
        np.testing.assert_allclose(model.anomaly_score(FRESH), alone.anomaly_score(FRESH), rtol=0.02)


def test_each_rank_reads_its_share_of_a_folder_that_all_were_given(ranks, name):
    name = name if name == "fast" else "one-class"
    fresh = pd.DataFrame(FRESH, columns=list("abcd")).assign(site="north")
    # The digest is a sum over the rows, so a file that two ranks read would change it.
    assert ranks[0][name, "shared"].model_.digest == ranks[0][name, "own"].model_.digest
    for case in ("shared", "one"):
        first, second = (results[name, case] for results in ranks)
        assert np.array_equal(first.anomaly_score(fresh), second.anomaly_score(fresh))
        assert first.is_anomaly(fresh).mean() < 0.15
    for site in ("east", "west"):
        assert ranks[1][name, "shared"].is_anomaly(fresh[:1500].assign(site=site)).mean() < 0.4


def test_validation_counts_all_ranks_labels(ranks, name):
    rows, labels = np.concatenate([FRESH[:200], moved(FRESH[:200], 1, 3)]), np.arange(400) >= 200
    for model in (results["validated"] for results in ranks):
        assert roc_auc_score(labels, model.anomaly_score(rows)) == pytest.approx(
            model.validation_curve_.max(), abs=1e-3
        )


def test_one_ranks_known_anomalies_serve_all(ranks, name):
    first, second = (results[name, "known"].anomaly_score(FRESH) for results in ranks)
    assert np.array_equal(first, second)
    if name == "fast":
        alone = fastsvdd.FastSVDD(random_state=0).fit(ROWS, anomalies=moved(ROWS[:9], 1, 2))
        np.testing.assert_allclose(first, alone.anomaly_score(FRESH), rtol=0.05)
        first, second, fresh = *(results["wide"] for results in ranks), gaussian(500, 130, 9)
        assert np.array_equal(first.p_value(fresh), second.p_value(fresh))
        assert first.is_anomaly(fresh).mean() < 0.1 < first.is_anomaly(fresh + 1).mean()


def test_categories_are_global(ranks, name):
    assert ranks[0][name, "categories"].is_anomaly(FRAME[900:]).mean() < 0.3


@pytest.mark.parametrize(("case", "cause"), [("nan", "column 2 is NaN"), ("widths", "differ"), ("not rows", "text")])
def test_bad_input_on_one_rank_is_an_error_on_all(ranks, name, case, cause):
    assert all(cause in results[name, case] for results in ranks)


def test_a_missing_process_group_is_explained(name):
    with pytest.raises(RuntimeError, match="torchrun"):
        SPHERES[name](distributed=True).fit(ROWS)
