"""Labels as the labeling tools export them: each reaches its own photo, class and place."""

import json
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from agents.hevc import matching
from agents.hevc.boxes import read_boxes
from agents.hevc.labels import read_labels
from jaxenv.core import InputError

PHOTOS = {"a b.jpg": Path("/p/test/a b.jpg"), "é.jpg": Path("/p/test/é.jpg")}
CLASSES = ["person", "tvmonitor", "car", "dog"]
BOX = [0.1, 0.2, 0.4, 0.2]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    (tmp_path / "a/b/set").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "a/b/set")


def written(name, content):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


@pytest.mark.parametrize(
    "content",
    [
        "file,class_index\ntest/a b.jpg,3\ntrain/a b.jpg,9\ntest/é.jpg,7\n",
        "\ufefffile;class_index\r\n\r\na b.jpg;3\r\n;\r\né.jpg; 7",
        '"a b.jpg"\t3\r"test\\é.jpg"\t7.0\r'.encode("utf-16"),
        "My photos\n,name,truth\n,a b.jpg,3\n,é.jpg,7\n",
        "sep=;\nLabel;File\n3;a b.jpg\n7;é.jpg\n".encode("cp1252"),
        unicodedata.normalize("NFD", "a b.jpg,3,\n./é.jpg,7,\n"),
        "index,file,class_id\n0,a b.jpg,3\n1,é.jpg,7\n",
        ",file,width,category\n0,a b.jpg,5,3\n1,é.jpg,5,7\n",
        "file,class,class_index\nC:\\old\\a b.jpg,hen,3\nC:\\old\\é.jpg,owl,7\n",
        "a b.jpg,3.000000e+00\né.jpg,7.00E+00\n",
        "id,label\na b,3\né,7\n",
        "1,a b.jpg,3\n2,é.jpg,7\n",
    ],
)
def test_labels_read_alike_however_they_are_saved(content):
    assert read_labels(written("labels.csv", content), PHOTOS, 10) == {"a b.jpg": 3, "é.jpg": 7}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a b.jpg,3\n", r"é\.jpg has no label"),
        ("test/a b.jpg,3\ntrain/é.jpg,3\n", r"é\.jpg has no label"),
        ("a b.jpg,3\né.jpg,cat\n", "line 2: 'cat' is not a class from 0 to 9"),
        (",file,category\n0,a b.jpg,hen\n1,é.jpg,owl\n", "'hen' is not a class"),
        ("id,file,synset\n1,a b.jpg,n01\n2,é.jpg,n02\n", "'n01' is not a class"),
        ("index,file\n0,a b.jpg\n1,é.jpg\n", "--label-column"),
        ("a b.jpg,3\na b.jpg,4\n", "differing labels"),
        ("a b.jpg,3\né.jpg\n", "line 2: needs a file name and a class"),
        ("x.jpg,3\n", "no column holds the photos' file names"),
        ("\n", "no rows"),
    ],
)
def test_bad_labels_are_explained(content, message):
    with pytest.raises(InputError, match=message):
        read_labels(written("labels.csv", content), PHOTOS, 10)


def test_two_columns_that_could_be_the_class_are_not_guessed_between():
    written("labels.csv", "1st,2nd,3rd\n0,a b.jpg,3\n1,é.jpg,7\n")
    with pytest.raises(InputError, match="--label-column"):
        read_labels("labels.csv", PHOTOS, 10)
    for column in ("3", "3RD"):
        assert read_labels("labels.csv", PHOTOS, 10, column) == {"a b.jpg": 3, "é.jpg": 7}


def test_namesakes_in_other_folders_keep_their_own_entries():
    photos = {name: Path("/p", name) for name in ("cats/1.jpg", "dogs/1.jpg", "1.jpg")}
    entries = list(map(matching.parts_of, ["p/1.jpg", "/old/p/cats/1.jpg", "birds/1.jpg"]))
    assert matching.matched(entries, photos) == {"cats/1.jpg": [1], "dogs/1.jpg": [], "1.jpg": [0]}
    with pytest.raises(InputError, match=r"1\.jpg could be cats/1\.jpg or dogs/1\.jpg"):
        matching.matched([("1.jpg",)], photos)


