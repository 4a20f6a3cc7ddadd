"""Folders of results: nothing stale is kept, and nothing of the user's is replaced."""

import contextlib
import os
import shutil
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import toys
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from jaxenv.coding import bitstream
from jaxenv.core import InputError
from jaxenv.io import images, manifest
from jaxenv.io.batches import Batch, Made
from jaxenv.io.files import atomic

FORMATS = Path(__file__).parents[1] / "formats"
ENCODE = ("encode", "photos", "--masks", "masks", "--rule", "--workers", 1)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def photos():
    toys.write_photos(Path("photos"), 2)
    Path("masks").mkdir()
    for i in range(3):
        Image.fromarray(np.uint8([[255, 0]])).save(f"masks/{i}.png")


def visible(folder):
    return {p.name: p.read_bytes() for p in Path(folder).iterdir() if not p.name.startswith(".")}


def copied(names, stop_at=None, endings=(".out",), **options):
    """A batch that writes each text file's content and the settings. Returns each one's status."""

    def make(path, wanted):
        if path.name == stop_at:
            raise KeyboardInterrupt
        if not (text := path.read_text()):
            raise InputError("it is empty")
        return Made([f"{text} {options.get('settings')} {e}".encode() for e in wanted], "")

    with manifest.writing(Path("out")) as results:
        batch = Batch(make=make, endings=endings, workers=1, **options)
        outcomes = batch.run({Path(n).name: Path(n) for n in names}, results)
        return [line if status == "other" else status for status, line, _ in outcomes]


def write(**texts):
    for name, text in texts.items():
        Path(name).write_text(text)


@settings(max_examples=40)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(["edit", "delete", "theirs", "run", "stop", "overwrite"]),
            st.sampled_from("abc"),
            st.integers(0, 1),
        ),
        max_size=8,
    )
)
def test_after_any_history_results_are_current_and_the_users_files_are_whole(history):
    shutil.rmtree("out", ignore_errors=True)
    Path("out").mkdir()
    write(a="a", b="b", c="c")
    theirs = set()
    for event, name, level in history:
        if event == "edit":
            Path(name).write_text(Path(name).read_text() + "+")
        elif event == "delete":
            Path(f"out/{name}.out").unlink(missing_ok=True)
            theirs.discard(name)
        elif event == "theirs":
            Path(f"out/{name}.out").write_text("mine")
            theirs.add(name)
        else:
            with contextlib.suppress(KeyboardInterrupt, InputError):
                stop = name if event == "stop" else None
                copied("abc", stop, settings={"level": level}, overwrite=event != "run")
    try:
        statuses = copied("abc", settings={"level": 1})
    except InputError as error:
        assert "level 0, not 1" in str(error)
        statuses = copied("abc", settings={"level": 1}, overwrite=True)
    for name, status in zip("abc", statuses, strict=True):
        current = f"{Path(name).read_text()} {{'level': 1}} .out"
        assert Path(f"out/{name}.out").read_text() == ("mine" if name in theirs else current)
        assert (status == "skipped") == (name in theirs)


@pytest.mark.parametrize("again", [True, False])
def test_a_stopped_overwrite_goes_on(again):
    write(a="a", b="b", c="c")
    copied("abc", settings={"level": 0})
    with pytest.raises(KeyboardInterrupt):
        copied("abc", "b", settings={"level": 1}, overwrite=True)
    assert copied("abc", settings={"level": 1}, overwrite=again) == ["kept", "written", "written"]
    assert len((Path("out") / manifest.NAME).read_text().splitlines()) == 3


def test_a_table_of_an_earlier_command_is_remade_with_its_labels():
    write(a="first")
    copied("a", endings=(".out", ".csv"))
    write(a="second")
    assert copied("a") == ["written"] and Path("out/a.csv").read_text().startswith("second")


def test_a_bad_picture_is_skipped_and_a_line_that_a_kill_cut_off_is_dropped():
    write(a="a", b="", c="c")
    assert copied("abc") == ["written", "skipped", "written"]
    with (Path("out") / manifest.NAME).open("a") as lines:
        lines.write('{"format_ver')
    write(b="b")
    assert copied("abc") == ["kept", "written", "kept"] and copied("abc") == ["kept"] * 3


