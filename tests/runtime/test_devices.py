"""The Python that is particular to a GPU, under the stand-in device: what is where, and what crosses."""

import gc
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn

import fastsvdd
from fastsvdd import ops
from fastsvdd.runtime import values
from tests.detectors import DETECTORS, SPHERES, every_detector, every_sphere
from tests.stand_in_device import stand_in_device
from tests.support import autocorrelated, gaussian, run_python

GPU = torch.device("cuda", 1)  # Not the current one, so that a bare "cuda" anywhere mixes devices.
ROWS, FRESH = (gaussian(600, 5, seed).astype(np.float32) for seed in (0, 1))
IMAGES = np.random.default_rng(0).integers(0, 256, (120, 3, 16, 16), np.uint8)
PHOTOGRAPHS = IMAGES[:24, :, :, :12].repeat(4, 2).repeat(4, 3)


@pytest.fixture
def gpus():
    with stand_in_device() as mode:
        yield mode


@pytest.fixture
def backbone(tmp_path):
    from tests.photographs import write_backbone  # Here, so that the other tests run without Pillow.

    return write_backbone(tmp_path)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def quick(make, **settings):
    model = make()
    sizes = {name: size for name, size in {"epochs": 2, "width": 64}.items() if name in model.get_params()}
    return model.set_params(**sizes | settings)


def there(values):
    return torch.from_numpy(values).to(GPU)


def bytes_crossing(gpus, work):
    """(up, down)"""
    gpus.uploads.clear(), gpus.downloads.clear()
    work()
    return sum(gpus.uploads), sum(gpus.downloads)


def with_gaps(rows):
    return np.where(gaussian(*rows.shape, 5) > 2, np.nan, rows).astype(np.float32)


def assert_scores_as_on_the_cpu(model, fresh, tmp_path):
    scores = model.anomaly_score(there(fresh))
    assert scores.device == model.is_anomaly(there(fresh)).device == model.explain(there(fresh[:3])).device == GPU
    model.save(tmp_path / "model")
    own = {name: part for name, part in model.get_params(deep=False).items() if isinstance(part, nn.Module)}
    on_cpu = fastsvdd.load(tmp_path / "model", **own).anomaly_score(fresh)
    np.testing.assert_allclose(scores.cpu(), on_cpu, rtol=2e-3, atol=1e-4)


@every_detector
@pytest.mark.parametrize("source", ["tensor", "host", "gaps"])
def test_no_detector_mixes_devices(make, source, gpus, deterministic, tmp_path):
    model, rows, fresh = quick(make), ROWS, FRESH
    if source == "gaps":
        if "missing" not in model.get_params():
            pytest.skip("takes no gaps")
        model, rows, fresh = model.set_params(missing="impute"), with_gaps(ROWS), with_gaps(FRESH)
    model.set_params(device=GPU).fit(rows) if source == "host" else model.fit(there(rows))
    assert gpus.used == {GPU.index}
    assert_scores_as_on_the_cpu(model, fresh, tmp_path)
    assert 0.01 < model.is_anomaly(there(fresh)).float().mean() < 0.12
    assert model.calibrate(there(fresh)).p_value(there(rows)).device == GPU