def yolo(labels="labels/val"):
    return read_boxes(labels, {"a.jpg": Path("images/val/a.jpg")}, CLASSES)["a.jpg"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("labels/val/classes.txt", "\ufeffTV\r\ndog\r\n"),
        ("labels/obj.names", "tv monitor\ndog\n\n".encode("utf-16")),
        ("labels/val/_darknet.labels", "tv\ndog"),
        ("data.yaml", "nc: 2\nnames: ['tv', 'dog']\n"),
        ("pets.yml", "names:\n  1: dog\n  0: tv\n"),
        ("notes.json", '{"categories": [{"id": 1, "name": "dog"}, {"id": 0, "name": "tv"}]}'),
    ],
)
def test_yolo_classes_are_those_of_its_own_list(name, content):
    written("labels/val/a.txt", "1 0.3 0.3 0.4 0.2\n0 0.1 0.2 0.5 0.2 0.3 0.4\n")
    assert yolo().classes.tolist() == [1, 0]
    written(name, content)
    assert yolo().classes.tolist() == [3, 1]
    np.testing.assert_allclose(yolo().boxes, [BOX, BOX])


def test_yolo_files_are_found_from_the_root_and_keypoints_are_left_out():
    written("labels/train/a.txt", "0 0.5 0.5 1 1\n")
    written("labels/val/a.txt", "0 0.3 0.3 0.4 0.2 0.9 0.9 0.8 0.8\n")
    written("data.yaml", "kpt_shape: [2, 2]\nnames: [dog]\n")
    for labels in (".", "data.yaml", "labels"):
        np.testing.assert_allclose(yolo(labels).boxes, [BOX])


@pytest.mark.parametrize(
    ("row", "names", "message"),
    [
        ("0 30 30 40 20", "dog", "line 1: needs a class from 0 to 0"),
        ("0 0.3 0.3 0.4 0.2 0.9", "dog", "line 1: needs a class"),
        ("1 0.3 0.3 0.4 0.2", "dog", "line 1: needs a class from 0 to 0"),
        ("0 0.3 0.3 0.4 0.2", "yak", "no classes named 'yak'"),
    ],
)
def test_bad_yolo_rows_are_explained(row, names, message):
    written("labels/val/a.txt", row), written("classes.txt", names)
    with pytest.raises(InputError, match=message):
        yolo()


def test_an_empty_class_list_is_refused():
    written("classes.txt", ""), written("é.txt", "0 0.5 0.5 0.1 0.1")
    with pytest.raises(InputError, match="list of classes is empty"):
        read_boxes(".", PHOTOS, CLASSES)


def test_class_lists_that_disagree_are_refused():
    written("labels/val/a.txt", ""), written("classes.txt", "dog"), written("x.names", "car")
    with pytest.raises(InputError, match="list different classes"):
        yolo()


def coco(box=(), second=(), name="tv"):
    listed = {"id": 1, "file_name": "val/a.jpg", "width": 100, "height": 50}
    stored = {
        "images": [listed, listed | {"id": 2, "file_name": "val/b.jpg"} | dict(second)],
        "categories": [{"id": 72, "name": name}],
        "annotations": [{"image_id": 1, "category_id": 72, "bbox": [10, 10, 40, 10]} | dict(box)],
    }
    photos = {name: Path(name) for name in ("a.jpg", "b.jpg")}
    return read_boxes(written("c.json", json.dumps(stored)), photos, CLASSES)


@pytest.mark.parametrize(
    "box",
    [
        {},
        {"image_id": "001", "category_id": 72.0},
        {"bbox": [], "segmentation": [[10, 10, 50, 12, 30, 20]]},
    ],
)
def test_coco_boxes_reach_their_photo_and_class(box):
    found = coco(box)
    np.testing.assert_allclose(found["a.jpg"].boxes, [BOX])
    assert [each.classes.tolist() for each in found.values()] == [[1], []]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        *(({"box": {"bbox": b}}, "four numbers") for b in (["n/a", 1, 1, 1], [9, 9, -1, 1], None)),
        ({"box": {"bbox": [np.nan, 1, 1, 1]}}, "four numbers"),
        ({"box": {"bbox": [60, 10, 90, 40]}}, "leaves the photo"),
        ({"box": {"bbox": BOX}}, "not in pixels"),
        ({"box": {"image_id": 9}}, "images that it lacks"),
        ({"box": {"category_id": 9}}, "category 9, which is not listed"),
        ({"second": {"id": 1}}, "two of its images have the id 1"),
        ({"second": {"width": None}}, "needs a width"),
        ({"name": None}, "categories: its name is null"),
    ],
)
def test_bad_coco_files_are_explained(options, message):
    with pytest.raises(InputError, match=message):
        coco(**options)


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_boxes_drawn_on_a_photo_lying_on_its_side_are_refused(kind):
    exif = Image.Exif()
    exif[274] = 6
    Image.new("RGB", (100, 50)).save("a.jpg", kind, exif=exif)
    with pytest.raises(InputError, match="labeled at 100x50, but upright it is 50x100"):
        coco()
