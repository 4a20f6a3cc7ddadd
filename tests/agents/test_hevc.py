import json
import sys
from pathlib import Path

import bjontegaard
import numpy as np
import pytest
import skimage.data
import toys
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from scipy.special import softmax
from scipy.stats import entropy
from skimage.metrics import peak_signal_noise_ratio

from agents import hevc, runs
from agents.hevc import sizes, totals
from agents.hevc.encoder import _beyond
from agents.hevc.methods import METHODS
from jaxenv.coding import bitstream
from jaxenv.coding.build import Classifier, load_model
from jaxenv.coding.build.survey import Survey
from jaxenv.core import InputError, InputWarning
from jaxenv.io import images
from jaxenv.vision.detections import Detections, objects_lost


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


def test_psnr_is_compared_at_equal_quality_for_the_model():
    """The agent needs half the bytes, and has 1 dB less at any size. A doubling gives 3 dB."""
    sizes = np.geomspace(0.01, 0.5, 6)[None]
    bpp = {"one QP": sizes, "agent": sizes / 2}
    psnr = {"one QP": 40 + 3 * np.log2(sizes), "agent": 39 + 3 * np.log2(sizes / 2)}
    scores = {"judge": {"kl": dict.fromkeys(bpp, 1 / sizes)}}
    ours, theirs = hevc.Comparison(("a",), bpp, scores, psnr=psnr).psnr_at_equal(
        "judge", "kl", "agent"
    )
    assert (theirs, ours - theirs) == pytest.approx((40 + 1.5 * np.log2(0.03 * 0.15), -4))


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
    assert "CC BY-SA 4.0" in (runs.shipped().folder / "CREDITS.md").read_text(encoding="utf-8")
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
    psnr = np.mean([*map(peak_signal_noise_ratio, originals, coded)])
    assert summary["psnr"]["one QP"][-1] == pytest.approx(psnr, abs=0.01)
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
    height, width, _ = bitstream.decode(coded.stream, restore=False).shape
    assert width / height == pytest.approx(4 / 3, rel=0.03) and 40 < height <= 1.3 * 56
    limited = encoder.encode(large, max_side=101, format="heic").stream
    assert bitstream.decode(limited, restore=False).shape == (74, 100, 3)
    assert encoder.encode(large, bpp=0.02, scale="auto").bpp == pytest.approx(0.02, rel=0.1)
    assert bitstream.original_size(encoder.encode(large[:300, :300], scale=1).stream) is None


@pytest.mark.parametrize("shape", [(1, 1), (3, 999), (41, 33)])
def test_a_tiny_or_thin_photo_is_never_enlarged(own_model, shape):
    stream = hevc.Encoder(model=own_model).encode(toys.photo(*shape), scale="auto").stream
    assert bitstream.decode(stream, restore=False).shape == (*shape, 3)


def test_a_run_on_the_cues_of_format_2_chooses_the_qps_that_it_did(own_model):
    encoder = hevc.Encoder(Path(__file__).parents[1] / "formats/v2/runs/cues", own_model)
    picture = skimage.data.astronaut()[:128, :128]
    qps = encoder.encode(picture, 30, block=32, scale=1).qps
    assert np.mean(qps == [[42, 42, 42, 51]] * 2 + [[42, 42, 51, 51]] * 2) > 0.85
    # That release placed chroma half a pixel away, which moves the errors a little.
    cues = [0.703, 0.756, 0.762, 0.975, 1.427, 0.336, -0.558, 0.225, 0.959, 0.567, 0.138]
    assert encoder.survey(picture, encoder.model).cues((128, 128), 32)[0] == pytest.approx(
        cues, abs=0.05
    )
    assert bitstream.decode(encoder.encode(picture).stream).shape == picture.shape


def test_the_cues_take_one_trial_and_one_reading_of_the_original(own_model):
    model, read = load_model(own_model), []
    predict = model.predict
    model.predict = lambda picture: read.append(picture.shape) or predict(picture)
    hevc.Encoder(model=model, trials=1).encode(skimage.data.astronaut(), bpp=0.02)
    assert sorted(read) == [(64, 64, 3), (512, 512, 3)]


def test_an_own_models_other_methods_are_left_alone(own_model):
    class Talkative(type(load_model(own_model))):
        def analyze(self, picture):
            return "a report"

    picture = skimage.data.astronaut()
    ours, theirs = (hevc.Encoder(model=m).encode(picture) for m in (own_model, Talkative()))
    assert ours.stream == theirs.stream


def test_a_detectors_cues_count_its_classes_and_what_the_trial_made_up():
    class Finder:
        name, input_size, scores = "finder", (576, 576), ()
        distortion = staticmethod(objects_lost)

        def predict(self, picture):
            classes = np.array([3, 3, 5] if len(picture) == 512 else [3, 3, 7, 8])
            return Detections(np.ones((len(classes), 4)), classes, np.ones(len(classes)))

        def sensitivity(self, picture):
            return np.array([[9.0, 1.0]])

    survey = Survey(skimage.data.astronaut(), Finder())
    cues = np.exp(survey.cues((64, 64), 32)) - 0.02
    assert survey.shape == (360, 360)
    assert cues[0, 0] / cues[1, 0] == pytest.approx(3, rel=0.1)
    assert cues[0, [4, 5, 8, 9]] == pytest.approx([1, 2, np.e, 3], rel=1e-4)


