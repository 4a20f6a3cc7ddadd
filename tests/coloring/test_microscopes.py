"""CZI, LIF, ND2 and OME-Zarr. Each holds the same two-channel field, with 0.25 um pixels."""

import json

import numpy as np
import pytest
import tifffile
import toys
from microscope_files import (
    NAMES,
    Lif,
    add_to_czi,
    write_czi,
    write_lif,
    write_nd2,
    write_ome,
    write_zarr,
)
from pylibCZIrw import czi

from jaxenv import coloring
from jaxenv.core import InputError, InputWarning

NOISE = np.random.RandomState(0).randint(100, 130, (2, 64, 64))
FIELD = (NOISE + np.multiply.outer([0, 900], toys.discs() > 0)).astype(np.uint16)


COLORS = np.random.RandomState(0).randint(256, size=(8, 12, 3), dtype=np.uint8)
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
    if others and name != "a.czi":
        named = {"a.lif": ["Series0", "Series1"], "a.ome.tif": ["Field 0", "Field 1"]}
        found = [scene for stack in stacks for scene in stack.position_names]
        assert found == named.get(name, ["A/1/9", "A/1/10"])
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


def test_a_czi_has_its_scenes_dyes_and_time_stamps_whatever_its_first_frames_number(tmp_path):
    with czi.create_czi(str(path := tmp_path / "a.czi")) as file:
        for t in range(3):
            file.write(FIELD[1, ..., None] + t, plane={"T": 5 + t})
        file.write_metadata(channel_names={0: "Ch1"})
    scenes = '<S><Scenes><Scene Index="0" Name="P5"><ArrayName>B7</ArrayName></Scene></Scenes></S>'
    add_to_czi(path, (b"</Dimensions>", f"{scenes}</Dimensions>".encode()), (10, 12.4, 15))
    add_to_czi(path, (b'Name="Ch1">', b'Name="Ch1"><Fluor>ATTO 488</Fluor>'))
    (stack,) = coloring.read_stacks(path, channels="atto 488")
    assert (stack.pixels[:, 0, 0, 0] == FIELD[1, 0, 0] + np.arange(3)).all()
    assert (stack.channel_titles, stack.position_names) == (["Ch1 (ATTO 488)"], ("B7 P5",))
    assert stack.calibration.seconds == 2.5


@pytest.mark.parametrize(
    ("missing", "shape", "lost"),
    [([(3, 1)], (3, 2), "frames"), ([(1, 0), (2, 0), (3, 0)], (4, 1), "channels")],
)
def test_planes_that_were_never_taken_are_not_read_as_black(missing, shape, lost, tmp_path):
    with czi.create_czi(str(tmp_path / "a.czi")) as file:
        for t, c in sorted(set(np.ndindex(4, 2)) - set(missing)):
            file.write(FIELD[c, ..., None], plane={"T": t, "C": c})
        file.write_metadata(channel_names=dict(enumerate(NAMES)))
    with pytest.warns(InputWarning, match=f"lacks planes in 1 of its {lost}"):
        (stack,) = coloring.read_stacks(tmp_path / "a.czi")
    assert stack.pixels.shape[::3] == shape and stack.pixels.all()
    assert stack.channel_names == NAMES[-shape[1] :]


def test_a_channel_in_color_is_chosen_by_its_name(tmp_path):
    write_czi(
        tmp_path / "a.czi", [[COLORS[..., 0].copy(), COLORS[..., ::-1].copy()]], ("GFP", "Pol")
    )
    (stack,) = coloring.read_stacks(tmp_path / "a.czi", channels="Pol")
    assert stack.is_color and (stack.pixels == COLORS).all()
    (stack,) = coloring.read_stacks(tmp_path / "a.czi", channels=["GFP", "Pol blue"])
    assert not stack.is_color and (stack.pixels == COLORS[..., ::2]).all()


def test_color_cameras_store_blue_first(tmp_path):
    lif = Lif()
    lif.save(tmp_path / "a.lif", lif.image("a", COLORS[..., ::-1], "YXC", ()))
    write_nd2(tmp_path / "a.nd2", COLORS[None, ..., ::-1], ["Camera"])
    for name in ("a.lif", "a.nd2"):
        (stack,) = coloring.read_stacks(tmp_path / name)
        assert stack.is_color and (stack.pixels == COLORS).all()
    (blue,) = coloring.read_stacks(tmp_path / "a.lif", channels="Blue")
    assert (blue.pixels == COLORS[..., 2:]).all()


def test_wavelengths_are_channels_and_lifetime_maps_are_left_out(tmp_path):
    lif = Lif()
    maps = '<Element Name="FLIM"><Data><SingleMoleculeDetection IsImage="true"/></Data><Children>'
    maps += f"{lif.image('Fast Flim', FIELD[0], 'YX')}</Children></Element>"
    path = lif.save(tmp_path / "a.lif", lif.image("scan", FIELD, "LYX", children=maps))
    (stack,) = coloring.read_stacks(path)
    assert (stack.axes, stack.channel_names) == ("YX", ("250 nm", "500 nm"))
    assert (stack.pixels[..., 1] == FIELD[1]).all()


