"""The tables of `segment`, whatever happens to its inputs and its results."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import toys
from microscope_files import write_ome
from toys import nuclei, table

from agents.segmentation import summaries
from agents.segmentation.segmenter import Segmenter
from jaxenv.io import manifest

COMMAND = "segment", "in", "-o", "out", "--csv"
SUMMARIES = "images.csv", "objects.csv", "contact_sheet.png"


def write(path, count):
    Path(path).parent.mkdir(exist_ok=True)
    tifffile.imwrite(path, nuclei(toys.discs() * (toys.discs() <= count)))


def counted(folder="out"):
    """By image, its count in images.csv and its rows in objects.csv."""
    files = [row["file"] for row in table(f"{folder}/objects.csv")]
    return {r["file"]: (r["count"], files.count(r["file"])) for r in table(f"{folder}/images.csv")}


@pytest.fixture(autouse=True)
def segmented(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    write("in/a.tif", 2), write("in/b.tif", 3)
    cli(*COMMAND)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda: os.rename("in/a.tif", "in/c.tif"), "a_labels.tif is deleted"),
        (lambda: os.rename("in/a.tif", "in/a.tiff"), ""),
        (lambda: os.remove("in/a.tif"), "a_labels.tif is left as it was"),
        (lambda: write("in/a.tiff", 4), "a_labels.tif keeps its name"),
        (lambda: write("in/a.tif", 4), ""),
        (lambda: os.remove("out/a_objects.csv"), ""),
        (lambda: os.remove("out/objects.csv") or write("in/c.tif", 1), ""),
    ],
)
def test_the_summaries_are_those_of_a_fresh_run(change, named, cli):
    change()
    assert named in cli(*COMMAND[:-1])
    cli("segment", "in", "-o", "fresh", "--csv")
    for name in SUMMARIES:
        assert Path("out", name).read_bytes() == Path("fresh", name).read_bytes()


def test_an_up_to_date_folder_is_not_read_again(cli, monkeypatch):
    monkeypatch.setattr(Segmenter, "read", None)
    assert "Kept the results of 2" in cli(*COMMAND)


def test_a_result_is_made_again_when_the_others_change_its_view(cli):
    tifffile.imwrite("in/a.tif", ~nuclei(toys.discs()))
    tifffile.imwrite("in/b.tif", nuclei(0 * toys.discs()))
    assert "inverted" in cli(*COMMAND) and "inverted" in table("out/images.csv")[1]["warnings"]
    write("in/a.tif", 2)
    assert "inverted" not in cli(*COMMAND) + Path("out/images.csv").read_text()


def test_an_image_that_has_become_unreadable_has_no_count(cli):
    Path("in/a.tif").write_bytes(b"II*\0")
    assert "a_labels.tif is left as it was" in cli(*COMMAND, status=2)
    assert counted() == {"a.tif": ("", 0), "b.tif": ("3", 3)}


def test_a_table_that_was_edited_loses_no_row_and_is_kept(cli):
    Path("out/a_objects.csv").write_text("my notes")
    cli(*COMMAND, status=2)
    assert counted() == {"a.tif": ("2", 2), "b.tif": ("3", 3)}
    assert "never replaced" in table("out/images.csv")[0]["warnings"]
    assert Path("out/a_objects.csv").read_text() == "my notes"


def test_images_of_another_command_stay_in_the_tables_once(cli):
    write("more/c.tif", 4)
    cli("segment", "more", "-o", "out")
    assert counted() == {"a.tif": ("2", 2), "b.tif": ("3", 3), "c.tif": ("4", 4)}
    cli("segment", ".", "-o", "out")
    assert list(counted()) == ["in/a.tif", "in/b.tif", "more/c.tif"]
    os.remove("out/more/c_objects.csv")
    assert "more/c.tif: its objects are not in objects.csv" in cli(*COMMAND)


def test_a_contact_sheet_that_is_no_longer_needed_goes(cli, monkeypatch):
    monkeypatch.setattr(summaries, "_MOST_ON_A_SHEET", 1)
    assert "contact_sheet_2.png" in cli(*COMMAND)
    os.remove("in/b.tif")
    cli(*COMMAND)
    assert [path.name for path in Path("out").glob("contact*")] == ["contact_sheet.png"]


def test_results_are_no_inputs_after_a_rename_a_copy_or_a_wildcard(cli):
    cli("segment", "in", "-o", "in", "--csv")
    os.rename("in", "day1")
    assert "Kept the results of 2" in cli("segment", "day1", "-o", "day1")
    shutil.copytree("day1", "copy", ignore=shutil.ignore_patterns(".*"))
    for folder, images in (("x", ["copy"]), ("y", Path("day1").glob("[a-z]*.[pt]??"))):
        cli("segment", *images, "-o", folder, "--csv")
        assert list(counted(folder)) == ["a.tif", "b.tif"]


def test_a_column_holds_one_stain(cli):
    stains = {"DAPI": nuclei(toys.discs()), "GFP": np.full((64, 64), 7, np.uint16)}
    write_ome("in/c.ome.tif", [np.stack([*stains.values()])], [*stains])
    write_ome("in/d.ome.tif", [np.stack([*stains.values()][::-1])], [*stains][::-1])
    cli(*COMMAND)
    rows = table("out/objects.csv")
    held = {(r["channel_1"], r["channel_2"], r["mean_2"], bool(r["mean_0"])) for r in rows}
    assert held == {("", "", "", True), ("DAPI", "GFP", "7.0", False)}


def test_a_manifest_that_the_last_release_kept_beside_its_folder_moves_in(cli):
    shutil.copytree(Path(__file__).parents[1] / "formats/v3/segmented", ".", dirs_exist_ok=True)
    assert "--overwrite" in cli("segment", "scans", "-o", "scans", status=2)  # a new policy
    cli("segment", "scans", "-o", "scans", "--overwrite")
    assert counted("scans") == {"a.tif": ("4", 4)}
    assert Path("scans", manifest.NAME).exists() and not Path(f".scans{manifest.NAME}").exists()
