import json
import shutil

import av
import jax
import numpy as np
import pytest
import skimage.data
import toys
from PIL import Image

from jaxenv import coding
from jaxenv.coding import bitstream
from jaxenv.coding.build import Classifier, build_dataset, folder
from jaxenv.coding.build.rates import rate_table
from jaxenv.core import InputError
from jaxenv.io import images
from jaxenv.vision import resnet

SMALL = ("--preset", "paper", "--size", 64, 128)


@pytest.mark.parametrize(
    "shape", [(1, 1), (30, 200), (30, 100), (70, 10), (63, 67), (65, 131), (128, 66)]
)
@pytest.mark.parametrize("as_map", [False, True])
def test_ffmpeg_opens_a_file_of_any_size(tmp_path, shape, as_map):
    picture, path = toys.photo(*shape), tmp_path / "a.hevc"
    qp = np.full([-(-side // 64) for side in shape], 22) if as_map else 22
    path.write_bytes(bitstream.encode(picture, qp))
    with av.open(path) as container:
        (frame,) = container.decode(video=0)
        header = container.streams.video[0].codec_context
        assert (header.color_primaries, header.color_trc) == (1, 13)  # sRGB
        assert header.profile in ("Main", "Main Still Picture") or frame.format.name != "yuv420p"
    assert np.abs(frame.to_ndarray(format="rgb24") - picture.astype(int)).mean() < 12


def test_a_timm_config_is_honored_or_refused(tmp_path, tiny_model):
    config = json.loads((tiny_model / "config.json").read_text())
    config["pretrained_cfg"]["test_input_size"] = [3, 96, 80]
    path = shutil.copytree(tiny_model, tmp_path / "model") / "config.json"
    path.write_text(json.dumps(config | {"model_args": {"drop_path_rate": 0.1}}))
    assert Classifier(path.parent).input_size == (96, 80)
    assert Classifier(path.parent, "trained").input_size == (64, 64)
    path.write_text(json.dumps(config | {"model_args": {"act_layer": "gelu"}}))
    with pytest.raises(InputError, match="model_args set act_layer to 'gelu'"):
        Classifier(path.parent)


def test_an_ffmpeg_without_x265_is_reported(monkeypatch):
    monkeypatch.setattr(av, "codecs_available", set())
    with pytest.raises(InputError, match="no x265"):
        bitstream.encode(toys.photo(), 30)


@pytest.mark.parametrize("model", ["resnet18", "resnet50"])
def test_the_classifiers_agree_with_timm(model, pretrained):
    """The logits are timm 1.0.32's own, for scikit-image's CC0 cat."""
    classifier = pretrained(model)
    expected = np.load(toys.GOLDEN / "timm_logits.npz")
    np.testing.assert_allclose(classifier.predict(expected["picture"]), expected[model], atol=1e-3)


def test_a_messy_folder_builds(tmp_path, cli, tiny_model):
    photos, output = toys.write_photos(tmp_path / "photos", 1), tmp_path / "data"
    (photos / "mes été").mkdir()
    Image.fromarray(toys.photo(50, 333)).save(photos / "mes été" / "un café.JPG")
    (photos / ".DS_Store").write_bytes(b"\0")
    (photos / "broken.png").write_bytes((photos / "0.png").read_bytes()[:200])
    printed = cli("build", "coding", photos, "-o", output, "--model", tiny_model, *SMALL)
    assert "broken.png" in printed and "Skipped 1" in printed
    dataset = coding.load(output)
    assert dataset.names == ("0.png", "mes été/un café.JPG")
    assert list(dataset.distortions) == ["cam", "task", "masked_error", "squared_error"]
    exact = build_dataset(
        photos, model=tiny_model, preset="paper", size=(64, 128), every_qp=True, warn=print
    )
    picture, measured = images.resize(toys.photo(), (64, 128)), dataset.provenance["measured_qps"]
    real = np.array([len(bitstream.encode(picture, qp)) for qp in dataset.qps]) * 8 / 64**2
    rows = np.isin(dataset.qps, measured)
    np.testing.assert_allclose(exact.bpp[0].sum(1), real, 1e-4)
    np.testing.assert_allclose(dataset.bpp[0, rows].sum(1), real[rows], 1e-4)
    np.testing.assert_allclose(dataset.bpp[0].sum(1), real, 0.15)
    for kind, table in dataset.distortions.items():
        np.testing.assert_allclose(table[:, rows], exact.distortions[kind][:, rows], 1e-5)
    errors = dataset.distortions["squared_error"]  # QP 25 lies halfway from 22 to 28
    np.testing.assert_allclose(errors[:, 3] ** 2, errors[:, 0] * errors[:, 6], 1e-4)
    for kind in ("task", "squared_error"):
        assert (dataset.distortions[kind][:, 29] > dataset.distortions[kind][:, 0]).all()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["data", "photos"]


def test_a_stopped_build_goes_on_where_it_was(tmp_path, monkeypatch, tiny_model):
    photos, measured, measure = toys.write_photos(tmp_path / "photos"), [], folder.measure

    def stop_at_the_third(*arguments):
        measured.append(1)
        if len(measured) == 3:
            raise KeyboardInterrupt
        return measure(*arguments)

    monkeypatch.setattr(folder, "measure", stop_at_the_third)
    options = {
        "model": tiny_model,
        "size": (64, 64),
        "cache": tmp_path / "cache",
        "workers": 1,
        "views": 1,
    }
    with pytest.raises(KeyboardInterrupt):
        build_dataset(photos, **options)
    assert len(build_dataset(photos, **options)) == 3 and len(measured) == 4


def test_parts_built_with_own_masks_merge(tmp_path, cli, refused):
    photos, masks = toys.write_photos(tmp_path / "photos", 2), tmp_path / "masks"
    masks.mkdir()
    np.save(masks / "0.npy", np.float32([[0, 1]]).repeat(64, 1))
    build = ("build", "coding", photos, "--masks", masks, *SMALL, "-o")
    assert "1.png has no mask" in refused(*build, tmp_path / "1")
    Image.new("1", (9, 9), 1).save(masks / "1_mask.png")
    for part in (1, 2):
        cli(*build, tmp_path / str(part), "--part", part, 2)
    assert "part 2 of 2 is missing" in refused("merge", tmp_path / "1", "-o", tmp_path / "all")
    cli("merge", tmp_path / "2", tmp_path / "1", "-o", tmp_path / "all")
    np.testing.assert_allclose(coding.load(tmp_path / "all").mask_means, [[0, 1], [1, 1]])


def test_small_blocks_own_qps_and_views_build_and_merge(tmp_path, cli, refused, tiny_model):
    photos = toys.write_photos(tmp_path / "photos", 2)
    build = ("build", "coding", photos, "--model", tiny_model, "--size", 64, 96, "--block", 16)
    for part in (1, 2):
        cli(
            *build, "--qps", 12, 30, 45, "--views", 2, "--part", part, 2, "-o", tmp_path / str(part)
        )
    cli("merge", tmp_path / "1", tmp_path / "2", "-o", tmp_path / "all")
    dataset = coding.load(tmp_path / "all")
    assert (dataset.block, dataset.qps, dataset.cues.shape) == (16, (12, 30, 45), (4, 24, 10))
    assert dataset.sources == ("0.png", "0.png", "1.png", "1.png") and len({*dataset.hashes()}) == 4
    picture = images.resize(toys.photo(), (64, 96))
    assert dataset.bpp[0, 1].sum() * 16**2 / 8 == pytest.approx(
        len(bitstream.encode(picture, 30, 16))
    )
    assert "QP 12" in cli("inspect", tmp_path / "all")
    assert "rising" in refused(*build, "--qps", 30, 12, "-o", tmp_path / "bad")


def test_the_rates_of_small_blocks_predict_a_mixed_map():
    picture, qps = skimage.data.chelsea()[:256, 96:352], (20, 28, 36, 44)
    sizes = [len(bitstream.encode(picture, qp, 32)) for qp in qps]
    table, actions = rate_table(picture, qps, 32, sizes), np.arange(64) // 16
    real = len(bitstream.encode(picture, np.take(qps, actions).reshape(8, 8), 32))
    assert table[actions, range(64)].sum() * 32**2 / 8 == pytest.approx(real, rel=0.08)


def test_bad_input_gets_one_line(tmp_path, refused, monkeypatch):
    def offline(*_):
        raise ConnectionError("no route\nand a long story")

    build = ("build", "coding", tmp_path, "-o", tmp_path / "out")
    assert "holds no pictures" in refused(*build)
    toys.write_photos(tmp_path, 1)
    monkeypatch.setattr("huggingface_hub.hf_hub_download", offline)
    assert "cannot download some/model (no route)" in refused(*build, "--model", "some/model")
    assert "multiples of 32" in refused(*build, "--size", 64, 100)
    monkeypatch.setattr(images, "MAX_PIXELS", 1000)
    assert "0.png: over the limit of 1,000 pixels" in refused(*build)


def test_the_resnets_own_gradients_are_jaxs():
    def plain(x):
        y = jax.lax.conv_general_dilated(
            x, kernel, (2, 2), [(1, 1)] * 2, dimension_numbers=("NHWC", "HWIO", "NHWC")
        )
        return resnet._max_pool.fun(y)

    random = np.random.RandomState(0)
    kernel = random.randint(-1, 2, (3, 3, 2, 3)).astype(np.float32)
    layer = {"kernel": kernel, "turned": kernel[::-1, ::-1].swapaxes(2, 3), "bias": 0.0}
    image = random.randint(2, size=(1, 13, 12, 2)).astype(np.float32)  # full of ties
    ours, theirs = (
        jax.jit(jax.grad(lambda x, f=f: (f(x) ** 2).sum()))(image)
        for f in (lambda x: resnet._max_pool(resnet._conv(layer, x, 2)), plain)
    )
    np.testing.assert_array_equal(ours, theirs)
