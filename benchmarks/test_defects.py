"""``DefectDetector`` with its defaults on photographs of parts, and beside anomalib's PatchCore."""

import itertools
import json
import os
import subprocess
import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from sklearn.metrics import roc_auc_score

from benchmarks.support.comparison import median_seconds, timed
from benchmarks.support.remembering import remembering
from benchmarks.support.tables import data_path
from fastsvdd import DefectDetector
from fastsvdd.data.images import image_paths
from fastsvdd.methods.backbones import PatchNetwork

pytestmark = pytest.mark.long

PIXEL_TARGETS = {"bottle": 98.5, "commutator": 98.5, "magnetic_tile": 85}
FEW, DRAWS = 8, 3


def mask_of(path):
    if path.parent.name == "good":
        with Image.open(path) as image:
            return np.zeros(image.size[::-1], bool)
    with Image.open(path.parents[2] / "ground_truth" / path.parent.name / f"{path.stem}_mask.png") as mask:
        return np.asarray(mask) > 0


def study(folder):
    """Fits on train/good and judges on test. The pixel AUC takes every second pixel each way."""
    good, test = image_paths(folder / "train/good"), image_paths(folder / "test")
    masks, defective = list(map(mask_of, test)), np.array([path.parent.name != "good" for path in test])
    model = DefectDetector(random_state=0).fit(good)
    scores, boxes = model.anomaly_score(test), model.defects(test)
    pixels = [np.concatenate([each[::2, ::2].ravel() for each in part]) for part in (masks, model.defect_maps(test))]
    hits = [
        mask[found[0].top : found[0].bottom, found[0].left : found[0].right].any()
        for mask, found, is_defective in zip(masks, boxes, defective, strict=True)
        if found and is_defective
    ]
    with warnings.catch_warnings(action="ignore"):  # That so few cannot promise 5%.
        draws = (np.random.default_rng(seed).choice(good, FEW, replace=False) for seed in range(DRAWS))
        few = [roc_auc_score(defective, DefectDetector(random_state=0).fit(each).anomaly_score(test)) for each in draws]
    return {
        "image": 100 * roc_auc_score(defective, scores),
        "few": 100 * np.mean(few),
        "pixel": 100 * roc_auc_score(*pixels),
        "hits": hits,
        "false alarms": np.mean(scores[~defective] > model.threshold_),
        "recall": np.mean(scores[defective] > model.threshold_),
    }


def test_accuracy_on_parts(compare):
    pytest.importorskip("transformers")
    results = {}

    def study_all():
        for name in PIXEL_TARGETS:
            with remembering(PatchNetwork):
                results[name] = study(data_path(f"parts/{name}"))

    compare.once(study_all)
    for key, work, target in (("image", "mean image AUC", 98), ("few", f"the same from {FEW} good photographs", 95)):
        aucs = [each[key] for each in results.values()]
        note = ", ".join(f"{name} {auc:.1f}" for name, auc in zip(results, aucs, strict=True))
        compare.figure(
            f"DefectDetector, {work}", f"{np.mean(aucs):.1f}", str(target), np.mean(aucs) >= target, note=note
        )
    for name, target in PIXEL_TARGETS.items():
        pixel, alarms, recall = (results[name][key] for key in ("pixel", "false alarms", "recall"))
        compare.figure(f"Pixel AUC, {name}", f"{pixel:.1f}", str(target), pixel >= target)
        work, note = f"Good photographs flagged, 5% asked, {name}", f"{recall:.0%} of the defective ones are"
        compare.figure(work, f"{alarms:.1%}", "10%", alarms <= 0.1, note=note)
    hits = np.mean([hit for each in results.values() for hit in each["hits"]])
    note = ", ".join(f"{name} {np.mean(each['hits']):.0%}" for name, each in results.items())
    compare.figure("The best box overlaps the defect, where flagged", f"{hits:.1%}", "90%", hits >= 0.9, note=note)


def test_speed_beside_patchcore(compare):
    """From JPEG files to scores and maps. Loading the backbone counts for us, and not for anomalib."""
    pytest.importorskip("transformers")
    if not (python := os.environ.get("ANOMALIB_PYTHON")):
        pytest.skip("needs ANOMALIB_PYTHON, the Python of an environment with anomalib: see docs/performance.md")
    folder = data_path("parts/bottle")
    good, model = image_paths(folder / "train/good")[:200], DefectDetector(random_state=0)
    command = [python, "-P", Path(__file__).parent / "support" / "patchcore.py", folder]
    theirs = json.loads(subprocess.run(command, capture_output=True, check=True).stdout.splitlines()[-1])
    PatchNetwork.pretrained(model.backbone)  # Imports and the download.
    fit = compare.once(lambda: timed(lambda: model.fit(good))[0])
    paths = itertools.cycle(image_paths(folder / "test"))
    seconds = median_seconds(
        {
            name: lambda call=call: call(next(paths))
            for name, call in (("score", model.anomaly_score), ("map", model.defect_maps))
        },
        1.5,
    )
    peer, note = "anomalib's PatchCore, 1%", "its time is scaled up from a share of its steps"
    compare.times("DefectDetector.fit, 200 photographs", fit, peer, theirs["fit"], 10, note)
    compare.times("DefectDetector, the score of one photograph", seconds["score"], peer, theirs["score"], 3)
    compare.times("DefectDetector, the map of one photograph", seconds["map"], peer, theirs["score"], None)


def test_the_time_grows_with_the_area(compare):
    pytest.importorskip("transformers")
    photograph = Image.fromarray(np.random.default_rng(0).integers(256, size=(4000, 5000), dtype=np.uint8))
    with warnings.catch_warnings(action="ignore"):  # That one photograph promises no rate.
        models = [DefectDetector(size=size).fit(photograph) for size in (600, 1200)]
    small, large = compare.once(lambda: [timed(lambda each=each: each.defects(photograph))[0] for each in models])
    work = "DefectDetector on 20 megapixels, size 1,200 (four times the area)"
    compare.figure(work, f"{large:.2f} s", "under 5×", large < 5 * small, "size 600", f"{small:.2f} s")