def test_a_confocals_channels_are_the_dyes_of_its_active_detectors(tmp_path):
    dyes = {1: "FITC", 2: "Cy5", 3: "TRITC"}
    detectors = "".join(f'<Detector Channel="{k}" IsActive="{k % 2}"/>' for k in dyes)
    bands = "".join(f'<MultiBand Channel="{k}" DyeName="Leica/{v}"/>' for k, v in dyes.items())
    setting = f"<DetectorList>{detectors}</DetectorList><Spectro>{bands}</Spectro>"
    setting = f"<ATLConfocalSettingDefinition>{setting}</ATLConfocalSettingDefinition>"
    lif = Lif()
    image = lif.image("a", FIELD, dyes=(), attachment=f"<Attachment>{setting}</Attachment>")
    for channel in ("TRITC", "Green"):
        (stack,) = coloring.read_stacks(lif.save(tmp_path / "a.lif", image), channels=channel)
        assert stack.channel_names == ("TRITC",) and (stack.pixels[..., 0] == FIELD[1]).all()


def test_an_odd_series_does_not_keep_the_others_from_being_segmented(tmp_path, cli):
    lif = Lif()
    series = {"line": "CTX", "side": "CZX", "field": "CYX"}
    images = [lif.image(name, FIELD, axes) for name, axes in series.items()]
    path = lif.save(tmp_path / "a.lif", lif.image("other", FIELD, dyes=("GFP", "RFP")), *images)
    printed = cli("segment", path, "-o", tmp_path / "out", "--csv")
    for said in ("line is left out", "side is a side view", "other is left out: it has 2 channels"):
        assert f"its series {said}" in printed
    rows = toys.table(tmp_path / "out/images.csv")
    assert [(row["scene"], row["count"]) for row in rows] == [("side", "4"), ("field", "4")]
    assert [row["scene"] for row in toys.table(tmp_path / "out/objects.csv")][3:5] == [
        "side",
        "field",
    ]


def test_an_nd2_time_lapse_of_positions_that_was_stopped(tmp_path):
    points = {f"i{k:010}": {"dPosX": 0.0, "dPosY": 0.0, "dPosName": f"B{k}"} for k in (2, 3)}
    places = {"eType": 2, "uLoopPars": {"uiCount": 2, "Points": points}}
    timing = {"uiCount": 3, "dStart": 0.0, "dPeriod": 0.0, "dDuration": 0.0}
    timing |= {f"d{kind}PeriodDiff": 1500.0 for kind in ("Avg", "Min", "Max")}
    loop = {"eType": 1, "uLoopPars": timing, "ppNextLevelEx": {"i0000000000": places}}
    frames = np.moveaxis(FIELD, 0, -1) + np.arange(5, dtype=np.uint16).reshape(5, 1, 1, 1)
    write_nd2(tmp_path / "a.nd2", frames, loop=loop)
    with pytest.warns(InputWarning, match="lacks planes in 1 of its frames"):
        (stack,) = coloring.read_stacks(tmp_path / "a.nd2")
    assert (stack.axes, stack.channel_names, stack.position_names) == ("PTYX", NAMES, ("B2", "B3"))
    assert stack.calibration == (0.25, 0.25, 0, "um", 1.5)
    np.testing.assert_array_equal(stack.pixels, frames[[[0, 2], [1, 3]]])


def test_an_ome_tiff_has_its_wells_dyes_and_measured_interval(tmp_path):
    notes = {"axes": "TYX", "Name": "a", "Channel": {"Name": ["Ch1"], "Fluor": ["DAPI"]}}
    notes["Plane"] = {"DeltaT": [1.0, 4.0], "DeltaTUnit": ["min"] * 2}
    tifffile.imwrite(path := tmp_path / "a.ome.tif", FIELD, metadata=notes)
    well = '<Well Row="6" Column="10"><WellSample><ImageRef ID="Image:0"/></WellSample></Well>'
    xml = tifffile.tiffcomment(path).replace("<Image ", f"<Plate>{well}</Plate><Image ")
    tifffile.tiffcomment(path, xml.encode())
    (stack,) = coloring.read_stacks(path, channels="DAPI")
    assert (stack.position_names, stack.calibration.seconds) == (("G11 a",), 180)


@pytest.mark.parametrize("share", [0.3, 0.55, 0.9, 0.995])
@pytest.mark.parametrize(
    "options",
    [
        {"ome": True},
        {"tile": (16, 16)},
        {"metadata": None},
        {"compression": "zlib"},
        {"bigtiff": True},
    ],
)
def test_a_tiff_that_was_cut_off_is_refused(options, share, tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", np.tile(FIELD, (4, 1, 1)), **options)
    assert coloring.read_stacks(path, axes="ZYX")[0].pixels.shape == (8, 64, 64, 1)
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    with pytest.raises(InputError, match=r"a\.tif: cannot read it"):
        coloring.read_stacks(path, axes="ZYX")


@pytest.mark.parametrize("name", ["a.czi", "a.lif", "a.nd2"])
def test_a_microscopes_file_that_was_cut_off_is_refused(name, tmp_path):
    path, fields = tmp_path / name, [FIELD] * 3
    write_nd2(path, np.moveaxis(fields, 1, -1)) if name == "a.nd2" else WRITERS[name](path, fields)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 3 // 4])
    with pytest.raises(InputError, match="cannot read it"):
        coloring.read_stacks(path)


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
    rows = [
        (r["file"], r["position"], r["count"], r["channel"]) for r in toys.table(out / "images.csv")
    ]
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
