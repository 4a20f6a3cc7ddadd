import json
import sys

import bjontegaard
import numpy as np
import pytest
import skimage.data
import toys
from PIL import Image
from scipy.special import softmax
from scipy.stats import entropy

from agents import hevc, runs
from agents.hevc.methods import METHODS
from jaxenv.coding import bitstream
from jaxenv.coding.build import Classifier
from jaxenv.core import InputError, InputWarning
from jaxenv.io import images


def test_bd_rate_on_worked_examples():
    sizes = np.geomspace(0.01, 0.5, 8)
    anchor = sizes, -np.log(sizes)
    assert hevc.bd_rate(anchor, (0.7 * sizes, anchor[1])) == pytest.approx(-0.3)
    better_only_when_large = np.where(sizes > 0.2, 0.9 * sizes, sizes), anchor[1]
    assert hevc.bd_rate(anchor, better_only_when_large) == pytest.approx(0)
    with pytest.raises(InputError, match="do not overlap"):
        hevc.bd_rate(anchor, (sizes, anchor[1] + 50))


def test_bd_rate_agrees_with_the_bjontegaard_package():
    sizes = np.geomspace(0.03, 0.15, 6), np.geomspace(0.017, 0.12, 7)
    psnr = 40 + 4 * np.log(sizes[0]) + 5 * sizes[0], 42 + 4 * np.log(sizes[1]) - 2 * sizes[1]
    options = {"method": "pchip", "require_matching_points": False}
    expected = bjontegaard.bd_rate(sizes[0], psnr[0], sizes[1], psnr[1], **options) / 100
    rate = hevc.bd_rate((sizes[0], -psnr[0]), (sizes[1], -psnr[1]))
    assert rate < -0.2 and rate == pytest.approx(expected, abs=1e-3)


def test_bd_rate_says_what_it_covers():
    anchor = [0.03, 0.06, 0.12], [3, 2, 1]
    half = [0.015, 0.03], [3, 2]
    assert hevc.bd_delta(anchor, half).covered == pytest.approx((0.03, 0.06))
    with pytest.warns(InputWarning, match="only 0.03 to 0.06 bpp, 50%"):
        assert hevc.bd_rate(anchor, half) == pytest.approx(-0.5)
    with pytest.raises(InputError, match="they share 5%"):
        hevc.bd_rate(anchor, ([0.001, 0.002], [9, 2.9]))


def test_the_lead_over_the_strongest_rival_covers_the_anchors_quality():
    sizes = np.geomspace(0.01, 0.5, 6)[None]
    bpp = {"one QP": sizes, "shrink": 0.8 * sizes, "trial rule": 0.5 * sizes, "agent": 0.4 * sizes}
    result = hevc.Comparison(("photo",), bpp, {"judge": {"kl": dict.fromkeys(bpp, 1 / sizes)}})
    assert result.strongest("judge", "kl") == "trial rule"
    lead = result.delta("judge", "kl", "agent", "trial rule")
    assert (lead.rate, *lead.covered) == pytest.approx((-0.2, 0.015, 0.075))


def test_the_interval_covers_the_true_rate_95_times_in_100(monkeypatch):
    """Each photo saves a random share of its bits at every size, 30% on average."""
    monkeypatch.setattr(hevc.results, "_RESAMPLES", 150)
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


def test_quality_moves_the_shipped_policy_along_the_curve(pretrained):
    encoder, picture = hevc.Encoder(model=pretrained("resnet18").name), skimage.data.chelsea()
    low, middle, high = (encoder.encode(picture, quality) for quality in (0, 50, 100))
    assert 1.5 * low.bpp < middle.bpp < high.bpp / 1.5 and np.ptp(middle.qps) > 5


def test_a_size_is_met(tiny_model):
    encoder, picture = hevc.Encoder(model=tiny_model), toys.photo(190, 250)
    for target in (0.15, 0.6):
        assert encoder.encode(picture, bpp=target, scale=1).bpp == pytest.approx(target, rel=0.1)
    assert (encoder.encode(picture, bpp=1e-4, scale=1).qps == 51).all()
    assert sum(path.stat().st_size for path in runs.shipped().folder.rglob("*")) < 2e6


def test_encode_writes_streams_and_qp_maps(tmp_path, cli, refused, tiny_model):
    photos, output = toys.write_photos(tmp_path / "photos", 1), tmp_path / "coded"
    Image.fromarray(toys.photo(71, 130)).save(photos / "0.bmp")
    (photos / "broken.jpg").write_text("no")
    command = ("encode", photos, "-o", output, "--model", tiny_model, "--scale", 1)
    assert "skipped 1 of 3" in refused(*command, "--qp-maps")
    qps = np.loadtxt(output / "0.bmp.qp.txt", int).reshape(2, 3)
    assert (output / "0.bmp.hevc").read_bytes() == bitstream.encode(toys.photo(71, 130), qps)
    assert "--overwrite" in refused(*command, "--quality", 1)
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
    assert list(scores["kl"]) == list(METHODS) and summary["settings"]["shrink"]["side"] > 0
    curve = scores["kl"]["one QP"]["curve"]
    judge, originals = Classifier(tiny_model), [toys.photo(seed=i) for i in range(2)]
    coded = [bitstream.decode(bitstream.encode(each, 51)) for each in originals]
    before, after = ([softmax(judge.predict(x)) for x in each] for each in (originals, coded))
    assert curve[-1] == pytest.approx(entropy(before, after, axis=1).mean(), rel=0.02)
    assert 0 < curve[0] < curve[-1]
    assert "do not overlap" in printed  # this judge gives every photo one class at every size
    assert (tmp_path / "curves.png").exists()


