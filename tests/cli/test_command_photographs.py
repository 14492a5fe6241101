"""The fastsvdd command on photographs."""

import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import fastsvdd
from tests.command_line import table
from tests.photographs import part, write_backbone, write_folder

SPOT = (60, 16, 76, 32)
GOOD, TODAY = [part(seed) for seed in range(40)], [part(0), part(91, spot=SPOT)]


@pytest.fixture
def folders(run):
    return write_folder(Path("good"), GOOD), write_folder(Path("today"), TODAY)


@pytest.fixture
def inspector(run, folders):
    write_backbone(Path("backbone"))
    assert (
        "DefectDetector on 40 images" in run("fit good --method defects --backbone backbone --set size=80 -o parts").out
    )
    return fastsvdd.load("parts")


@pytest.mark.heavy
def test_flagged_photographs_get_boxes_and_pictures(run, inspector):
    Path("today/torn.png").write_text("torn")
    printed = run("score parts today --maps maps")
    scored, (left, top, right, bottom, _) = table(printed), inspector.defects(TODAY)[1][0]
    assert scored.anomaly_score[:2].tolist() == pytest.approx(inspector.anomaly_score(TODAY))
    assert scored.top_reason[1:].tolist() == [
        f"box x={left}..{right} y={top}..{bottom}",
        "not scored: an unreadable image",
    ]
    assert "torn.png cannot be read" in printed.err
    assert list(Path("maps").iterdir()) == [Path("maps/001.png")]
    with Image.open("maps/001.png") as written:
        drawn = inspector.defect_pictures(TODAY[1])[0]
        below_the_title = (0, 60, *drawn.size)
        assert written.crop(below_the_title).tobytes() == drawn.crop(below_the_title).tobytes()
    assert table(run("score parts today/001.png")).is_anomaly.tolist() == [True]
    assert "any size" in run("info parts").out
    assert "training rows" in run("calibrate parts good -o parts", 1).err


@pytest.mark.heavy
def test_pictures_replace_only_earlier_pictures(run, inspector):
    before = Path("good/001.png").read_bytes()
    for _ in range(2):
        run("score parts today --maps good")
    assert Path("good/001.png").read_bytes() == before
    assert [path.name for path in Path("good").glob("001-*")] == ["001-2.png"]
    assert "would be taken for photographs" in run("score parts today --maps today/maps", 1).err
    assert "would replace" in run("score parts today --plot today/000.png", 1).err
    assert "needs a model from --method defects" in run("score model week.csv --maps maps", 1).err
    assert "takes photographs" in run("fit healthy.csv --method defects -o other", 1).err


@pytest.mark.heavy
def test_a_named_backbone_fits_on_folders(run, folders):
    write_backbone(Path("backbone"), "resnet")
    assert "41 images" in run("fit good today/000.png --backbone backbone -o other").out
    assert table(run("score other today")).is_anomaly.tolist() == [False, True]


def test_a_reason_is_in_the_photographs_own_pixels(run):
    write_folder(Path("good"), [part(seed, 240, 60).astype(np.uint16) + 7700 for seed in range(40)])
    narrow = Image.fromarray(part(50, 240, 60, (200, 30, 220, 50)).astype(np.uint16) + 7700).resize((120, 120))
    narrow.save("narrow.png")
    run("fit good -o other --set width=256")
    x, y = map(int, re.fullmatch(r"pixel x=(\d+) y=(\d+)", table(run("score other narrow.png")).reason[0]).groups())
    assert 95 <= x <= 115
    assert 55 <= y <= 105


@pytest.mark.heavy
@pytest.mark.skipif(sys.platform != "linux", reason="other systems have no such names")
def test_a_file_name_that_is_not_utf_8_is_escaped(run, inspector):
    Path("today/001.png").rename(os.fsdecode(b"today/caf\xe9.png"))
    Path(os.fsdecode(b"today/torn\xe9.png")).write_text("torn")
    scored = table(run("score parts today --maps maps"))
    assert scored.file.tolist() == ["000.png", r"caf\xe9.png", r"torn\xe9.png"]
    assert scored.anomaly_score[1] > inspector.threshold_
    assert len(list(Path("maps").iterdir())) == 1
