"""What the kernel methods import."""

import subprocess
import sys

import numpy as np

from fastsvdd import KernelDensity, KernelSVDD, OneClassSVM
from tests.support import gaussian

SCORE = """
import sys
from pathlib import Path

import numpy as np

from fastsvdd.methods.loading import read_model

folder = Path(sys.argv[1])
rows = np.load(folder / "rows.npy")
for path in sorted(folder.glob("*.svdd")):
    model = read_model(path)
    np.save(path.with_suffix(".npy"), [model.scores(rows), model.flags(rows)])
assert "_projection" in vars(model.scorer)
assert not {"torch", "sklearn", "scipy", "pyarrow"} & sys.modules.keys()
"""

FIT = """
import sys

import numpy as np

import fastsvdd

rows = np.random.default_rng(0).normal(size=(300, 3))
for kind in fastsvdd.KernelDensity, fastsvdd.KernelSVDD, fastsvdd.OneClassSVM:
    kind().fit(rows).predict(rows)
assert "torch" not in sys.modules
"""


def test_saved_models_score_and_flag_with_numpy_alone(tmp_path):
    rows = gaussian(9000, 3)
    models = [kind.fit(rows[:300]) for kind in (KernelDensity(), KernelSVDD(), KernelSVDD(kernel="poly"))]
    models.append(OneClassSVM().fit(rows))  # Its support is large enough for a projection.
    np.save(tmp_path / "rows.npy", rows)
    for at, model in enumerate(models):
        model.save(tmp_path / f"{at}.svdd")
    subprocess.run([sys.executable, "-c", SCORE, tmp_path], check=True)
    for at, model in enumerate(models):
        scores = model.anomaly_score(rows)
        np.testing.assert_array_equal(np.load(tmp_path / f"{at}.npy"), [scores, scores > model.threshold_])


def test_a_fit_on_the_cpu_needs_no_torch():
    subprocess.run([sys.executable, "-c", FIT], check=True)
