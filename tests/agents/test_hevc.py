import json
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import skimage.data
import toys
from PIL import Image

from agents import hevc, runs
from agents.hevc.labels import read_labels
from jaxenv.coding import bitstream
from jaxenv.core import InputError


def test_bd_rate_on_worked_examples():
    sizes = np.geomspace(0.01, 0.5, 8)
    anchor = sizes, -np.log(sizes)
    assert hevc.bd_rate(anchor, (0.7 * sizes, anchor[1])) == pytest.approx(-0.3)
    better_only_when_large = np.where(sizes > 0.2, 0.9 * sizes, sizes), anchor[1]
    assert hevc.bd_rate(anchor, better_only_when_large) == pytest.approx(0)
    with pytest.raises(InputError, match="do not overlap"):
        hevc.bd_rate(anchor, (sizes, anchor[1] + 50))


def test_the_interval_covers_the_true_rate_95_times_in_100(monkeypatch):
    """Each photo saves a random share of its bits at every size, 30% on average."""
    monkeypatch.setattr(hevc.comparison, "_RESAMPLES", 150)
    random, sizes = np.random.RandomState(0), np.tile(np.geomspace(0.01, 0.5, 6), (40, 1))
    scores = {"judge": {"kl": dict.fromkeys(("one QP", "agent"), 1 / sizes)}}
    covered = 0
    for _ in range(100):
        bpp = {"one QP": sizes, "agent": sizes * random.uniform(0.5, 0.9, (40, 1))}
        rate, low, high = hevc.Comparison(("photo",) * 40, bpp, scores).bd_rate(
            "judge", "kl", "agent"
        )
        assert low < rate < high
        covered += low < -0.3 < high
    assert 88 <= covered <= 99


PHOTOS = {"a b.jpg": Path("/p/test/a b.jpg"), "é.jpg": Path("/p/test/é.jpg")}


@pytest.mark.parametrize(
    "content",
    [
        "file,class_index\ntest/a b.jpg,3\ntrain/a b.jpg,9\ntest/é.jpg,7\n".encode(),
        "\ufefffile;class_index\r\n\r\na b.jpg;3\r\n;\r\né.jpg; 7".encode(),
        '"a b.jpg"\t3\r"test\\é.jpg"\t7.0\r'.encode("utf-16"),
        "My photos\n,name,truth\n,a b.jpg,3\n,é.jpg,7\n".encode(),
        "sep=;\nLabel;File\n3;a b.jpg\n7;é.jpg\n".encode("cp1252"),
        unicodedata.normalize("NFD", "a b.jpg,3,\n./é.jpg,7,\n").encode(),
    ],
)
def test_labels_read_alike_however_they_are_saved(tmp_path, content):
    (tmp_path / "labels.csv").write_bytes(content)
    assert read_labels(tmp_path / "labels.csv", PHOTOS, 10) == {"a b.jpg": 3, "é.jpg": 7}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a b.jpg,3\n", r"é\.jpg has no label"),
        ("a b.jpg,3\né.jpg,cat\n", "line 2: 'cat' is not a class from 0 to 9"),
        ("a b.jpg,3\na b.jpg,4\n", "differing labels"),
        ("a b.jpg,3\né.jpg\n", "line 2: needs a file name and a class"),
        ("\n", "no rows"),
    ],
)
def test_bad_labels_are_explained(tmp_path, content, message):
    (tmp_path / "labels.csv").write_text(content, encoding="utf-8")
    with pytest.raises(InputError, match=message):
        read_labels(tmp_path / "labels.csv", PHOTOS, 10)


@pytest.mark.parametrize("header", ["index,file,target", "id,file,category", "1st,2nd,3rd"])
def test_two_columns_of_numbers_are_not_guessed_between(tmp_path, header):
    (path := tmp_path / "labels.csv").write_text(f"{header}\n0,a b.jpg,3\n1,é.jpg,7\n", "utf-8")
    with pytest.raises(InputError, match="--label-column"):
        read_labels(path, PHOTOS, 10)
    for column in ("3", header.split(",")[2].upper()):
        assert read_labels(path, PHOTOS, 10, column) == {"a b.jpg": 3, "é.jpg": 7}


def test_quality_moves_the_shipped_policy_along_the_curve(pretrained):
    encoder, picture = hevc.Encoder(model=pretrained("resnet18").name), skimage.data.chelsea()
    low, middle, high = (encoder.encode(picture, quality) for quality in (0, 50, 100))
    assert 1.5 * low.bpp < middle.bpp < high.bpp / 1.5 and np.ptp(middle.qps) > 5


def test_a_size_is_met(tiny_model):
    encoder, picture = hevc.Encoder(model=tiny_model), toys.photo(190, 250)
    for target in (0.15, 0.6):
        assert encoder.encode(picture, bpp=target).bpp == pytest.approx(target, rel=0.1)
    assert (encoder.encode(picture, bpp=1e-4).qps == 51).all()
    assert sum(path.stat().st_size for path in runs.shipped().folder.rglob("*")) < 2e6


def test_encode_writes_streams_and_qp_maps(tmp_path, cli, refused, tiny_model):
    photos, output = toys.write_photos(tmp_path / "photos", 1), tmp_path / "coded"
    Image.fromarray(toys.photo(71, 130)).save(photos / "0.bmp")
    (photos / "broken.jpg").write_text("no")
    command = ("encode", photos, "-o", output, "--model", tiny_model)
    assert "Skipped 1" in cli(*command, "--qp-maps")
    qps = np.loadtxt(output / "0.bmp.qp.txt", int).reshape(2, 3)
    assert (output / "0.bmp.hevc").read_bytes() == bitstream.encode(toys.photo(71, 130), qps)
    assert "--overwrite" in refused(*command)
    assert "not both" in refused(*command, "--quality", 1, "--bpp", 1)


def test_compare_measures_real_files(tmp_path, cli, tiny_model):
    photos = toys.write_photos(tmp_path / "photos", 2)
    (tmp_path / "labels.csv").write_text("0.png,1\n1.png,2\n")
    options = ("--labels", tmp_path / "labels.csv", "--size", 128, 128, "--bpp-range", 0.1, 2)
    printed = cli("compare", photos, "-o", tmp_path, "--model", tiny_model, *options)
    summary = json.loads((tmp_path / "comparison.json").read_text())
    real = np.mean([len(bitstream.encode(toys.photo(seed=i), 51)) for i in range(2)])
    assert summary["bpp"]["one QP"][-1] == pytest.approx(8 * real / 128**2)
    (scores,) = summary["judges"].values()
    assert list(scores) == ["kl", "agreement", "top1"]
    assert list(scores["kl"]) == ["one QP", "CAM rule", "agent", "optimum"]
    curve = scores["kl"]["one QP"]["curve"]
    assert 0 < curve[0] < curve[-1]
    assert "do not overlap" in printed  # this judge gives every photo one class at every size
    assert (tmp_path / "curves.png").exists()
