"""CZI, LIF, ND2 and OME-Zarr. Each holds the same two-channel field, with 0.25 um pixels."""

import contextlib
import csv
import json
import struct
from types import SimpleNamespace

import nd2
import numpy as np
import pytest
import tifffile
import toys
import zarr
from pylibCZIrw import czi

from jaxenv import coloring
from jaxenv.core import InputError

NAMES = ("Phalloidin", "DAPI")
NOISE = np.random.RandomState(0).randint(100, 130, (2, 64, 64))
FIELD = (NOISE + np.multiply.outer([0, 900], toys.discs() > 0)).astype(np.uint16)


def write_czi(path, fields, names=NAMES):
    with czi.create_czi(str(path)) as file:
        for scene, field in enumerate(fields):
            for c, plane in enumerate(field):
                file.write(plane[..., None], (100 * scene, 0), {"C": c}, scene=scene)
        file.write_metadata(channel_names=dict(enumerate(names)), scale_x=2.5e-7, scale_y=2.5e-7)


def write_lif(path, fields):
    """Leica's layout: a header of XML, then a block of pixels for each image."""

    def element(number, field):
        channels = "".join(
            f'<ChannelDescription DataType="0" ChannelTag="0" Resolution="16" Min="0" Max="1" '
            f'NameOfMeasuredQuantity="" Unit="" LUTName="Gray" IsLUTInverted="0" BitInc="0" '
            f'BytesInc="{c * field[0].nbytes}"><ChannelProperty><Key>DyeName</Key>'
            f"<Value>Leica/{name}</Value></ChannelProperty></ChannelDescription>"
            for c, name in enumerate(NAMES)
        )
        sides = "".join(
            f'<DimensionDescription DimID="{k}" NumberOfElements="{field.shape[-k]}" Origin="0" '
            f'Length="{(field.shape[-k] - 1) * 2.5e-7}" Unit="m" BitInc="0" BytesInc="{step}"/>'
            for k, step in ((1, 2), (2, 2 * field.shape[-1]))
        )
        return (
            f'<Element Name="Series{number}"><Data><Image><ImageDescription><Channels>{channels}'
            f"</Channels><Dimensions>{sides}</Dimensions></ImageDescription></Image></Data>"
            f'<Memory Size="{field.nbytes}" MemoryBlockID="Block{number}"/></Element>'
        )

    children = "".join(element(*each) for each in enumerate(fields))
    xml = (
        f'<LMSDataContainerHeader Version="2"><Element Name="project"><Children>{children}'
        "</Children></Element></LMSDataContainerHeader>"
    )
    parts = [struct.pack("<IIBI", 0x70, 2 * len(xml) + 5, 0x2A, len(xml)), xml.encode("utf-16-le")]
    for number, field in enumerate(fields):
        parts.append(struct.pack("<IIBQBI", 0x70, 26, 0x2A, field.nbytes, 0x2A, 6))
        parts += [f"Block{number}".encode("utf-16-le"), field.tobytes()]
    path.write_bytes(b"".join(parts))


def write_zarr(path, fields, version=3):
    """One image, or a plate with a well of several."""
    root = zarr.open_group(path, mode="w", zarr_format=version)
    axes = [{"name": "c", "type": "channel"}]
    axes += [{"name": name, "type": "space", "unit": "nanometer"} for name in "yx"]
    levels = [
        {"path": "0", "coordinateTransformations": [{"type": "scale", "scale": [1, 250, 250]}]}
    ]
    notes = {"multiscales": [{"axes": axes, "datasets": levels}]}
    notes["omero"] = {"channels": [{"label": name} for name in NAMES]}
    for number, field in enumerate(fields):
        group = root if len(fields) == 1 else root.require_group(f"A/1/{9 + number}")
        group.attrs.update({"ome": notes} if version == 3 else notes)
        group.create_array("0", data=field)


def write_ome(path, fields):
    notes = {
        "axes": "CYX",
        "Channel": {"Name": NAMES},
        "PhysicalSizeX": 0.25,
        "PhysicalSizeY": 0.25,
    }
    with tifffile.TiffWriter(path, ome=True) as file:
        for field in fields:
            file.write(field, metadata=notes)


