"""Photos as cameras and phones save them."""

import struct

import imagecodecs
import numpy as np
import pillow_heif
import pytest
import tifffile
import toys
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageCms, PngImagePlugin

from jaxenv.coding import bitstream
from jaxenv.coding.build.photos import find_masks, read_mask
from jaxenv.core import InputError, InputWarning
from jaxenv.io import images
from jaxenv.io.batches import output_stems

RAMP = np.broadcast_to(np.linspace(0, 1, 40), (24, 40))


def near(path, expected, tolerance=1, **options):
    assert (
        np.abs(images.read_rgb(path, **options) - np.asarray(expected, float)).mean() <= tolerance
    )


def swapped_profile():
    """sRGB with its red and blue primaries exchanged."""
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    profile = profile.replace(b"rXYZ", b"????").replace(b"bXYZ", b"rXYZ").replace(b"????", b"bXYZ")
    return profile  # which still calls itself sRGB


@pytest.mark.parametrize(
    ("mode", "suffix"),
    [
        ("RGB", "JPG"),
        ("RGB", "webp"),
        ("RGB", "bmp"),
        ("L", "png"),
        ("P", "png"),
        ("RGBA", "png"),
        ("LA", "png"),
        ("CMYK", "jpeg"),
        ("CMYK", "TIFF"),
        ("I;16", "png"),
        ("I;16", "tif"),
    ],
)
def test_pictures_read_alike_however_they_are_saved(tmp_path, mode, suffix):
    gray = np.linspace(0, 255, 40 * 30).reshape(40, 30).astype(np.uint8)
    deep = Image.fromarray(gray.astype(np.uint16) * 257)
    (deep if mode == "I;16" else Image.fromarray(gray).convert(mode)).save(tmp_path / f"a.{suffix}")
    (path,) = images.find_images([tmp_path]).values()
    assert np.abs(images.read_rgb(path) - gray[..., None].astype(int)).max() <= 6


def test_exif_rotation_is_applied(tmp_path):
    exif, picture = Image.Exif(), toys.photo(20, 30)
    exif[274] = 6
    Image.fromarray(picture).save(tmp_path / "a.png", exif=exif)
    np.testing.assert_array_equal(images.read_rgb(tmp_path / "a.png"), np.rot90(picture, -1))
    deep = picture.astype(np.uint16) * 257
    tifffile.imwrite(tmp_path / "a.tif", deep, extratags=[(274, "H", 1, 6)])
    np.testing.assert_array_equal(images.read_rgb(tmp_path / "a.tif"), np.rot90(picture, -1))


@pytest.mark.parametrize("name", ["a.HEIC", "a.jpg"])
def test_heic_is_read_upright_without_changing_pillow(tmp_path, name, monkeypatch):
    Image.init()
    monkeypatch.delitem(Image.OPEN, "HEIF", raising=False)  # imageio registers it
    monkeypatch.setattr(Image, "ID", [kind for kind in Image.ID if kind != "HEIF"])
    exif, picture = Image.Exif(), toys.photo(70, 100)
    exif[274] = 6
    heif = pillow_heif.from_pillow(Image.fromarray(picture))
    heif.save(tmp_path / name, quality=-1, chroma=444, exif=exif.tobytes())
    near(images.find_images([tmp_path])[name], np.rot90(picture, -1))
    assert "HEIF" not in Image.OPEN


def coded(path, color, primaries, transfer):
    """A flat picture whose file states its color space by the codes of H.273."""
    picture = Image.new("RGB", (64, 64), color)
    if path.suffix == ".heic":
        codes = {"color_primaries": primaries, "transfer_characteristics": transfer}
        pillow_heif.from_pillow(picture).save(path, quality=-1, **codes)
    elif path.suffix == ".avif":
        codes = {"primaries": primaries, "transfer": transfer}
        path.write_bytes(imagecodecs.avif_encode(np.asarray(picture), level=99, **codes))
    else:
        (chunks := PngImagePlugin.PngInfo()).add(b"cICP", bytes([primaries, transfer, 0, 1]))
        picture.save(path, pnginfo=chunks, icc_profile=swapped_profile())
    return path


