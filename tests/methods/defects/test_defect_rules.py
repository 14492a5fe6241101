"""The rules that turn patches' distances into scores, suspects and pictures. They need no backbone."""

import numpy as np
import pytest
import torch
from scipy import stats

from fastsvdd.data.images import ImageRows
from fastsvdd.methods.defects import detector
from fastsvdd.methods.defects.scorer import Finding, picture
from tests.photographs import part


def finding_with(defect, usual=0.0, size=(200, 200)):
    """Of 20×20 patches, with a square defect of that side whose distances are 1."""
    distances = torch.full((20, 20), usual)
    distances[8 : 8 + defect, 8 : 8 + defect] = 1
    return Finding(distances, size)


def test_a_defect_of_four_patches_counts_in_full_and_a_single_patch_does_not():
    assert finding_with(1).score < finding_with(2).score == finding_with(8).score


def test_a_part_that_is_strange_all_over_scores_less_than_a_defect_but_more_than_nothing():
    assert 0.25 < finding_with(0, usual=1.0).score < finding_with(2).score


def test_a_box_takes_in_the_fainter_rim_of_a_defect():
    finding = finding_with(4)
    finding.distances[8:12, 12] = 0.75
    (box,) = finding.defects(0.9)
    assert box.left == pytest.approx(80, abs=4)
    assert box.right == pytest.approx(130, abs=4)


def test_a_map_joins_scattered_strange_patches_and_keeps_distant_defects_apart():
    finding = finding_with(0)
    finding.distances[6:13:3, 2:9:3] = finding.distances[6:13, 16:18] = 1
    heat = finding.heat_map()
    assert heat[80, 40] > 0.5
    assert heat[95, 125] < 0.01


def test_a_suspect_is_far_above_the_others_in_deviations_and_in_ratio():
    varied = stats.norm.ppf(np.linspace(0.01, 0.99, 50))
    assert detector._outliers(np.append(varied, 4), 0.1).tolist() == [50]
    assert detector._outliers(np.log([1] * 20 + [1.1, 1.4]), 0.1).tolist() == [21]


def test_a_defect_among_six_photographs_is_suspected():
    features = torch.randn(6, 50, 8, generator=torch.Generator().manual_seed(0))
    features[2, :4] += 10
    rows = np.arange(6)
    _, suspects = detector._learn(lambda row: [features[row]], rows, rows, 0.1, np.random.default_rng(0))
    assert suspects.tolist() == [2]


@pytest.mark.parametrize(("side", "drawn"), [(200, 640), (800, 800), (2500, 2048)])
def test_a_picture_is_legible_and_colours_only_the_defect_without_hiding_it(side, drawn):
    size = side, side // 10
    rows = ImageRows.for_training([part(0, *size)], any_size=True)
    sheet = np.asarray(picture(rows, 0, finding_with(4, size=size), 0.95))
    height = round(drawn / 10)
    overlay = sheet[-height:].astype(int)
    middle = overlay[height // 2, drawn * 9 // 20 : drawn * 11 // 20]
    assert sheet.shape[1] == drawn
    assert (middle[:, 0] - middle[:, 2] > 50).all()
    assert middle[:, 2].min() > 30
    assert not np.ptp(overlay[:, : drawn // 4], axis=2).any()
