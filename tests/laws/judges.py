"""Every detector of tables and ``find_outliers``, each behind one interface, in Python and as a command."""

import io
import os
import sys
import tempfile
import threading
from contextlib import chdir, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest

import fastsvdd
from fastsvdd.cli import main


class RefusedError(ValueError):
    """A command has ended with an error."""


@contextmanager
def scratch_folder():
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        yield


def command(*words):
    """All that the command prints."""
    with io.TextIOWrapper(io.BytesIO(), "utf-8") as printed, redirect_stdout(printed), redirect_stderr(printed):
        status = main(list(map(str, words)))
        printed.seek(0)
        if status:
            raise RefusedError(printed.read())
        return printed.read()


@contextmanager
def piped(data):
    """Standard input is a pipe that brings these bytes."""
    reading, writing = os.pipe()

    def feed():
        with os.fdopen(writing, "wb") as file:
            file.write(data)

    threading.Thread(target=feed, daemon=True).start()
    with os.fdopen(reading) as file, patch.object(sys, "stdin", file):
        yield


def results(path="out.csv"):
    return pd.read_csv(path, converters={"anomaly_score": lambda cell: float(cell or "nan")})


@dataclass(frozen=True)
class Detector:
    name: str
    method: str
    parameters: tuple = ()
    is_log = False

    def make(self, rate=0.05):
        settings = {"missing": "impute", "random_state": 0, "false_alarm_rate": rate, **dict(self.parameters)}
        return getattr(fastsvdd, self.name)(**settings)

    def scores(self, train, later):
        return self.make().fit(train).anomaly_score(later)

    def fit(self, *data):
        settings = [word for name, value in self.parameters for word in ("--set", f"{name}={value}")]
        return command("fit", *data, "-o", "model", "--method", self.method, *settings)

    def scores_by_command(self, train, later):
        """``train`` and ``later`` are lists of paths."""
        self.fit(*train)
        command("score", "model", *later, "-o", "out.csv")
        return results().anomaly_score.to_numpy()


class Series(Detector):
    is_log = True

    def make(self):
        return fastsvdd.SeriesDetector(random_state=0)


class Outliers:
    """It learns and judges in one step, so its scores are those of the training rows."""

    method, is_log = "outliers", False

    def scores(self, train, later=None):
        return np.array([each.score for each in sorted(fastsvdd.find_outliers(train, top=10**6))])

    def scores_by_command(self, train, later=None):
        command("outliers", *train, "--top", 10**6, "-o", "out.csv")
        found = results()
        return found.sort_values([name for name in ("file", "line") if name in found]).anomaly_score.to_numpy()


FAST = Detector("FastSVDD", "fast-svdd", (("width", 64),))
OF_ROWS = [
    FAST,
    Detector("DeepSVDD", "deep-svdd", (("epochs", 2),)),
    Detector("KernelSVDD", "kernel-svdd"),
    Detector("OneClassSVM", "one-class-svm", (("standardize", True),)),
    Detector("KernelDensity", "kernel-density"),
]
SERIES, OUTLIERS = Series("SeriesDetector", "series"), Outliers()


def over(*judges):
    return pytest.mark.parametrize("judge", judges, ids=[judge.method for judge in judges])
