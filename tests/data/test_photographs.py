"""The reader of images."""

import struct
import zlib
from contextlib import nullcontext, suppress
from itertools import product

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import TensorDataset

import fastsvdd
from fastsvdd import DeepSVDD, FastSVDD
from fastsvdd.data.images import ImageRows, Levels, UnreadableImageError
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
    """Each image's H×W×C values, but H×W for an 8-bit grey one."""
    photographs = ImageRows.of(X)
    read = (photographs.read(index).pixels for index in range(len(photographs)))
    return [values.squeeze() if values.dtype == np.uint8 else values for values in read]


def png_of(values):
    """Pillow writes few of the layouts that cameras do, so these two follow the formats' specifications."""

    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    height, width, channels = values.shape
    header = struct.pack(">2I5B", width, height, 8 * values.itemsize, [0, 4, 2, 6][channels - 1], 0, 0, 0)
    lines = b"".join(b"\0" + line.astype(values.dtype.newbyteorder(">")).tobytes() for line in values)
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, (b"IHDR" + header, b"IDAT" + zlib.compress(lines), b"IEND")))


def tiff_of(values, order="<", planar=False, compressed=False):
    height, width, channels = values.shape
    stored = values.astype(values.dtype.newbyteorder(order))
    strips = [plane.tobytes() for plane in (stored.transpose(2, 0, 1) if planar else [stored])]
    strips = list(map(zlib.compress, strips)) if compressed else strips
    sizes, body, entries = list(map(len, strips)), b"".join(strips), b""
    tags = {256: [width], 257: [height], 258: [8 * values.itemsize] * channels, 259: [8 if compressed else 1]}
    tags |= {262: [1 + (channels > 2)], 273: 8 + np.cumsum([0, *sizes[:-1]]), 277: [channels], 278: [height]}
    tags |= {279: sizes, 284: [1 + planar], 339: [1 + "uif".index(values.dtype.kind)] * channels}
    for tag, numbers in tags.items():
        data = struct.pack(f"{order}{len(numbers)}I", *numbers)
        if len(numbers) > 1:
            body, data = body + data, struct.pack(f"{order}I", 8 + len(body))
        entries += struct.pack(f"{order}HHI", tag, 4, len(numbers)) + data
    start = (b"II" if order == "<" else b"MM") + struct.pack(f"{order}HI", 42, 8 + len(body))
    return start + body + struct.pack(f"{order}H", len(tags)) + entries + bytes(4)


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
    with pytest.warns(UserWarning, match=r"not read as images \(2\): .*a\.dng, .*notes\.txt"):
        photographs = ImageRows.of(tmp_path)
    assert photographs.images == [tmp_path / name for name in [*names, "f.heic"]]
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
    photograph = ImageRows.of(tmp_path).read(0, least_area=100 * 200)
    assert (photograph.size, photograph.pixels.shape[:2]) == ((400, 800), (200, 100))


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
    assert ImageRows.for_training(frames, any_size=True).host(slice(1)).std() > 0.2


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.integers(1, 300), st.integers(1, 300))
def test_photographs_of_any_size_take_the_first_ones_shape(width, height):
    rows = ImageRows.for_training([COLOUR, np.full((height, width), 51, np.uint8)], any_size=False)
    assert np.allclose(rows.subset(np.array([1])).host(), np.full((1, 3, 64, 96), 0.2))


def test_deep_svdd_reads_a_folder_as_it_would_the_array(tmp_path):
    images = np.stack([part(seed, 24, 16) for seed in range(60)])
    model = DeepSVDD(layers=(2, 4), epochs=1, random_state=0).fit(write_folder(tmp_path, images))
    assert np.array_equal(model.anomaly_score(tmp_path), model.anomaly_score(images[:, None]))
    with pytest.raises(ValueError, match="training rows"):
        model.calibrate(tmp_path)


def test_bad_input_is_refused_with_the_cause(tmp_path):
    def read(X, like=(GREY,)):
        training = ImageRows.for_training(like, any_size=True)
        return ImageRows.of(X, training.row_shape, training.levels).host()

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


@pytest.mark.parametrize("channels", [1, 2, 3, 4])
def test_16_bit_colour_and_opacity_are_read_whole_or_refused(tmp_path, channels):
    deep = np.dstack([COLOUR, GREY])[:, :, :channels].astype(np.uint16) + 7700
    (tmp_path / "deep.png").write_bytes(png_of(deep))
    if channels == 2:
        with pytest.raises(UnreadableImageError, match=r"deep\.png.*Pillow decodes wrongly"):
            pixels_in(tmp_path)
    else:
        assert np.array_equal(pixels_in(tmp_path), [deep[:, :, :3]])


@pytest.mark.parametrize(("dtype", "channels"), [("u1", 3), ("u2", 1), ("u2", 3), ("i2", 1), ("i4", 1), ("f4", 1)])
def test_any_layout_gives_the_right_values_or_a_refusal(tmp_path, dtype, channels):
    values, path = (COLOUR[:, :, :channels].astype(int) + 7700).astype(dtype), tmp_path / "image"
    files = [tiff_of(values, *layout) for layout in product("<>", (False, True), (False, True))]
    if values.dtype.kind == "u":
        header = f"P{5 + channels // 2} 96 64 {np.iinfo(dtype).max}\n"
        files.append(header.encode() + values.astype(f">{dtype}").tobytes())
    for data in files:
        path.write_bytes(data)
        with suppress(UnreadableImageError) if data != files[0] else nullcontext():
            assert np.array_equal(pixels_in(path), [values])


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize(("dtype", "offset"), [("u4", 2**31 - 140), ("i4", -140)])
def test_a_32_bit_tiff_keeps_its_sign(tmp_path, dtype, offset, compressed):
    values = (GREY[:, :, None].astype(int) + offset).astype(dtype)
    (tmp_path / "deep.tif").write_bytes(tiff_of(values, compressed=compressed))
    assert np.array_equal(pixels_in(tmp_path), [values])


