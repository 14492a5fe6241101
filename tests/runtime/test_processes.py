"""Threads, forks, signals and instruction sets."""

import _thread
import ctypes
import ctypes.util
import gc
import multiprocessing
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import fastsvdd
from fastsvdd.runtime import native
from tests.detectors import DETECTORS, every_detector
from tests.support import gaussian, run_python

pytestmark = pytest.mark.heavy
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
ROWS = gaussian(1500, 8)
NATIVE_TESTS = [
    "tests/ops/test_loss_ops.py",
    "tests/ops/test_dense_trainer.py",
    "tests/ops/test_dense_scorer.py",
    "tests/nn/test_networks.py",
    "tests/methods/fast/test_fast_svdd.py",
    "tests/ops/test_kernel_sum.py",
    "tests/ops/test_kernel_tree.py",
    "tests/ops/test_nearest_distance.py",
    "tests/methods/kernel/test_kernel_solver.py",
    "tests/core/test_every_detector.py",
]


@pytest.mark.parametrize("name", native.module.instruction_sets[:-1])
def test_each_lower_instruction_set_passes_the_native_tests(name):
    shown = run_python("-c", "import fastsvdd.runtime.native as n; print(n.module.instruction_set)", FASTSVDD_ISA=name)
    assert shown.strip() == name
    chosen = ["-m", "not heavy", "-k", "not opcheck and not export and (not every_detector or native or alone)"]
    assert " passed" in run_python("-m", "pytest", "-q", *chosen, *NATIVE_TESTS, FASTSVDD_ISA=name)


@linux_only
def test_one_openmp_runtime_is_loaded_and_importing_the_package_needs_no_torch():
    script = """
        import sys, fastsvdd
        assert "torch" not in sys.modules
        fastsvdd.info()
        print(len({line.split()[-1] for line in open("/proc/self/maps") if "libgomp" in line or "libomp" in line}))
    """
    assert int(run_python("-c", script)) == 1


@linux_only
def test_the_module_links_to_no_openmp_runtime():
    assert not re.search(rb"lib[gi]?omp\d*\.so", Path(native.module.__file__).read_bytes())


@linux_only
@pytest.mark.skipif(not ctypes.util.find_library("gomp"), reason="needs the system's libgomp")
def test_the_runtime_is_torchs_even_if_another_package_has_loaded_its_own_first():
    script = """
        import ctypes
        ctypes.CDLL("libgomp.so.1")
        from fastsvdd.runtime import native
        import torch
        torch.set_num_threads(3)
        print(native.module.own_threads())
    """
    assert int(run_python("-c", script)) == 3


@pytest.mark.parametrize(
    ("prelude", "environment", "expected"),
    [
        ("", {"OMP_NUM_THREADS": "3"}, 3),
        ("import torch; torch.set_num_threads(3)", {"OMP_NUM_THREADS": "1"}, 3),
        ("", {"OMP_NUM_THREADS": "3", "OMP_THREAD_LIMIT": "2"}, 2),
    ],
    ids=["without torch", "with torch", "limited"],
)
def test_info_reports_the_threads_that_start(prelude, environment, expected):
    script = f"{prelude}\nimport fastsvdd; print(fastsvdd.info()['threads'])"
    assert int(run_python("-c", script, **environment)) == expected


@pytest.mark.parametrize("runtime", ["omp", None], ids=["LLVM's, as on a Mac", "none"])
def test_another_openmp_runtime_gives_threads_and_the_same_scores(runtime):
    if runtime and not (sys.platform == "linux" and (runtime := ctypes.util.find_library(runtime))):
        pytest.skip("needs libomp on Linux")
    script = f"""
        import ctypes, numpy as np, torch, fastsvdd
        from fastsvdd.runtime import native
        torch.set_num_threads(3)
        rows = np.random.default_rng(0).normal(size=(5000, 16))
        def scores():
            models = fastsvdd.DeepSVDD(epochs=2, random_state=0), fastsvdd.OneClassSVM()
            return [model.fit(rows).anomaly_score(rows) for model in models]
        expected = scores()
        runtime = {runtime!r} and ctypes.CDLL({runtime!r})
        native.module.use_openmp(lambda name: ctypes.cast(getattr(runtime, name, 0), ctypes.c_void_p).value or 0)
        print(fastsvdd.info()["threads"], np.array_equal(scores(), expected))
    """
    assert run_python("-c", script).split() == ["3", "True"]


@every_detector
def test_threads_do_not_mix_results(make):
    def job(seed):
        return make().fit(gaussian(600, 8, seed)).anomaly_score(ROWS), shared.anomaly_score(ROWS + seed)

    shared = make().fit(ROWS)
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(job, range(4)))
    np.testing.assert_allclose(results, [job(seed) for seed in range(4)], rtol=1e-6)


def scores_of(name):
    return DETECTORS[name]().fit(ROWS).anomaly_score(ROWS)


@linux_only
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("name", DETECTORS)
def test_a_forked_child_does_not_hang(name):
    expected = scores_of(name)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        np.testing.assert_allclose(pool.apply_async(scores_of, (name,)).get(120), expected, rtol=1e-3, atol=1e-6)


ENDLESS = {
    "DeepSVDD": (fastsvdd.DeepSVDD, {"epochs": 10**7}, 1500),
    "OneClassSVM": (fastsvdd.OneClassSVM, {"gamma": 100}, 1_000_000),
}


@pytest.mark.parametrize("name", ENDLESS)
def test_ctrl_c_stops_a_fit_and_the_old_model_still_works(name):
    kind, settings, rows = ENDLESS[name]
    model, table = kind().fit(ROWS), np.random.default_rng(0).random((rows, 8), np.float32)
    before = model.anomaly_score(ROWS)
    model.set_params(**settings)
    threading.Timer(0.5, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        model.fit(table)
    assert np.array_equal(model.anomaly_score(ROWS), before)


class HeapCounts(ctypes.Structure):
    """glibc's ``struct mallinfo2``."""

    _fields_ = [(name, ctypes.c_size_t) for name in "a b c d mapped e f in_use g h".split()]  # noqa: SIM905


@linux_only
@every_detector
def test_a_thousand_fits_do_not_grow_memory(make):
    """It counts what is allocated. Resident memory also moves with what earlier tests have left in the heap."""
    if not (count_heap := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        pytest.skip("needs glibc 2.33")
    count_heap.restype = HeapCounts

    def bytes_after(fits):
        for _ in range(fits):
            model.fit(ROWS[:100]).anomaly_score(ROWS[:100])
        gc.collect()
        heap = count_heap()
        return heap.in_use + heap.mapped + 512 * sys.getallocatedblocks()  # Python's small blocks have at most 512.

    model, sizes = make(), {"epochs": 1, "layers": (64, 32), "width": 64}
    model.set_params(**{name: size for name, size in sizes.items() if name in model.get_params()})
    before = bytes_after(50)
    assert bytes_after(1000) < before + 5e6


def test_a_progress_bar_shows_only_when_asked_or_on_a_terminal(capsys):
    fastsvdd.DeepSVDD().fit(ROWS)
    assert capsys.readouterr() == ("", "")
    fastsvdd.DeepSVDD(verbose=True).fit(ROWS)
    assert "training: 100%" in capsys.readouterr().err
