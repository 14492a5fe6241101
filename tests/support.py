"""Data and small tools that several test files use."""

import os
import subprocess
import sys
import textwrap
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import torch

from fastsvdd.data.rows import ArrayRows
from fastsvdd.data.schema import Schema
from fastsvdd.data.training import Training
from fastsvdd.runtime.distributed import Group

ROOT = Path(__file__).parent.parent


def gaussian(rows, columns, seed=0):
    return np.random.default_rng(seed).normal(size=(rows, columns))


def autocorrelated(rows, columns, seed=0, memory=0.9):
    series = gaussian(rows, columns, seed)
    for row in range(1, rows):
        series[row] = memory * series[row - 1] + (1 - memory**2) ** 0.5 * series[row]
    return series


def moved(rows, column, by):
    rows = rows.copy()
    rows[:, column] += by
    return rows


def training_of(rows):
    return Training(Schema("a test", row_shape=rows.shape[1:]), ArrayRows(rows), len(rows), Group(), "cpu", 0, False)


def torch_scores(detector, rows):
    """The scores of the plain torch modules, which `explain`, ONNX and the GPU use."""
    model = detector.model_
    with torch.no_grad():
        return model.scorer.module()(*model.preparation.module()(torch.from_numpy(rows))).numpy()


@contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def run_python(*arguments, **environment):
    """What a fresh interpreter prints. It must succeed."""
    command = [sys.executable, *map(textwrap.dedent, map(str, arguments))]
    result = subprocess.run(
        command, capture_output=True, text=True, cwd=ROOT, env=os.environ | environment, timeout=900
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout
