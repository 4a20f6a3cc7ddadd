import json

import numpy as np
import onnx.parser
import pytest
import skimage.data
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from agents import hevc
from agents.hevc.search import Search
from jaxenv.coding import bitstream
from jaxenv.coding.build import AGREEMENT, FEATURE_DISTANCE, Detections, OnnxModel, load_model
from jaxenv.core import InputError, InputWarning
from jaxenv.io import images
from jaxenv.vision import classifier, loading
from jaxenv.vision.answers import shortfall

PHOTO = images.resize(skimage.data.astronaut(), (96, 128))


class Blurry:
    """A model with nothing but the two methods that it needs."""

    def __init__(self):
        self.reads = 0

    def predict(self, picture):
        self.reads += 1
        return images.resize(picture, (24, 32)) / 8

    def distortion(self, output, original):
        return np.square(output - original).mean()


class Table:
    """Files whose bytes name their level, read by a model that looks its distortion up."""

    name, input_size, scores = "table", (224, 224), ()

    def __init__(self, losses):
        self.losses, self.read = losses, []

    def at(self, level, variant=0):
        place = round(16 * (level + 1))
        return hevc.Encoded(bytes([place]) * round(1000 * np.exp(2 * level)), np.zeros(1), 0)

    def predict(self, stream):
        self.read.append(stream)
        return self.losses[stream[0]]

    def distortion(self, output, original):
        return output

    def search(self, trials):
        return Search(self, lambda: 0, trials, decode=lambda stream: stream)


@pytest.fixture(autouse=True)
def tiny_stand_in(tiny_model, monkeypatch):
    monkeypatch.setattr(classifier, "DEFAULT_MODEL", tiny_model)
    yield
    loading.stand_in.cache_clear()


def distortion(encoded):
    model = Blurry()
    return model.distortion(model.predict(bitstream.decode(encoded.stream)), model.predict(PHOTO))


@settings(max_examples=50)
@given(seed=st.integers(0, 9999), trials=st.integers(1, 9), level=st.floats(0, 1))
def test_a_search_keeps_the_cheapest_of_at_most_so_many_files(seed, trials, level):
    table = Table(np.exp(np.linspace(4, -8, 49) + np.random.RandomState(seed).randn(49)))
    chosen = table.search(trials).at_price(table.at, level).stream
    assert len(set(table.read)) == len(table.read) <= trials
    assert chosen == min(table.read, key=lambda s: len(s) + 400 * 1000**level * table.losses[s[0]])


@settings(max_examples=50)
@given(good=st.sets(st.integers(0, 48), max_size=4), trials=st.integers(1, 8))
def test_an_answer_that_any_level_keeps_is_found(good, trials):
    table = Table([0.0 if place in good else 2 + abs(place - 40) for place in range(49)])
    found = table.search(trials).keeping(table.at)
    assert found.kept == bool(good) and found.stream[0] in (good or {40})


@pytest.mark.parametrize("first", range(0, 49, 4))
def test_bisection_finds_the_first_level_that_keeps_the_answer(first):
    table = Table([float(place < first) for place in range(49)])
    assert table.search(12).keeping(table.at).stream[0] == first


@pytest.mark.parametrize(("first", "is_asked"), [(20, False), (40, True), (49, True)])
def test_other_sizes_are_tried_only_while_the_file_is_large(first, is_asked):
    """Level 20 takes 1,649 bytes, and level 40 takes 20,086. The other size keeps it from 10."""
    table = Table([float(place < first) for place in range(49)] + [1.0] * 10 + [0.0] * 39)

    def other(level):
        stream = table.at(level).stream
        return hevc.Encoded(bytes([stream[0] + 49]) * len(stream), np.zeros(1), 0)

    found = table.search(12).keeping(table.at, other)
    assert found.kept and found.stream[0] == (59 if is_asked else first)


def test_an_answer_that_no_level_keeps_is_sought_among_variants_of_the_near_misses():
    table = Table([2.0 + abs(place - 30) for place in range(49)] + [0.0])

    def at(level, variant=0):
        file = table.at(level)
        return file._replace(stream=bytes([49])) if (file.stream[0], variant) == (32, 9) else file

    assert table.search(6).keeping(at).kept


def is_kept(*outputs, **options):
    return shortfall(*outputs, **options) <= 0


def test_a_file_that_many_levels_give_is_confirmed_once():
    table, decoded = Table(np.zeros(49)), []
    search = Search(table, lambda: 0, 6, decode=lambda s: decoded.append(s) or s, glance=bytes)
    assert search.keeping(lambda level, variant=0: table.at(0)).kept
    assert len(decoded) == 1


def test_answers_hold_by_a_margin():
    model = Table([])
    model.scores, original = (AGREEMENT,), np.array([0, 2.0, 1])
    assert is_kept(model, np.array([0, 1.4, 1]), original)
    assert not is_kept(model, np.array([0, 1.1, 1]), original)
    assert not is_kept(model, np.array([3, 2.0, 1]), original)
    model.scores = (FEATURE_DISTANCE,)
    assert is_kept(model, 1.3 * original, original)
    assert not is_kept(model, 1.315 * original, original)
    assert is_kept(model, 1.5 * original, original, distance=0.3)

    def found(*objects):
        lefts, classes, confidences = np.reshape(objects, (-1, 3)).T
        return Detections(
            np.array([[x, 0, 0.4, 0.4] for x in lefts]).reshape(-1, 4), classes, confidences
        )

    true = found((0, 1, 0.9), (0.5, 1, 0.8), (0.3, 2, 0.4))
    assert is_kept(model, found((0.55, 1, 0.9), (0, 1, 0.75), (0, 5, 0.6)), true)
    assert is_kept(model, found(), found((0, 1, 0.5)))
    for other in (
        [(0, 1, 0.9)],
        [(0.5, 2, 0.9)],
        [(0.5, 1, 0.71)],
        [(0.5, 1, 0.9), (0, 3, 0.69)],
        [],
    ):
        assert not is_kept(model, found((0, 1, 0.9), *other), true)


@pytest.mark.parametrize("format", bitstream.FORMATS)
def test_a_named_model_picks_a_file_that_costs_less(format):
    model = Blurry()
    plain = hevc.Encoder(model=model, trials=1).encode(PHOTO, 90, format=format)
    assert model.reads == 2
    searched = hevc.Encoder(model=model).encode(PHOTO, 90, format=format)
    assert 5 < model.reads <= 10
    costs = [len(each.stream) + 400 * 1000**0.9 * distortion(each) for each in (searched, plain)]
    assert costs[0] < costs[1]


def test_a_search_keeps_to_a_size_and_to_a_total():
    plain, searching = (hevc.Encoder(model=Blurry(), trials=trials) for trials in (1, 8))
    first, best = plain.encode(PHOTO, bpp=2), searching.encode(PHOTO, bpp=2)
    assert best.bpp == pytest.approx(2, rel=0.02) and distortion(best) < distortion(first)
    files = searching.encode_all([np.roll(PHOTO, 9 * k, 1) for k in range(8)], 9000)
    assert 0.98 * 9000 <= sum(len(each.stream) for each in files) <= 9000


def test_a_kept_answer_holds_on_the_decoded_bytes():
    encoder = hevc.Encoder(model=Blurry())
    loose, tight, lost = (
        encoder.encode(PHOTO, keep_answer=True, distance=distance) for distance in (1, 0.1, 1e-9)
    )
    assert loose.kept and tight.kept and not lost.kept
    assert distortion(lost) < distortion(tight) <= 0.1 < distortion(loose) <= 1
    assert len(loose.stream) < len(tight.stream)


@pytest.mark.parametrize("resizes", [False, True])
def test_a_large_photo_is_glanced_at_but_a_kept_answer_is_seen_whole(resizes):
    photo, shapes = images.resize(PHOTO, (480, 640)), []

    class Fooled(Blurry):
        """To it, whatever is not of the photo's size is the same as the photo."""

        input_size = (24, 32)

        def predict(self, picture):
            shapes.append(picture.shape)
            return super().predict(picture if picture.shape == photo.shape else photo)

    Fooled.resizes = resizes
    found = hevc.Encoder(model=Fooled()).encode(photo, keep_answer=True, distance=0.5)
    assert any(24 < height < 480 for height, _, _ in shapes) == resizes
    outputs = map(Blurry().predict, (bitstream.decode(found.stream), photo))
    assert found.kept and Blurry().distortion(*outputs) <= 0.5