WRITERS = {
    "a.czi": write_czi,
    "a.lif": write_lif,
    "a.ome.zarr": write_zarr,
    "b.zarr": lambda *given: write_zarr(*given, version=2),
    "a.ome.tif": write_ome,
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("scenes", ["one", "alike", "unlike"])
def test_pixels_sizes_names_and_scenes(name, scenes, tmp_path):
    others = {"one": [], "alike": [FIELD + 1], "unlike": [FIELD[:, :40, :48].copy()]}[scenes]
    WRITERS[name](tmp_path / name, [FIELD, *others])
    stacks = coloring.read_stacks(tmp_path / name)
    frames = [frame for stack in stacks for frame in stack.frames]
    for frame, field in zip(frames, [FIELD, *others], strict=True):
        np.testing.assert_array_equal(frame, np.moveaxis(field, 0, -1))
    assert stacks[0].axes == "P" * (scenes == "alike") + "YX"
    assert (stacks[-1].channel_names, stacks[-1].calibration[:4]) == (NAMES, (0.25, 0.25, 0, "um"))
    chosen = coloring.read_stacks(tmp_path / name, channels="dapi")[0]
    assert chosen.channel_names == ("DAPI",) and (chosen.frames[0, ..., 0] == FIELD[1]).all()


def test_a_czi_volume_over_time_and_in_color(tmp_path):
    colors = np.random.RandomState(0).randint(256, size=(2, 3, 8, 9, 3), dtype=np.uint8)
    with czi.create_czi(str(tmp_path / "a.czi")) as file:
        for t, z in np.ndindex(2, 3):
            file.write(colors[t, z, ..., ::-1].copy(), plane={"T": t, "Z": z})
        file.write_metadata(scale_x=5e-7, scale_y=5e-7, scale_z=2e-6)
    (stack,) = coloring.read_stacks(tmp_path / "a.czi")
    assert (stack.axes, stack.is_color, stack.calibration.anisotropy) == ("TZYX", True, 4)
    np.testing.assert_array_equal(stack.pixels, colors)


def test_nd2_through_a_stand_in_as_nothing_writes_it(tmp_path, monkeypatch):
    volume = SimpleNamespace(axesCalibrated=(True, True, False))
    channels = [SimpleNamespace(channel=SimpleNamespace(name=n), volume=volume) for n in NAMES]
    loop = nd2.structures.TimeLoop(3, 0, nd2.structures.TimeLoopParams(0, 1500, 0, {}))
    members = {
        "sizes": {"T": 3, "P": 2, "C": 2, "Y": 64, "X": 64},
        "dtype": FIELD.dtype,
        "asarray": lambda: FIELD + np.arange(6, dtype=np.uint16).reshape(3, 2, 1, 1, 1),
        "voxel_size": lambda: (0.25, 0.25, 1.0),
        "metadata": SimpleNamespace(channels=channels),
        "experiment": [loop],
    }
    assert set(members) < set(dir(nd2.ND2File))
    monkeypatch.setattr(
        nd2, "ND2File", lambda _: contextlib.nullcontext(SimpleNamespace(**members))
    )
    (stack,) = coloring.read_stacks(tmp_path / "a.nd2")
    assert (stack.axes, stack.channel_names) == ("PTYX", NAMES)
    assert stack.calibration == (0.25, 0.25, 0, "um", 1.5)
    assert (stack.pixels[1, 2, ..., 0] == FIELD[0] + 5).all()


@pytest.mark.parametrize("suffix", [".czi", ".lif", ".nd2", ".zarr"])
def test_a_damaged_file_is_named(suffix, tmp_path):
    (path := tmp_path / f"bad{suffix}").write_bytes(b"not an image" * 9)
    with pytest.raises(InputError, match=f"bad{suffix}: cannot read it"):
        coloring.read_stacks(path)


@pytest.mark.parametrize(
    "codec", [{"compressor": {"id": "pickle"}}, {"filters": [{"id": "pickle"}]}]
)
def test_a_pickle_in_a_zarr_is_refused_unread(codec, tmp_path):
    write_zarr(path := tmp_path / "a.zarr", [FIELD], version=2)
    notes = json.loads((path / "0/.zarray").read_text())
    (path / "0/.zarray").write_text(json.dumps(notes | codec))
    with pytest.raises(InputError, match=r"data type.*'pickle'"):
        coloring.read_stacks(path)


def test_segment_takes_the_nuclear_stain_or_lists_the_channels(tmp_path, cli):
    (folder := tmp_path / "images").mkdir()
    write_czi(folder / "two.czi", [FIELD, FIELD[:, :32].copy()])
    write_czi(folder / "unknown.czi", [FIELD], ("GFP", "405"))
    write_zarr(folder / "a.ome.zarr", [FIELD])
    command = "segment", folder, "-o", (out := tmp_path / "out"), "--csv"
    printed = cli(*command, status=2)
    assert "its channel DAPI is read" in printed and "0 is GFP, 1 is 405" in printed
    with (out / "images.csv").open(encoding="utf-8-sig", newline="") as file:
        rows = [(r["file"], r["position"], r["count"], r["channel"]) for r in csv.DictReader(file)]
    assert rows == [
        ("a.ome.zarr", "0", "4", "DAPI"),
        ("two.czi", "0", "4", "DAPI"),
        ("two.czi", "1", "2", "DAPI"),
        ("unknown.czi", "", "", ""),
    ]
    assert "Kept the results of 2" in cli(*command, status=2)
    write_zarr(folder / "a.ome.zarr", [FIELD[:, :32]])
    assert "a.ome_labels.tif: 2 instances" in cli(*command, status=2)
    for channel in ("405", 1):  # digits that are no position here are a name
        alone = "segment", folder / "unknown.czi", "-o", tmp_path / f"by {channel}"
        assert "4 instances" in cli(*alone, "--channels", channel)