@pytest.mark.parametrize("suffix", ["heic", "avif", "png"])
@pytest.mark.parametrize(
    ("stored", "primaries", "transfer", "shown"),
    [
        ((234, 51, 35), 12, 13, (255, 0, 0)),  # Display P3
        ((128, 55, 13), 1, 8, (188, 128, 64)),  # linear
        ((200, 90, 30), 1, 1, (200, 90, 30)),
    ],
)
def test_coded_color_spaces(tmp_path, suffix, stored, primaries, transfer, shown):
    near(path := coded(tmp_path / f"a.{suffix}", stored, primaries, transfer), shown, 5)
    if suffix == "heic":
        np.testing.assert_array_equal(bitstream.decode(path.read_bytes()), images.read_rgb(path))


@pytest.mark.parametrize("suffix", ["heic", "avif", "png"])
@pytest.mark.parametrize(("transfer", "white", "peak"), [(16, 148, 192), (18, 191, 255)])
def test_hdr_is_tone_mapped(tmp_path, suffix, transfer, white, peak):
    """The signals of 203 and 1,000 nits are BT.2408's. Reinhard's curve takes the first to 0.52."""
    for stored, shown in ((white, 191), (peak, 255)):
        with pytest.warns(InputWarning, match="tone-mapped"):
            near(coded(tmp_path / f"a.{suffix}", (stored,) * 3, 9, transfer), (shown,) * 3, 2)


@pytest.mark.parametrize("tags", [{0xA001: 0xFFFF, 0xA005: {1: "R03"}}, {0xA001: 2}])
def test_adobe_rgb_by_exif(tmp_path, tags):
    (exif := Image.Exif())[0x8769] = tags
    Image.new("RGB", (16, 16), (190, 90, 60)).save(tmp_path / "a.jpg", quality=99, exif=exif)
    near(tmp_path / "a.jpg", (217, 90, 56), 1.5)


@pytest.mark.parametrize(
    ("chunks", "shown"),
    [
        ({b"gAMA": [100_000]}, (188, 128, 64)),
        ({b"gAMA": [45_455]}, (128, 55, 13)),
        ({b"cHRM": [31270, 32900, 15000, 6000, 30000, 60000, 64000, 33000]}, (13, 55, 128)),
    ],
)
def test_a_pngs_gamma_and_chromaticities(tmp_path, chunks, shown):
    info = PngImagePlugin.PngInfo()
    for name, numbers in chunks.items():
        info.add(name, struct.pack(f">{len(numbers)}I", *numbers))
    Image.new("RGB", (8, 8), (128, 55, 13)).save(tmp_path / "a.png", pnginfo=info)
    near(tmp_path / "a.png", shown)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("xmp", [b"", b'<x:xmpmeta hdrgm:Version="1.0"/>'])
def test_a_jpeg_with_a_gain_map_is_its_main_picture(tmp_path, xmp):
    main, gains = Image.new("RGB", (64, 48), (200, 90, 30)), Image.new("L", (16, 12), 128)
    main.save(tmp_path / "a.jpg", "MPO", save_all=True, append_images=[gains], xmp=xmp)
    near(tmp_path / "a.jpg", main, 2)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tif", "webp", "heic"])
def test_a_color_profile_is_applied(tmp_path, suffix):
    image = Image.new("RGB", (64, 64), (200, 90, 30))
    image.info["icc_profile"] = profile = swapped_profile()
    image = pillow_heif.from_pillow(image) if suffix == "heic" else image
    image.save(tmp_path / f"a.{suffix}", icc_profile=profile)
    near(tmp_path / f"a.{suffix}", (30, 90, 200), 3)