def test_no_search_without_a_named_model():
    assert not hevc.Encoder().searches
    with pytest.raises(InputError, match="trials needs a model"):
        hevc.Encoder(trials=4)
    with pytest.raises(InputError, match="whole number above 0"):
        hevc.Encoder(model=Blurry(), trials=0)
    for options in {"quality": 30}, {"bpp": 0.1}, {"mask": np.ones((96, 128), np.uint8)}:
        with pytest.raises(InputError, match="keep_answer takes no"):
            hevc.Encoder().encode(PHOTO, keep_answer=True, **options)


def test_the_command_counts_the_kept_answers_also_when_it_runs_again(cli, tmp_path):
    (tmp_path / "photos").mkdir()
    Image.fromarray(PHOTO).save(tmp_path / "photos/face.png")
    Image.new("RGB", (64, 48), "black").save(tmp_path / "photos/night.png")
    words = "encode", tmp_path / "photos", "-o", tmp_path / "coded", "--keep-answer"
    for _ in range(2):
        out = cli(*words, "--distance", 1e-6, "--model", f"{__name__}:Blurry")
        size, whole = (
            sum(path.stat().st_size for path in tmp_path.glob(each))
            for each in ("*/*.hevc", "*/*.png")
        )
        assert f"{size:,} bytes, from {whole:,}; 1 of 2 answers kept\n" in out
        assert "face.hevc comes nearest" in out and "night.hevc comes" not in out


def test_compare_gives_the_simple_methods_the_same_search(tmp_path):
    Image.fromarray(PHOTO).save(tmp_path / "face.png")
    methods = "shrink", "searched QP", "searched shrink", "searched agent"
    result = hevc.compare(tmp_path, hevc.Encoder(model=Blurry()), methods=methods, size=(128, 128))
    for method in methods[1:]:
        sizes, losses = result.curve("Blurry", "distortion", method)
        assert sizes[0] < sizes[-1] and losses[0] > losses[-1]
    assert not result.strongest("Blurry", "distortion").startswith("searched")


def saved(folder, signature, body):
    text = f'<ir_version: 9, opset_import: ["": 13]> model {signature} {{ {body} }}'
    onnx.save(onnx.parser.parse_model(text), folder / "model.onnx")
    return folder / "model.onnx"


@pytest.mark.parametrize(("shape", "axes"), [("N, 3, 32, 48", "2, 3"), ("1, 32, 48, 3", "1, 2")])
@pytest.mark.parametrize("last", ["Identity", "Softmax"])
def test_an_onnx_classifier_reads_what_numpy_does(tmp_path, shape, axes, last):
    body = f"m = ReduceMean <axes = [{axes}], keepdims = 0> (x) y = {last} (m)"
    path = saved(tmp_path, f"(float[{shape}] x) => (float[N, 3] y)", body)
    with pytest.warns(InputWarning, match="ImageNet's mean"):
        load_model(path)
    stated = {"image_mean": [0.5] * 3, "image_std": [0.1] * 3}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(stated))
    model, means = load_model(path), (images.resize(PHOTO, (32, 48)).mean((0, 1)) / 255 - 0.5) / 0.1
    np.testing.assert_allclose(np.diff(model.predict(PHOTO)), np.diff(means), atol=1e-4)
    assert hevc.Encoder(model=path).encode(PHOTO, keep_answer=True).kept


def test_onnx_features_and_files_that_are_no_vision_model(tmp_path):
    path = saved(
        tmp_path, "(uint8[1, H, W, 3] x) => (float[1, H, W, 3] y)", "y = Cast <to = 1> (x)"
    )
    model = OnnxModel(path, (96, 128))
    assert model.kind == "features" and (model.predict(PHOTO) == PHOTO).all()
    with pytest.raises(InputError, match=r"model.onnx: .* a batch of RGB pictures"):
        load_model(saved(tmp_path, "(float[1, 9] x) => (float[1, 9] y)", "y = Identity (x)"))
    path.write_text("not a model")
    with pytest.raises(InputError, match="not a usable vision model"):
        load_model(path)
    with pytest.raises(InputError, match="no such file"):
        load_model(tmp_path / "gone.onnx")