def test_a_block_goes_on_rising_past_the_policys_coarsest_qp():
    def wanted(level):
        return np.array([[60.0, 45.0]]) - 29 * level

    beyond = _beyond(lambda level: np.minimum(wanted(level), 51), 51)
    for level in (-0.5, 0, 0.1, 0.7):
        np.testing.assert_allclose(beyond(level), wanted(level))


def test_a_size_near_the_models_own_becomes_it():
    found = [sizes.for_bytes((576, 576), (224, 224), size, 0.5)[0] for size in (400, 900, 3000)]
    assert found == [128, 224, 280]
    assert sizes.for_bytes((576, 768), (224, 224), 900, 0.5) == (152, 208)


def test_a_photo_that_gets_more_bytes_is_coded_larger(own_model):
    encoder, busy = hevc.Encoder(model=own_model, trials=1), skimage.data.astronaut()
    plain = images.resize(images.resize(busy, (3, 3)), busy.shape[:2])
    sides = [
        len(bitstream.decode(encoder.encode(picture, quality).stream, restore=False))
        for picture, quality in ((plain, 20), (busy, 20), (busy, 100))
    ]
    assert sides[0] < sides[1] <= sides[2] <= 1.3 * 64 + 1


@given(st.integers(0, 99), st.integers(8, 300), st.floats(0.05, 0.95))
@settings(max_examples=40)
def test_a_total_size_is_nearly_filled_and_never_passed(seed, count, share):
    """Each file grows in steps of 3%, at its own pace."""
    random = np.random.RandomState(seed)

    def coder(size, growth):
        def at(level):
            octets = int(size * 1.03 ** np.floor(growth * level / 0.03))
            return hevc.Encoded(bytes(octets), np.array(level), 0)

        return at

    coders = [coder(random.uniform(300, 900), random.uniform(1, 3)) for _ in range(count)]
    least, most = (sum(len(at(level).stream) for at in coders) for level in (-1, 2))
    total = int(least * (most / least) ** share)
    files = totals.within(coders, total, workers=1)
    assert 0.98 * total <= sum(len(file.stream) for file in files) <= total
    assert np.ptp([file.qps for file in files]) < 0.02


@pytest.mark.parametrize(
    ("text", "count"), [("2MB", 2_000_000), ("1.5 kib", 1536), ("800k", 800_000), (".1GB", 10**8)]
)
def test_a_total_size_is_read_as_people_write_it(text, count):
    assert totals.in_bytes(text) == totals.in_bytes(count) == count


def test_a_folder_fits_a_total_size_also_after_it_changes(own_model, tmp_path, cli, refused):
    (photos := tmp_path / "photos").mkdir()
    names = ("astronaut", "coffee", "chelsea", "rocket", "camera")
    for name in names[:4]:
        Image.fromarray(getattr(skimage.data, name)()).save(photos / f"{name}.jpg")
    command = ("encode", photos, "-o", "coded", "--model", own_model, "--total-size")

    def total():
        return sum(path.stat().st_size for path in Path("coded").glob("*.hevc"))

    assert "take at least" in refused(*command, 100) and not total()
    assert "must be like" in refused(*command, "big")
    assert "not both" in refused(*command, "3kB", "--quality", 1)
    cli(*command, "3kB")
    assert 2940 <= total() <= 3000
    files = hevc.Encoder(model=own_model).encode_all(sorted(photos.iterdir()), 3000)
    assert files[0].stream == Path("coded/astronaut.hevc").read_bytes()
    assert "Kept the results of 4" in cli(*command, 3000)
    Image.fromarray(skimage.data.camera()).save(photos / "camera.jpg")
    (photos / "broken.jpg").write_text("no")
    assert "skipped 1 of 6" in refused(*command, "3kB")
    assert 2940 <= total() <= 3000 and len([*Path("coded").glob("*.hevc")]) == 5


def test_heic_results_among_the_photos_are_not_coded_again(own_model, tmp_path, cli, refused):
    photos = toys.write_photos(tmp_path / "photos", 1)
    command = ("encode", photos, "-o", photos / "coded", "--format", "heic", "--overwrite")
    for _ in range(2):
        printed = cli(*command, "--model", own_model, "--rule")
        assert "coding for left half, which reads 64x64 pixels" in printed
    assert [path.name for path in (photos / "coded").rglob("[!.]*")] == ["0.heic"]
    assert "must be (height, width), finite" in refused(*command, "--model", "vision:Blind")
    assert "lacks predict, distortion" in refused(*command, "--model", "vision:np")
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
