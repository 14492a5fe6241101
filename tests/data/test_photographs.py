"""The reader of images."""

import struct
import zlib

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import TensorDataset

import fastsvdd
from fastsvdd import DeepSVDD, FastSVDD
from fastsvdd.data.images import ImageRows, Photographs
from tests.photographs import part, write_folder

GREY = part(0)
COLOUR = np.dstack([GREY, part(1), 255 - part(2)])
DEPTHS = {
    "8 bits": (lambda pixels: pixels.clip(0, 255).astype(np.uint8), ".png"),
    "floats from 0 to 1": (lambda pixels: np.float32(pixels / 255), ".tif"),
    "degrees": (lambda pixels: np.float32(pixels / 10 - 20), ".tif"),
    "thermal": (lambda pixels: pixels.astype(np.uint16) + 7700, ".png"),
    "12 bits": (lambda pixels: pixels.astype(np.uint16) * 8, ".pgm"),
    "32 bits": (lambda pixels: pixels.astype(np.int32) * 1000 - 90_000, ".tif"),
}


def pixels_in(X):
    return [np.asarray(photograph.pixels) for photograph in Photographs(X).sample(1000)]


def test_every_form_gives_the_same_pixels(tmp_path):
    folder, planes = write_folder(tmp_path, [COLOUR]), COLOUR.transpose(2, 0, 1)
    path, opaque = folder / "000.png", np.dstack([COLOUR, GREY])
    dataset = TensorDataset(torch.tensor(planes[None]), torch.zeros(1))
    one = (folder, str(path), Image.fromarray(COLOUR), Image.fromarray(opaque), COLOUR)
    with Image.open(path) as unread:
        many = ([folder], folder.glob("*"), [unread], [planes], [opaque], planes[None], COLOUR[None], dataset)
        for X in one + many:
            assert np.array_equal(pixels_in(X), [COLOUR])
    assert np.array_equal(pixels_in(np.stack([GREY, GREY])), [GREY, GREY])


def test_a_folder_skips_no_photograph_in_silence(tmp_path):
    names = ["a.JFIF", "b.pgm", "c.avif", "d/a.bmp", "e.webp"]
    for name in [*names, ".hidden.png", ".cache/a.png"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        Image.fromarray(GREY).save(tmp_path / name)
    for name in ("notes.txt", "a.dng", "f.heic"):
        (tmp_path / name).write_text("not an image")
    photographs = Photographs(tmp_path)
    assert photographs.items == [tmp_path / name for name in [*names, "f.heic"]]
    assert all(photographs.read(index).size == (96, 64) for index in range(5))
    with pytest.raises(ValueError, match=r"f\.heic cannot be read as an image: its format is unknown"):
        photographs.read(5)


@pytest.mark.parametrize("suffix", [".tif", ".png"])
@pytest.mark.parametrize("upright", [GREY, COLOUR, GREY.astype(np.uint16) + 7700], ids=["grey", "colour", "16 bits"])
@pytest.mark.parametrize(("orientation", "turns"), [(3, 2), (6, 1), (8, 3)])
def test_a_turned_photograph_is_upright(tmp_path, suffix, upright, orientation, turns):
    exif, path = Image.Exif(), tmp_path / f"turned{suffix}"
    exif[0x0112] = orientation
    Image.fromarray(np.rot90(upright, turns).copy()).save(path, exif=exif)
    with Image.open(path) as unread:
        for X in (path, unread):
            assert np.array_equal(pixels_in(X)[0].squeeze(), upright)


def test_a_jpeg_that_is_decoded_smaller_keeps_its_own_upright_size(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(part(0, 800, 400)).save(tmp_path / "large.jpg", exif=exif)
    photograph = Photographs(tmp_path).read(0, least_area=100 * 200)
    assert (photograph.size, photograph.pixels.size) == ((400, 800), (100, 200))


def test_colour_keeps_its_16_bits(tmp_path):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    deep = COLOUR.astype(np.uint16) + 7700
    lines = b"".join(b"\0" + line.astype(">u2").tobytes() for line in deep)
    chunks = (b"IHDR" + struct.pack(">2I5B", 96, 64, 16, 2, 0, 0, 0), b"IDAT" + zlib.compress(lines), b"IEND")
    (tmp_path / "deep.png").write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, chunks)))
    assert np.array_equal(pixels_in(tmp_path), [deep])