@every_detector
def test_groups_and_folds_on_a_gpu(make, gpus):
    labels = quick(make).fit_predict(there(ROWS[:200]), groups=there(np.arange(200) // 4))
    on_cpu = quick(make).fit_predict(ROWS[:200], groups=np.arange(200) // 4)
    assert labels.device == GPU
    assert (labels.cpu() == torch.from_numpy(on_cpu)).float().mean() > 0.95


@pytest.mark.parametrize(
    ("make", "rows"),
    [
        (lambda: fastsvdd.DeepSVDD(pretrain_epochs=1, standardize="contrast"), IMAGES),
        (lambda: fastsvdd.DeepSVDD(), ROWS.reshape(100, 10, 3)),
        (lambda: fastsvdd.DeepSVDD(network=nn.Sequential(nn.Linear(5, 9, bias=False), nn.Dropout(0.1))), ROWS),
        (lambda: fastsvdd.FastSVDD(), IMAGES),
        (lambda: fastsvdd.FastSVDD(nu=0.1), ROWS.reshape(100, 10, 3)),
        (lambda: fastsvdd.FastSVDD(nu=0.1, half_life=300), ROWS),
        (lambda: fastsvdd.FastSVDD(backbone=nn.Conv2d(3, 2, 5, 4)), IMAGES),
        (lambda: fastsvdd.KernelSVDD(kernel="poly"), ROWS),
        (lambda: fastsvdd.KernelSVDD(kernel="linear"), ROWS),
    ],
)
def test_other_rows_and_settings_mix_no_devices(make, rows, gpus, deterministic, tmp_path):
    assert_scores_as_on_the_cpu(quick(make).fit(there(rows)), rows[:20], tmp_path)


@pytest.mark.parametrize("columns", [5, 130])
def test_known_anomalies_and_cluster_centres_mix_no_devices(columns, gpus, deterministic, tmp_path):
    rows, known = gaussian(300, columns), gaussian(5, columns, 1) + 1
    model = fastsvdd.FastSVDD(32, random_state=0).fit(there(rows[:200]), anomalies=there(known))
    assert_scores_as_on_the_cpu(model.partial_fit(there(rows[200:])), rows[:20] + 0.5, tmp_path)


@pytest.mark.heavy
def test_a_vision_model_explains_deterministically(backbone, deterministic):
    model = fastsvdd.FastSVDD(backbone=backbone, random_state=0)
    with stand_in_device():
        shares = model.fit(there(PHOTOGRAPHS)).explain(there(PHOTOGRAPHS[:2])).cpu()
    np.testing.assert_allclose(shares, model.explain(PHOTOGRAPHS[:2]), atol=0.02 * float(shares.max()))


@pytest.mark.heavy
def test_defects_are_found_on_the_gpu_that_holds_the_images(backbone, deterministic):
    model = fastsvdd.DefectDetector(backbone, size=48, random_state=0)
    with stand_in_device() as gpus:
        scores = model.fit(there(PHOTOGRAPHS[:20])).anomaly_score(there(PHOTOGRAPHS[20:]))
        assert scores.device == GPU
        assert gpus.used == {GPU.index}
        scores = scores.cpu()
    np.testing.assert_allclose(scores, model.anomaly_score(PHOTOGRAPHS[20:]), rtol=0.1)


def test_a_series_comes_to_the_host_once_and_its_results_go_back(gpus, deterministic):
    healthy, log, model = autocorrelated(1500, 2), autocorrelated(600, 2, 1), fastsvdd.SeriesDetector()
    log[300:330, 0] += 9
    expected, on_gpu = fastsvdd.SeriesDetector().fit(healthy), there(healthy)
    assert bytes_crossing(gpus, lambda: model.fit(on_gpu))[1] < 1.1 * healthy.nbytes
    assert model.anomaly_score(there(log)).device == model.is_anomaly(there(log)).device == GPU
    assert model.incidents(there(log)) == expected.incidents(log) != []


def test_streams_and_known_anomalies_mix_no_devices(gpus, tmp_path):
    stream = quick(fastsvdd.FastSVDD)
    for part in np.split(ROWS, 3):
        stream.partial_fit(there(part))
    for model in stream, quick(fastsvdd.DeepSVDD).fit(there(ROWS), anomalies=there(FRESH[:9] + 4)):
        assert_scores_as_on_the_cpu(model, FRESH, tmp_path)


def test_the_operators_mix_no_devices_and_copy_nothing(gpus, deterministic):
    x, y = there(ROWS).requires_grad_(), there(FRESH)

    def work():
        ops.soft_boundary_loss(x, y[0], 0.1)[0].backward()
        assert ops.kernel_sum(x, y, y[:, 0], 0.1).device == ops.nearest_distance(x, y).device == x.grad.device == GPU

    assert bytes_crossing(gpus, work) == (0, 0)
    wide = there(ROWS.reshape(30, 100))
    assert ops.kernel_sum(wide, wide, wide[:, 0], 0.1).device == ops.nearest_distance(wide, wide).device == GPU


@pytest.mark.parametrize("objective", ["one-class", "soft-boundary"])
def test_a_training_step_copies_nothing_to_the_host(objective, gpus):
    def copies(epochs):
        bytes_crossing(gpus, lambda: fastsvdd.DeepSVDD(objective, epochs=epochs, random_state=0).fit(there(ROWS)))
        return len(gpus.downloads)

    assert copies(2) == copies(6)


@pytest.mark.parametrize("options", [{}, {"validation": (FRESH, np.arange(600) % 2)}, {"anomalies": FRESH[:9] + 4}])
def test_a_fit_frees_its_graphs_without_the_garbage_collector(options, gpus, monkeypatch):
    """A graph that the collector frees during a later capture spoils that capture."""
    graphs = []

    class Graph:
        def __init__(self):
            graphs.append(weakref.ref(self))

        def replay(self):
            pass

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", lambda *_, **__: nullcontext())
    fastsvdd.DeepSVDD(epochs=1).fit(ROWS, anomalies=FRESH[:9])  # torch's first optimiser leaves cycles as it imports.
    gc.disable()
    try:
        fastsvdd.DeepSVDD(epochs=3, pretrain_epochs=3).fit(there(ROWS), **options)
        assert len(graphs) >= 2
        assert not any(graph() for graph in graphs)
    finally:
        gc.enable()
        monkeypatch.undo()  # Before the stand-in puts torch's own back.


@every_sphere
@pytest.mark.parametrize("missing", ["error", "impute"])
def test_a_fit_brings_back_only_a_bounded_sample(make, missing, gpus):
    def brought_back(count):
        rows = gaussian(count, 8).astype(np.float32)
        rows = there(with_gaps(rows) if missing == "impute" else rows)
        deep = {"epochs": 1, "batch_size": 8192, "layers": (16, 8)}
        model = quick(make, missing=missing, **{} if make is SPHERES["fast"] else deep)
        return bytes_crossing(gpus, lambda: model.fit(rows))[1]

    assert brought_back(60_000) < brought_back(30_000) + 30_000  # Less than a byte for each further row.


@pytest.mark.parametrize("name", [name for name in DETECTORS if name not in SPHERES])
def test_a_kernel_method_brings_its_rows_back_once(name, gpus):
    """Its model keeps rows, and the solver's outer loop runs on the host."""

    def brought_back(count):
        rows = there(gaussian(count, 16))
        return bytes_crossing(gpus, lambda: DETECTORS[name]().set_params(**few_kept).fit(rows))[1]

    few_kept = {} if name == "kernel-density" else {"nu": 0.01, "gamma": 0.01}
    assert brought_back(12_000) - brought_back(9000) < 1.1 * 3000 * 16 * 8


@every_sphere
def test_transform_leaves_its_result_on_the_gpu(make, gpus):
    model, rows = quick(make).fit(ROWS), there(gaussian(5000, 5))
    assert model.transform(rows[:1]).device == GPU
    assert sum(bytes_crossing(gpus, lambda: model.transform(rows))) < 100
    np.testing.assert_allclose(model.transform(there(FRESH)).cpu(), model.transform(FRESH), atol=2e-3)
    assert isinstance(model.set_params(device=GPU).transform(FRESH), np.ndarray)


def test_8_bit_images_go_up_as_bytes(gpus):
    model = quick(fastsvdd.FastSVDD).fit(IMAGES).set_params(device=GPU)
    model.anomaly_score(IMAGES[:1])
    assert bytes_crossing(gpus, lambda: model.anomaly_score(IMAGES))[0] == IMAGES.nbytes


def test_the_stand_in_catches_a_model_that_was_left_on_the_host(gpus, monkeypatch):
    monkeypatch.setattr(values, "on_device", lambda module, device: module.eval())
    with pytest.raises(RuntimeError, match="same device"):
        quick(fastsvdd.FastSVDD).fit(ROWS).anomaly_score(there(FRESH))


def test_the_stand_in_catches_a_wait_in_a_training_step(gpus):
    class Waits(nn.Linear):
        def forward(self, rows):
            return super().forward(rows) * (rows.abs().max().item() > 0)

    def copies(epochs):
        bytes_crossing(gpus, lambda: fastsvdd.DeepSVDD(network=Waits(5, 4, False), epochs=epochs).fit(there(ROWS)))
        return len(gpus.downloads)

    assert copies(2) < copies(6)


@pytest.mark.parametrize(
    ("device", "on_gpu", "local_rank", "expected"),
    [("cuda", False, 1, 1), ("cuda:1", False, 0, 1), ("cuda:0", False, 1, 0), (None, True, 0, 1), (None, False, 1, 1)],
)
def test_a_rank_of_an_nccl_group_keeps_to_its_own_gpu(device, on_gpu, local_rank, expected, gpus, monkeypatch):
    """A bare `init_process_group()` on a machine with GPUs gives such a group. It has one rank here."""
    exchanged_on = set()

    def all_gather_object(gathered, value):
        exchanged_on.add(torch.cuda.current_device())
        gathered[0] = value

    answers = {"is_initialized": True, "get_rank": 0, "get_world_size": 1, "get_backend_config": "cuda:nccl"}
    for name, answer in answers.items():
        monkeypatch.setattr(dist, name, lambda answer=answer: answer)
    monkeypatch.setattr(dist, "all_gather_object", all_gather_object)
    monkeypatch.setattr(dist, "all_reduce", lambda tensor: exchanged_on.add(tensor.device.index))
    monkeypatch.setenv("LOCAL_RANK", str(local_rank))
    model = quick(fastsvdd.FastSVDD, distributed=True, device=device).fit(there(ROWS) if on_gpu else ROWS)
    model.anomaly_score(FRESH)
    assert exchanged_on == gpus.used == {expected}


SETTINGS = ["", "torch.set_float32_matmul_precision('medium')", "backends.cuda.matmul.allow_tf32 = True"]


@pytest.mark.heavy
def test_a_network_may_use_torchs_older_flags_in_full_precision():
    script = f"""
        import torch
        from torch import backends
        from fastsvdd.runtime.torch_settings import full_precision
        operations = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn, backends.mkldnn.matmul
        def state():
            return [operation.fp32_precision for operation in operations], backends.cudnn.allow_tf32
        for setting in {SETTINGS}:
            exec(setting)
            before = state(), backends.cuda.matmul.allow_tf32, torch.get_float32_matmul_precision()
            with full_precision(torch.device("cuda")):
                with backends.cudnn.flags(enabled=True):
                    pass
                assert not backends.cudnn.allow_tf32 and not backends.cuda.matmul.allow_tf32
                assert "tf32" not in state()[0]
            assert (state(), backends.cuda.matmul.allow_tf32, torch.get_float32_matmul_precision()) == before
            torch.set_float32_matmul_precision("highest")
        backends.cudnn.conv.fp32_precision, backends.cuda.matmul.fp32_precision = "ieee", "tf32"  # The newer flags.
        with full_precision(torch.device("cuda")):
            assert "tf32" not in [operation.fp32_precision for operation in operations]
        assert [operation.fp32_precision for operation in operations[:3]] == ["tf32", "ieee", "tf32"]
    """
    run_python("-c", script)
