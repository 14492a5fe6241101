"""Times anomalib's PatchCore, in an environment of its own: python patchcore.py PARTS_FOLDER. It prints JSON.

A whole fit takes minutes, and both of its parts are loops of equal steps. So it times a share of each loop, on a store
of embeddings of the full size, and scales up. Lightning's engine is left out, which favours anomalib.
"""

import json
import statistics
import sys
import time
from pathlib import Path

import torch
from anomalib.data.utils import read_image
from anomalib.models import Patchcore

PHOTOGRAPHS, EMBEDDED, BATCH = 200, 24, 8
KEPT, KEPT_IN_TRIALS = 0.01, (0.0001, 0.0005)


def timed(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def main(folder):
    paths = sorted((folder / "train/good").iterdir())[:EMBEDDED]
    patchcore = Patchcore(coreset_sampling_ratio=KEPT)
    model, transform = patchcore.model, patchcore.pre_processor.transform

    def run(paths):
        return model(torch.stack([transform(read_image(path, as_tensor=True)) for path in paths]))

    model.training = True  # It then stores embeddings. The backbone stays in evaluation mode.
    batches = [timed(lambda at=at: run(paths[at : at + BATCH])) for at in range(0, EMBEDDED, BATCH)]
    embedding = min(batches) * PHOTOGRAPHS / BATCH
    store = (model.embedding_store * PHOTOGRAPHS)[: PHOTOGRAPHS // BATCH]

    def choose(share):
        model.embedding_store = list(store)
        model.subsample_embedding(share)

    few, more = (timed(lambda share=share: choose(share)) for share in KEPT_IN_TRIALS)
    choosing = few + (more - few) * (KEPT - KEPT_IN_TRIALS[0]) / (KEPT_IN_TRIALS[1] - KEPT_IN_TRIALS[0])

    model.memory_bank = torch.cat(store)[:: round(1 / KEPT)].contiguous()
    model.eval()
    scoring = statistics.median(timed(lambda path=path: run([path])) for path in paths[:9])
    print(json.dumps({"fit": embedding + choosing, "embedding": embedding, "score": scoring}))


if __name__ == "__main__":
    with torch.no_grad():
        main(Path(sys.argv[1]))