OWN_MODEL = """
import numpy as np
from jaxenv.coding.build import Score
from jaxenv.io.images import resize

class Left:
    name, input_size = "left half", (64, 64)
    scores = (Score("error", lambda coded, original: np.square(coded - original).mean()),)

    def predict(self, picture):
        return resize(picture, (64, 64))[:, :32] / 10

    def sensitivity(self, picture):
        return np.array([[1, 0]])

    def distortion(self, output, original):
        return self.scores[0].record(output, original)

class Blind(Left):
    def sensitivity(self, picture):
        return np.full((2, 2), np.nan)
"""


@pytest.fixture
def own_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "vision", raising=False)
    (tmp_path / "vision.py").write_text(OWN_MODEL)
    return "vision:Left"


@pytest.mark.parametrize("rule", [None, hevc.Rule(), hevc.Rule(trial=False)])
def test_bits_go_where_an_own_model_looks(own_model, rule):
    encoder = hevc.Encoder(model=own_model, rule=rule)
    qps = encoder.encode(skimage.data.astronaut()[:128, :128], block=16, scale=1).qps
    assert qps.shape == (8, 8) and qps[:, :2].mean() < qps[:, 6:].mean() - 5


def test_a_large_photo_costs_what_its_small_copy_does(own_model):
    encoder, large = (
        hevc.Encoder(model=own_model),
        images.resize(skimage.data.coffee(), (900, 1201)),
    )
    coded, small = (encoder.encode(x) for x in (large, images.resize(large, (90, 120))))
    assert len(coded.stream) < 1.3 * len(small.stream)
    assert bitstream.decode(coded.stream).shape == large.shape
    assert bitstream.decode(coded.stream, restore=False).shape == (56, 74, 3)
    limited = encoder.encode(large, max_side=101, format="heic").stream
    assert bitstream.decode(limited, restore=False).shape == (74, 100, 3)
    assert encoder.encode(large, bpp=0.02, scale="auto").bpp == pytest.approx(0.02, rel=0.1)
    assert bitstream.original_size(encoder.encode(large[:300, :300], scale=1).stream) is None


@pytest.mark.parametrize("shape", [(1, 1), (3, 999), (41, 33)])
def test_a_tiny_or_thin_photo_is_never_enlarged(own_model, shape):
    stream = hevc.Encoder(model=own_model).encode(toys.photo(*shape), scale="auto").stream
    assert bitstream.decode(stream, restore=False).shape == (*shape, 3)


def test_heic_results_among_the_photos_are_not_coded_again(own_model, tmp_path, cli, refused):
    photos = toys.write_photos(tmp_path / "photos", 1)
    command = ("encode", photos, "-o", photos / "coded", "--format", "heic", "--overwrite")
    for _ in range(2):
        printed = cli(*command, "--model", own_model, "--rule")
        assert "coding for left half, which reads 64x64 pixels" in printed
    assert [path.name for path in (photos / "coded").rglob("[!.]*")] == ["0.heic"]
    assert "must be (height, width), finite" in refused(*command, "--model", "vision:Blind")
    assert "lacks name, input_size" in refused(*command, "--model", "vision:np")
    assert "at most 1" in refused(*command, "--scale", 2)


def test_a_run_folder_never_imports_the_model_that_it_names(own_model, tmp_path, cli, refused):
    photos, fine = toys.write_photos(tmp_path / "photos", 4), ("--block", 32, "--qps", 20, 35, 50)
    cli("build", "coding", photos, "--model", own_model, "--size", 64, 64, *fine, "-o", "data")
    small = ("--total-steps", 54, "--num-envs", 2, "--agent", "all-actions")
    cli("train", "coding", "--data", "data", "--observe-sensitivity", *small, "-o", "run")
    command = ("encode", photos, "--run", "run", "-o", "coded", "--qp-maps")
    assert "pass --model vision:Left" in refused(*command)
    assert "only blocks of 32" in refused(*command, "--model", own_model, "--block", 16)
    cli(*command, "--model", own_model, "--scale", 1)
    assert set(np.loadtxt("coded/0.qp.txt")) <= {20, 35, 50}
    compare = ("compare", photos, "--run", "run", "--model", own_model, "--size", 64, 64)
    assert "photos were also trained or tuned on" in cli(*compare, "--methods", "optimum")


def test_tuning_finds_the_size_that_suits_and_masks_can_guide(own_model, tmp_path):
    (masks := tmp_path / "masks").mkdir()
    for folder, photo in (("tune", skimage.data.coffee()), ("test", skimage.data.astronaut())):
        (tmp_path / folder).mkdir()
        Image.fromarray(photo).save(tmp_path / folder / f"{folder}.png")
        np.save(masks / f"{folder}.npy", np.float32([[1, 0]]).repeat(64, 1))
    options = {"judges": [own_model], "size": (128, 128), "bpp_range": (0.15, 1), "masks": masks}
    options |= {"methods": ["shrink"], "settings": {"shrink": {"side": 0.05}}}
    assert hevc.compare("test", tune_on="tune", **options).settings["shrink"]["side"] > 0.5
    result = hevc.compare("test", **options | {"methods": ["agent", "CAM rule"]})
    assert all(result.delta("left half", "error", m).rate < -0.1 for m in ("agent", "CAM rule"))