def test_signed_tiffs_are_read_as_their_arrays_are(tmp_path):
    frames = [part(seed).astype(np.int16)[:, :, None] + 7700 for seed in range(8)]
    frames[0][0, 0] = frames[4][0, 0] = -1
    for number, frame in enumerate(frames):
        (tmp_path / f"{number}.tif").write_bytes(tiff_of(frame))
    files, arrays = (ImageRows.for_training(X, any_size=True).host() for X in (tmp_path, frames))
    np.testing.assert_allclose(files, arrays, atol=1e-5)  # Pillow gives 32 bits, which round otherwise.
    assert files.std(axis=(1, 2, 3)).min() > 0.2


def test_levels_from_unsigned_images_also_serve_signed_ones():
    unsigned, levels = GREY.astype(np.uint16) + 7700, Levels(7700 / 65535, 7955 / 65535)
    rows = ImageRows.of([unsigned, unsigned.astype(np.int32)], (1, 64, 96), levels)
    np.testing.assert_allclose(rows.host()[:, 0], [GREY / 255] * 2, atol=1e-4)


@pytest.mark.parametrize("channels", [1, 3])
def test_a_drawing_that_is_only_in_the_opacity_is_refused(tmp_path, channels):
    drawing = np.dstack([0 * GREY] * channels + [GREY])
    for X in (write_folder(tmp_path, [drawing]), Image.fromarray(drawing), [drawing[:, :, [0, 0, 0, -1]] / 255]):
        with pytest.raises(UnreadableImageError, match="only in its opacity"):
            pixels_in(X)
    assert not pixels_in(Image.fromarray(0 * drawing))[0].any()  # A blank frame hides nothing.


def test_linked_folders_are_read_and_a_loop_of_links_ends(tmp_path):
    first, second = (write_folder(tmp_path / name, [GREY]) for name in ("first", "second"))
    (first / "on").symlink_to(second)
    (first / "up").symlink_to(tmp_path)
    (second / "back").symlink_to(first)
    assert ImageRows.of(first).images == [first / "000.png", first / "on/000.png"]


def test_a_damaged_avif_is_named(tmp_path):
    path = write_folder(tmp_path, [COLOUR], ".avif") / "000.avif"
    whole = path.read_bytes()
    start = whole.index(b"mdat") + 4
    path.write_bytes(whole[:start] + b"\xff" * (len(whole) - start))
    with pytest.raises(UnreadableImageError, match=r"000\.avif cannot be read"):
        pixels_in(path)


@pytest.mark.filterwarnings("error")
def test_a_huge_photograph_is_read_or_its_limit_is_named(tmp_path, monkeypatch):
    write_folder(tmp_path, [GREY], ".jpg")
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 4000)  # Pillow warns above this, and refuses above twice this.
    assert pixels_in(tmp_path)[0].shape == (64, 96)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 2000)
    with pytest.raises(UnreadableImageError, match="it has over 4,000 pixels"):
        pixels_in(tmp_path)


def levels_of(frames):
    return ImageRows.for_training(frames, any_size=True).levels


def test_a_small_hot_spot_and_a_rare_hot_part_stay_within_the_levels():
    frames = np.stack([np.float32(part(seed, 100, 100)) for seed in range(30)])
    with_spots, with_parts = frames.copy(), frames.copy()
    with_spots[:, :4, :4] = 400
    with_parts[:3] += 200
    assert levels_of(with_spots).white > 400
    assert levels_of(with_parts).white > 370


def test_training_images_fill_most_of_the_scale_and_a_dead_pixel_stays_near_it():
    ramp = np.linspace(20, 30, 10_000, dtype=np.float32).reshape(100, 100)
    assert 0.8 < np.ptp(levels_of([ramp]).applied(ramp)) < 0.9
    assert abs(levels_of([ramp]).applied(np.array([-1e9, 1e9])) - 0.5).max() <= 1.5


def test_16_bit_images_with_a_fair_range_are_read_as_8_bit_ones_are():
    deep = ImageRows.for_training([GREY.astype(np.uint16) * 257], any_size=True)
    np.testing.assert_allclose(deep.host()[0, 0], GREY / 255, atol=1e-6)


def test_8_bit_images_can_be_compared_with_dim_16_bit_ones():
    dim = GREY // 2
    deep = ImageRows.for_training([dim.astype(np.uint16) * 257], any_size=True)
    shallow = ImageRows.of([dim], deep.row_shape, deep.levels)
    np.testing.assert_allclose(shallow.host(), deep.host(), atol=1e-5)


def test_a_large_photograph_shrinks_for_a_detector_that_needs_one_size():
    assert ImageRows.for_training([part(0, 600, 300)], any_size=False).row_shape == (1, 128, 256)