def test_another_picture_of_the_same_name_does_not_replace_a_result():
    Path("other").mkdir()
    write(**{"a": "one", "other/a": "two"})
    copied(["a"])
    with pytest.raises(InputError, match="was made from a, not other/a"):
        copied(["other/a"])
    write(**{"other/a": "one"})
    assert copied(["other/a"]) == ["kept"]


def test_a_result_keeps_its_name_when_a_namesake_arrives():
    write(**{"x.jpg": "one", "x.png": "two"})
    copied(["x.jpg"])
    assert copied(["x.jpg", "x.png"]) == [
        "kept",
        "written",
        "out/x.out keeps its name, and is made from x.jpg",
    ]
    assert sorted(visible("out")) == ["x.out", "x.png.out"]


def test_only_a_result_that_was_made_again_is_deleted():
    write(a="a", b="b", c="c", d="d", e="e")
    copied("abcde")
    Path("a").rename("x"), Path("b").unlink(), Path("e").rename("y")
    write(**{"c": "new", "out/e.out": "mine"})
    moved, gone, changed, same, edited = copied("xy")[2:]
    assert "a.out is deleted" in moved and "e.out is left" in edited and not same
    assert gone.endswith("b is gone") and changed.endswith("c has changed")
    assert sorted(visible("out")) == [f"{name}.out" for name in "bcdexy"]


def test_results_follow_their_pictures_to_another_folder():
    Path("in").mkdir()
    write(**{"in/a": "a", "b": "b"})
    copied(["in/a"])
    Path("in").rename("day1")
    assert copied(["day1/a"]) == ["kept"] and copied("b") == ["written", ""]


def test_an_up_to_date_folder_may_be_read_only(monkeypatch):
    write(a="a", b="b")
    copied("a")
    monkeypatch.setattr(os, "access", lambda *_, **__: False)  # root may write anywhere
    assert copied("a") == ["kept"]
    with pytest.raises(InputError, match="not a writable folder"):
        copied("ab")


def test_a_users_lock_file_is_left_alone():
    Path("out").mkdir()
    write(**{"a": "a", "out/.lock": "the backup's"})
    copied("a")
    assert Path("out/.lock").read_text() == "the backup's"


@pytest.mark.parametrize("event", ["gone", "renamed", "unreadable", "edited"])
def test_a_total_size_is_the_folders(event, photos, cli):
    command = *ENCODE, "-o", "coded", "--total-size", 3000
    cli(*command)
    if event == "gone":
        Path("photos/1.png").unlink()
    elif event == "renamed":
        Path("photos/1.png").rename("photos/2.png")
    else:
        Path("photos/1.png" if event == "unreadable" else "coded/1.hevc").write_bytes(bytes(1900))
    assert "1.hevc" in cli(*command, status=2 * (event in ("unreadable", "edited")))
    assert len(files := visible("coded")) == 2 and 2700 < sum(map(len, files.values())) <= 3000


@pytest.mark.parametrize("size", ["0.2", "1.5", "0.0001kB"])
def test_a_total_size_is_whole_bytes(size, photos, refused):
    assert "must be like 50000" in refused(*ENCODE, "-o", "coded", "--total-size", size)


def test_a_second_process_is_refused(spawn):
    script = "import pathlib, time; from jaxenv.io import manifest\n"
    script += "with manifest.writing(pathlib.Path('out')): open('held', 'w'); time.sleep(99)"
    toys.wait_until(Path("held").exists, spawn("-c", script))
    with pytest.raises(InputError, match="in use by another run"):
        copied("")


def test_the_next_write_clears_what_a_killed_one_left(spawn):
    script = "import time; from jaxenv.io.files import atomic\n"
    script += "with atomic('d/a') as t: t.write_text('half'); open('held', 'w'); time.sleep(99)"
    toys.wait_until(Path("held").exists, writer := spawn("-c", script))
    for is_alive in (True, False):
        with atomic("d/a") as temporary:
            temporary.write_text("whole")
        assert ("half" in [p.read_text() for p in Path("d").iterdir()]) == is_alive
        writer.kill()
        writer.wait()
    assert os.listdir("d") == ["a"]