@pytest.mark.parametrize("depth", DEPTHS)
def test_any_depth_gives_the_verdicts_of_8_bits_and_a_hot_part_is_caught(depth, tmp_path):
    convert, suffix = DEPTHS[depth]
    good = [convert(part(seed).astype(int)) for seed in range(100)]
    spotted = [convert(part(seed, spot=(20, 20, 40, 40)).astype(int)) for seed in range(3)]
    FastSVDD(64, random_state=0).fit(write_folder(tmp_path / "good", good[:60], suffix)).save(tmp_path / "model")
    model, hot = fastsvdd.load(tmp_path / "model"), convert(part(0).astype(int) + 40)
    assert model.is_anomaly(write_folder(tmp_path / "bad", [*spotted, hot], suffix)).all()
    assert model.is_anomaly(write_folder(tmp_path / "fresh", good[60:], suffix)).mean() < 0.2
    assert model.anomaly_score(hot[None, None]) == pytest.approx(model.anomaly_score(tmp_path / "bad")[-1], rel=1e-4)


def test_dead_pixels_and_a_dropped_frame_do_not_flatten_the_rest():
    frames = [part(seed).astype(np.uint16) + 7700 for seed in range(30)]
    for frame in frames:
        frame[0, :2] = 0, 65535
    frames[3][:] = 0
    assert ImageRows.for_training(Photographs(frames), any_size=True).host(slice(1)).std() > 0.2


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(1, 300), st.integers(1, 300))
def test_photographs_of_any_size_take_the_first_ones_shape(width, height):
    rows = ImageRows.for_training(Photographs([COLOUR, np.full((height, width), 51, np.uint8)]), any_size=False)
    assert np.allclose(rows.subset(np.array([1])).host(), np.full((1, 3, 64, 96), 0.2))


def test_deep_svdd_reads_a_folder_as_it_would_the_array(tmp_path):
    images = np.stack([part(seed, 24, 16) for seed in range(60)])
    model = DeepSVDD(layers=(2, 4), epochs=1, random_state=0).fit(write_folder(tmp_path, images))
    assert np.array_equal(model.anomaly_score(tmp_path), model.anomaly_score(images[:, None]))
    with pytest.raises(ValueError, match="training rows"):
        model.calibrate(tmp_path)


def test_bad_input_is_refused_with_the_cause(tmp_path):
    def read(X, like=(GREY,)):
        training = ImageRows.for_training(Photographs(like), any_size=True)
        return ImageRows.of(Photographs(X), training.row_shape, training.levels).host()

    (tmp_path / "empty").mkdir()
    cut = write_folder(tmp_path / "cut", [GREY]) / "000.png"
    cut.write_bytes(cut.read_bytes()[:500])
    for X, message in [
        (tmp_path / "absent", "no file or folder"),
        (tmp_path / "empty", "holds no images"),
        (cut, r"000\.png cannot be read"),
        ([GREY, GREY * np.nan], "image 1 has pixels that are NaN"),
        ([GREY * 9.0], "Give it as uint8"),
        ([GREY[:0]], "no pixels"),
        (np.stack([GREY] * 3), "one colour image or three grey ones"),
        ([np.zeros((5, 5, 5))], "1, 3 or 4 channels"),
        ([None], "image 0 must be"),
        (7, "X must be a folder"),
    ]:
        with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
            read(X)
    with pytest.raises(ValueError, match="image 0 has 8 bits"):
        read([GREY], like=[GREY.astype(np.uint16) + 7700])
