"""Streams and HEIC files, as other programs open them."""

import av
import numpy as np
import pillow_heif
import pytest
import toys
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from jaxenv.coding import bitstream
from jaxenv.coding.grid import grid_of, to_tiles
from jaxenv.core import InputError


@pytest.mark.parametrize("block", [64, 32, 16])
def test_each_blocks_qp_reaches_the_bitstream(block):
    picture = np.random.RandomState(0).randint(64, 192, (128, 192, 1), np.uint8).repeat(3, 2)
    qps = np.random.RandomState(0).choice([8, 18, 28, 38], grid_of(128, 192, block))

    def errors(qp):
        decoded = bitstream.decode(bitstream.encode(picture, qp, block))
        return np.log(to_tiles((decoded - picture.astype(float)) ** 2, block).mean((1, 2, 3)))

    levels = np.unique(qps)
    nearest = np.abs([errors(qps) - errors(qp) for qp in levels]).argmin(0)
    # A coarse neighbor's filters spill over into a small block.
    assert np.mean(levels[nearest] == qps.ravel()) >= (1 if block == 64 else 0.9)


@pytest.mark.parametrize(
    "shape", [(1, 1), (3, 501), (30, 100), (70, 10), (63, 67), (65, 131), (128, 66)]
)
def test_libheif_opens_heic_at_the_right_size(shape):
    ramps = np.stack([*np.indices(shape) / 3, np.full(shape, 90)], -1).astype(np.uint8)
    qps = np.full(grid_of(*shape, 16), 12)
    opened = pillow_heif.open_heif(bitstream.encode(ramps, qps, 16, format="heic"))
    assert opened.size == shape[::-1] and opened.info["chroma"] == 420
    assert np.abs(np.asarray(opened) - ramps.astype(int)).max() < 6


@pytest.mark.parametrize("format", bitstream.FORMATS)
@pytest.mark.parametrize("color", [(255, 0, 0), (0, 200, 40), (0, 0, 0), (255, 255, 255)])
def test_colors_come_back(format, color):
    stream = bitstream.encode(np.full((64, 64, 3), color, np.uint8), 10, format=format)
    assert np.abs(bitstream.decode(stream) - np.array(color)).max() <= 3


@settings(max_examples=20)
@given(st.tuples(*[st.integers(65, 2**21 - 1)] * 2), st.sampled_from(bitstream.FORMATS))
def test_the_original_size_is_stored(original, format):
    picture = np.zeros((64, 64, 3), np.uint8)
    stream = bitstream.encode(picture, 51, original=original, format=format)
    assert bitstream.original_size(stream) == original
    assert bitstream.decode(stream, restore=False).shape == picture.shape
    assert bitstream.original_size(bitstream.encode(picture, 51, format=format)) is None


def test_ffmpeg_passes_over_the_stored_size(tmp_path):
    (tmp_path / "a.hevc").write_bytes(bitstream.encode(toys.photo(64, 96), 30, original=(640, 960)))
    with av.open(tmp_path / "a.hevc") as container:
        assert [(frame.height, frame.width) for frame in container.decode(video=0)] == [(64, 96)]


@pytest.mark.parametrize("shape", [(64, 96), (30, 101)])
def test_a_stream_that_is_cut_off_anywhere_is_refused(shape):
    stream = bitstream.encode(toys.photo(*shape), 40)
    assert bitstream.decode(stream, check=True).shape == (*shape, 3)
    for length in range(0, int(0.9 * len(stream)), 7):  # the rest may hold only padding
        with pytest.raises(InputError, match="HEVC stream"):
            bitstream.decode(stream[:length], check=True)


def test_decode_restores_the_size_and_skips_what_is_broken(tmp_path, cli):
    (coded := tmp_path / "coded").mkdir()
    for format in bitstream.FORMATS:
        stream = bitstream.encode(toys.photo(64, 96), 30, original=(131, 197), format=format)
        (coded / f"{format}.{format}").write_bytes(stream)
        (coded / f"cut_{format}.{format}").write_bytes(stream[: len(stream) // 2])
    (coded / "empty.hevc").touch()
    assert "skipped 3" in cli("decode", coded, "-o", tmp_path / "full", status=2)
    cli("decode", coded, "-o", tmp_path / "small", "--coded-size", status=2)
    for folder, size in (("full", (197, 131)), ("small", (96, 64))):
        assert [Image.open(path).size for path in (tmp_path / folder).glob("[!.]*")] == [size] * 2


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"qp": 52}, "from 0 to 51"),
        ({"qp": np.full((1, 1), 30), "block": 32}, r"a QP map of \(2, 2\)"),
        ({"qp": 30, "block": 8}, "64, 32 or 16"),
        ({"qp": 30, "format": "heif"}, "did you mean 'heic'"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises(InputError, match=message):
        bitstream.encode(toys.photo(64, 64), **options)


@pytest.mark.parametrize("kind", bitstream.FORMATS)
def test_color_stays_where_it_was(kind):
    x, picture = np.arange(256), np.full((64, 256, 3), 128, np.uint8)
    picture[..., 0] = 128 + 60 * np.sin(x * np.pi / 8)
    picture[..., 2] = 256 - picture[..., 0].astype(int)

    def place(rgb):
        wave = (rgb[32, :, 0].astype(float) - rgb[32, :, 2])[32:-32]
        return np.angle(wave @ np.exp(-1j * np.pi / 8 * x[32:-32])) * 8 / np.pi

    decoded = bitstream.decode(bitstream.encode(picture, 4, format=kind))
    assert place(decoded) == pytest.approx(place(picture), abs=0.05)


@pytest.mark.parametrize("shape", [(1088, 2048), (1090, 2048), (16, 4216), (16, 4218)])
def test_blocks_of_16_work_at_any_size(shape):
    qps = np.full([-(-side // 16) for side in shape], 40)
    stream = bitstream.encode(np.zeros((*shape, 3), np.uint8), qps, 16, format="heic")
    assert bitstream.decode(stream).shape == (*shape, 3)


def test_heic_is_written_only_as_wide_as_it_can_be_read():
    strip = np.zeros((64, 65_530, 3), np.uint8)
    widest = bitstream.encode(strip[:, :-2], 40, format="heic")
    assert bitstream.decode(widest).shape == (64, 65_528, 3)
    with pytest.raises(InputError, match="no side over 65,528"):
        bitstream.encode(strip, 40, format="heic")
    with pytest.raises(InputError, match="cannot hold a picture of 65530x2"):
        bitstream.encode(strip[:2], 40)