def test_encode_redoes_only_a_photo_whose_mask_changed(photos, cli, refused):
    cli(*ENCODE, "-o", "coded")
    before = visible("coded")
    Image.fromarray(np.uint8([[0, 255]])).save("masks/1.png")
    assert "Kept the results of 1" in cli(*ENCODE, "-o", "coded")
    cli(*ENCODE, "-o", "fresh")
    assert visible("coded") == visible("fresh") and visible("coded")["1.hevc"] != before["1.hevc"]
    assert "quality 50.0, not 9.0" in refused(*ENCODE, "-o", "coded", "--quality", 9)


def test_results_among_the_photos_are_never_taken_for_photos(photos, cli):
    for _ in range(2):
        cli(*ENCODE, "-o", "photos", "--format", "heic")
    assert sorted(visible("photos")) == ["0.heic", "0.png", "1.heic", "1.png"]
    cli("decode", "photos", "-o", "photos/decoded")
    assert list(images.find_images(["photos"])) == ["0.png", "1.png"]
    assert len(images.find_images(["photos/decoded"])) == 2


def test_decode_never_replaces_the_originals(photos, cli, refused):
    cli(*ENCODE, "-o", "coded")
    before = visible("photos")
    assert "never replaced" in refused("decode", "coded", "-o", "photos", "--overwrite")
    assert visible("photos") == before


def test_a_folder_without_a_manifest_loses_nothing(photos, refused):
    old = Path(shutil.copy(FORMATS / "v2/small.heic", "photos/0.heic")).read_bytes()
    assert "skipped 1 of 2" in refused(*ENCODE, "-o", "photos", "--format", "heic", "--overwrite")
    assert sorted(visible("photos")) == ["0.heic", "0.png", "1.heic", "1.png"]
    assert visible("photos")["0.heic"] == old


def test_the_depth_of_deep_photos_is_decided_once_and_kept(photos, cli):
    def brightness():
        return bitstream.decode(Path("coded/0.hevc").read_bytes()).mean()

    for i, level in enumerate((200, 4000)):
        imagecodecs.imwrite(f"photos/{i}.png", np.full((64, 64), level, np.uint16))
    cli(*ENCODE, "-o", "coded")
    assert brightness() == pytest.approx(200 / 4095 * 255, abs=3)
    Path("photos/1.png").unlink()
    printed = cli(*ENCODE, "-o", "coded")
    assert "Kept the results of 1" in printed and "4095 is kept as white" in printed
    imagecodecs.imwrite("photos/2.png", np.full((64, 64), 16000, np.uint16))
    cli(*ENCODE, "-o", "coded")
    assert brightness() == pytest.approx(200 / 16383 * 255, abs=3)


def test_segment_names_a_bad_image_and_does_the_rest_whatever_their_names(spawn):
    Path("images").mkdir()
    for name, corner in (("a", np.nan), (os.fsdecode(b"caf\xe9"), 0)):
        image = np.float32(toys.discs() > 0)
        image[0, 0] = corner
        Image.fromarray(image).save(f"images/{name}.tif")
    strict = {"PYTHONIOENCODING": "utf-8:strict"}
    process = spawn("-m", "agents.cli", "segment", "images", "-o", "out", "--csv", env=strict)
    printed = toys.finished(process, status=2)
    assert "skipped images/a.tif: the image holds NaN" in printed and "4 instances" in printed
    endings = "labels.tif", "objects.csv", "overlay.png", "preview.png"
    own = {os.fsdecode(b"caf\xe9_") + ending for ending in endings}
    assert set(visible("out")) == own | {"contact_sheet.png", "images.csv", "objects.csv"}


@pytest.mark.parametrize("command", ["encode", "decode", "segment"])
def test_a_video_is_called_one(command, refused, tiny_model):
    Path("clip.mp4").write_bytes(b"\0\0\0\x18ftypisom" + bytes(99))
    model = ("--model", tiny_model) * (command == "encode")
    assert "it is a video" in refused(command, "clip.mp4", "-o", "out", *model)