def test_a_broken_profile_and_further_pages_are_said(tmp_path):
    image = Image.new("RGB", (8, 8), (200, 90, 30))
    image.save(
        tmp_path / "a.tif",
        icc_profile=struct.pack("9i", *range(9)),
        save_all=True,
        append_images=[image],
    )
    with pytest.warns(InputWarning) as said:
        near(tmp_path / "a.tif", image, 0)
    assert "first of its 2 frames" in str(said[0].message) and "profile" in str(said[1].message)


@pytest.mark.parametrize("bits", [8, 10, 12, 14])
@pytest.mark.parametrize(
    ("name", "channels"), [("a.png", 1), ("a.png", 3), ("a.tif", 1), ("a.tif", 3)]
)
def test_shallow_data_in_a_16_bit_file_reaches_white(tmp_path, bits, name, channels):
    values = np.rint(np.dstack([RAMP] * channels) * (2**bits - 1)).astype(np.uint16).squeeze()
    (tifffile if name == "a.tif" else imagecodecs).imwrite(tmp_path / name, values.copy(order="C"))
    with pytest.warns(InputWarning, match=f"{2**bits - 1} is taken as white.*--bit-depth"):
        near(tmp_path / name, 255 * RAMP[..., None])
    near(tmp_path / name, 255 * RAMP[..., None] / 2 ** (16 - bits), bit_depth=16)


@pytest.mark.filterwarnings("ignore::jaxenv.core.InputWarning")
@pytest.mark.parametrize(("dtype", "white"), [(np.uint16, 4095), (np.float32, 255)])
def test_a_dark_frame_stays_darker_than_its_neighbor(tmp_path, dtype, white):
    for name, share in (("dark.tif", 0.05), ("bright.tif", 0.9)):
        tifffile.imwrite(tmp_path / name, (RAMP * share * white).astype(dtype))
    near(tmp_path / "dark.tif", 255 * 0.05 * RAMP[..., None])


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_a_miniswhite_photo(tmp_path, dtype):
    values = ((1 - RAMP) * np.iinfo(dtype).max).astype(dtype)
    tifffile.imwrite(tmp_path / "a.tif", values, photometric="miniswhite")
    near(tmp_path / "a.tif", 255 * RAMP[..., None])


@pytest.mark.parametrize("on", [np.uint8(1), np.uint16(1), np.uint16(255), np.uint16(65535)])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_mask_is_full_at_any_depth(tmp_path, on, channels):
    imagecodecs.imwrite(tmp_path / "a.png", (np.dstack([RAMP > 0.5] * channels) * on).squeeze())
    np.testing.assert_array_equal(read_mask(tmp_path / "a.png", RAMP.shape), 255 * (RAMP > 0.5))


def test_two_masks_for_one_photo_are_refused(tmp_path):
    for name in ("a.png", "a.npy"):
        (tmp_path / name).touch()
    with pytest.raises(InputError, match="both claim"):
        find_masks(tmp_path, ["a.jpg"])


def test_other_files_are_counted_and_linked_folders_are_searched_once(tmp_path):
    photos = toys.write_photos(tmp_path / "photos", 1)
    for name in ("a.MOV", "b.mov", "c.dng", ".DS_Store"):
        (photos / name).touch()
    (photos / "more").symlink_to(toys.write_photos(tmp_path / "elsewhere", 1))
    (photos / "loop").symlink_to(photos)
    with pytest.warns(InputWarning, match=r"other kinds: 2 \.mov, 1 \.dng$"):
        assert list(images.find_images([photos])) == ["0.png", "more/0.png"]


@given(st.sets(st.lists(st.sampled_from([".jpg", ".png"]), min_size=1, max_size=4).map("".join)))
def test_no_two_photos_share_an_output(endings):
    names = [f"x{ending}" for ending in endings]
    assert len(set(output_stems(names).values())) == len(names)
