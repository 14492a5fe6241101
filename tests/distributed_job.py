"""What each process of test_distributed.py runs under torchrun. It saves what happened in each case."""

import pickle
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import torch.distributed as dist

from fastsvdd.data import batches
from tests.detectors import SPHERES
from tests.support import gaussian, moved

ROWS = np.concatenate([gaussian(900, 4), moved(gaussian(300, 4, 1), 0, 8)])  # The ranks' rows differ in kind.
FRESH = np.concatenate([gaussian(1500, 4, 2), moved(gaussian(500, 4, 3), 0, 8)])
FRAME = pd.DataFrame({"x": ROWS[:, 0], "site": ["north"] * 900 + ["south"] * 300})
CASES = {
    "uneven": (ROWS[:900], ROWS[900:]),
    "empty": (ROWS[:0], ROWS),
    "few": (ROWS[:7], ROWS[7:18]),
    "categories": (FRAME[:900], FRAME[900:]),
    "nan": (ROWS, moved(ROWS, 2, np.nan)),
    "widths": (ROWS, ROWS[:, :3]),
    "not rows": ("text", ROWS),
}


def write_folders(parent):
    """Only the first two files of "shared" go to rank 0. Its last has new sites, and its columns in another order."""
    many = pd.DataFrame(np.tile(ROWS, (8, 1)) + gaussian(9600, 4, 4) / 9, columns=list("abcd")).assign(site="north")
    late = many[:900].assign(site=["east"] * 450 + ["west"] * 450)
    parts = [many[:3000], many[3000:6000].assign(site=["north"] * 2900 + ["west"] * 100), many[6000:]]
    parts[2] = pd.concat([parts[2], late]).iloc[:, ::-1]
    for name, frames in {"shared": parts, "one": parts[:1], "own0": parts[:2], "own1": parts[2:]}.items():
        (parent / name).mkdir()
        for at, frame in enumerate(frames):
            frame.to_parquet(parent / name / f"{at}.parquet", index=False)


def outcome(make, shard, **arguments):
    model = make(distributed=True)
    model.set_params(
        **{name: size for name, size in {"epochs": 12, "layers": (64, 32)}.items() if hasattr(model, name)}
    )
    try:
        return model.fit(shard, **arguments)
    except (ValueError, OSError, RuntimeError) as error:
        return str(error)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    results = {(name, case): outcome(make, CASES[case][rank]) for name, make in SPHERES.items() for case in CASES}
    # One rank holds the labelled normal rows, and the other the anomalies.
    labelled = (moved(FRESH[:200], 1, 3 * rank), np.full(200, rank))
    results["validated"] = outcome(SPHERES["one-class"], CASES["uneven"][rank], validation=labelled)
    for name, make in SPHERES.items():
        results[name, "known"] = outcome(make, CASES["uneven"][rank], anomalies=[None, moved(ROWS[:9], 1, 2)][rank])
    results["wide"] = outcome(SPHERES["fast"], gaussian(300 * rank, 130), anomalies=gaussian(3, 130, 1 + rank) + 1)
    batches._MOST_ROWS = 2048
    for name in ("fast", "one-class"):
        for folder in ("shared", "one", "own"):
            results[name, folder] = outcome(SPHERES[name], Path(sys.argv[1], folder + str(rank) * (folder == "own")))
    (Path(sys.argv[1]) / f"{rank}.pickle").write_bytes(pickle.dumps(results))
    dist.destroy_process_group()
