"""Every detector, in a form that fits quickly and has a false alarm rate."""

from functools import partial

import pytest

import fastsvdd

SPHERES = {
    "one-class": partial(fastsvdd.DeepSVDD, random_state=0),
    "soft-boundary": partial(fastsvdd.DeepSVDD, "soft-boundary", random_state=0),
    "fast": partial(fastsvdd.FastSVDD, random_state=0),
}
DETECTORS = {
    **SPHERES,
    "kernel-svdd": partial(fastsvdd.KernelSVDD, random_state=0),
    "one-class-svm": partial(fastsvdd.OneClassSVM, nu=0.1, false_alarm_rate=0.05, random_state=0),
    "kernel-density": partial(fastsvdd.KernelDensity, random_state=0),
}
# OneClassSVM takes its columns as they are, as scikit-learn's does, unless it is asked.
PREPARING = {**DETECTORS, "one-class-svm": partial(DETECTORS["one-class-svm"], standardize=True)}

every_preparing_detector = pytest.mark.parametrize("make", PREPARING.values(), ids=PREPARING)
every_sphere = pytest.mark.parametrize("make", SPHERES.values(), ids=SPHERES)
every_detector = pytest.mark.parametrize("make", DETECTORS.values(), ids=DETECTORS)
