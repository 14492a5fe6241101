"""Peak memory of a piece of work, on Linux."""

import ctypes
import gc
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import pytest


def own_megabytes() -> float:
    """The process's resident memory, without mapped files."""
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("RssAnon")) / 1024


def peak_of_process(script: str, **options: Any) -> float:
    """The most resident megabytes of a new process that runs the script, its libraries included."""
    if sys.platform != "linux":
        pytest.skip("memory is measured through /proc")
    ending = "\nprint(open('/proc/self/status').read().split('VmHWM:')[1].split()[0])"
    return int(subprocess.check_output([sys.executable, "-c", script + ending], **options).split()[-1]) / 1024


def peak_megabytes(work: Callable[[], Any]) -> float:
    """How far the process's own memory rises during the work, sampled every two milliseconds."""
    if sys.platform != "linux":
        pytest.skip("memory is measured through /proc")
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Or the work would reuse freed pages unseen.
    samples, done = [own_megabytes()], threading.Event()

    def watch() -> None:
        while not done.wait(0.002):
            samples.append(own_megabytes())

    watcher = threading.Thread(target=watch)
    watcher.start()
    try:
        result = work()  # noqa: F841 - it counts while it lives.
        samples.append(own_megabytes())
    finally:
        done.set()
        watcher.join()
    return max(samples) - samples[0]
