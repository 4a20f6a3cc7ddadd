"""PyTorch's models, tiny and with random weights."""

import json

import numpy as np
import pytest
import toys

from agents import hevc
from jaxenv.coding import bitstream
from jaxenv.coding.build import TorchModel, build_dataset, load_model
from jaxenv.core import InputError

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

TINY = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "patch_size": 16}
TINY |= {"intermediate_size": 8, "initializer_range": 0.3, "num_labels": 3}
SEGFORMER = {"num_encoder_blocks": 1, "hidden_sizes": [8], "depths": [1], "decoder_hidden_size": 8}
KINDS = {
    "ViTForImageClassification": ("classifier", "kl", TINY | {"image_size": 64}),
    "YolosForObjectDetection": ("detector", "mAP", TINY | {"image_size": [64, 64]}),
    "SegformerForSemanticSegmentation": ("segmenter", "mIoU", SEGFORMER | {"num_labels": 3}),
    "Dinov2Model": ("features", "feature distance", TINY),
}


def saved(folder, architecture):
    torch.manual_seed(0)
    kind = getattr(transformers, architecture)
    module = kind(kind.config_class(**KINDS[architecture][2])).eval()
    if "Detection" in architecture:  # so that it is sure of some objects
        module.class_labels_classifier.layers[-1].bias.data[0] = 5
    module.save_pretrained(folder)
    inputs = {"size": {"height": 64, "width": 64}, "image_mean": [0.4] * 3, "image_std": [0.2] * 3}
    inputs["image_processor_type"] = "ViTImageProcessor"
    (folder / "preprocessor_config.json").write_text(json.dumps(inputs))
    return module


@pytest.mark.parametrize("architecture", KINDS)
def test_each_kind_guides_an_encode_and_is_scored_in_its_own_way(tmp_path, architecture):
    saved(tmp_path / "model", architecture)
    model, photos = load_model(tmp_path / "model"), toys.write_photos(tmp_path / "photos", 2)
    kind, score, _ = KINDS[architecture]
    assert model.kind == kind and model.sensitivity(toys.photo()).min() >= 0
    assert model.sensitivity(toys.photo()).max() > 0
    encoder = hevc.Encoder(model=model)
    assert bitstream.original_size(encoder.encode(toys.photo(200, 300), scale="auto").stream)
    result = hevc.compare(photos, encoder, methods=["shrink"], size=(64, 64))
    assert result.kinds[score] is model.scores[0]
    fine, *_, coarse = result.curve(model.name, score, "one QP")[1]
    assert (fine < coarse) if result.kinds[score].is_loss else (1 >= fine >= coarse > 0)


def test_a_transformers_model_gets_its_own_normalization_and_builds_a_dataset(tmp_path):
    module, picture = saved(tmp_path, "ViTForImageClassification"), toys.photo(64, 64)
    pixels = torch.tensor((picture / 255 - 0.4) / 0.2).float().permute(2, 0, 1)[None]
    expected = module(pixels).logits[0].detach()
    np.testing.assert_allclose(load_model(tmp_path).predict(picture), expected, atol=1e-4)
    photos = toys.write_photos(tmp_path / "photos", 1)
    dataset = build_dataset(photos, model=tmp_path, size=(64, 64), qps=(20, 50))
    assert dataset.provenance["model"] == str(tmp_path) and dataset.cues is not None
    assert (np.diff(dataset.distortions["calibrated"], axis=1) > 0).all()


def test_the_sensitivity_predicts_what_small_noise_costs():
    weights = torch.randn(3 * 16 * 16, 400, generator=torch.Generator().manual_seed(0))
    weights.view(3, 16, 16, -1)[:, :, 8:] = 0
    model = TorchModel(lambda x: x.flatten(1) @ weights, "features", (16, 16))
    picture, random = toys.photo(16, 16) // 2 + 64, np.random.RandomState(0)
    noisy = [(picture + random.choice([-2, 2], picture.shape)).astype(np.uint8) for _ in range(20)]
    cost = np.mean([model.distortion(model.predict(x), model.predict(picture)) for x in noisy])
    found = model.sensitivity(picture)
    assert 4 * found.sum() == pytest.approx(cost, rel=0.15) and not found[:, 8:].any()


def test_pickles_and_missing_weights_are_refused(tmp_path):
    module = saved(tmp_path, "Dinov2Model")
    config = json.loads((tmp_path / "config.json").read_text())
    changed = config | {"architectures": ["Dinov2ForImageClassification"]}
    (tmp_path / "config.json").write_text(json.dumps(changed))
    with pytest.raises(InputError, match="its weights lack classifier"):
        load_model(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "model.safetensors").unlink()
    torch.save(module.state_dict(), tmp_path / "pytorch_model.bin")
    with pytest.raises(InputError, match=r"model\.safetensors"):
        load_model(tmp_path)


def test_a_timm_model_keeps_its_arguments(tmp_path):
    timm, stored = pytest.importorskip("timm"), pytest.importorskip("safetensors.torch")
    arguments = {"embed_dim": 8, "depth": 1, "num_heads": 1, "img_size": 32}
    module = timm.create_model("vit_tiny_patch16_224", num_classes=5, **arguments).eval()
    stored.save_file(module.state_dict(), tmp_path / "model.safetensors")
    inputs = {"input_size": [3, 32, 32], "mean": [0] * 3, "std": [1] * 3}
    config = {"architecture": "vit_tiny_patch16_224", "num_classes": 5, "model_args": arguments}
    (tmp_path / "config.json").write_text(json.dumps(config | {"pretrained_cfg": inputs}))
    picture = toys.photo(32, 32)
    expected = module(torch.tensor(picture / 255).float().permute(2, 0, 1)[None])[0].detach()
    np.testing.assert_allclose(load_model(tmp_path).predict(picture), expected, atol=1e-5)


def test_a_timm_model_of_a_fixed_input_size_is_built_for_it(tmp_path):
    timm, stored = pytest.importorskip("timm"), pytest.importorskip("safetensors.torch")
    arguments = {"embed_dim": 8, "depth": 1, "num_heads": 1}
    module = timm.create_model("vit_tiny_patch16_384", **arguments)
    stored.save_file(module.state_dict(), tmp_path / "model.safetensors")
    inputs = {key: module.pretrained_cfg[key] for key in ("input_size", "fixed_input_size")}
    config = {"architecture": "vit_tiny_patch16_384", "model_args": arguments}
    (tmp_path / "config.json").write_text(json.dumps(config | {"pretrained_cfg": inputs}))
    assert load_model(tmp_path).input_size == (384, 384)


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        ({"max_height": 96, "max_width": 96}, (96, 96)),
        ({"shortest_edge": 800, "longest_edge": 1333}, (576, 576)),
    ],
)
def test_a_detectors_size_is_its_processors(tmp_path, size, expected):
    saved(tmp_path, "YolosForObjectDetection")
    transformers.YolosImageProcessorPil(size=size).save_pretrained(tmp_path)
    assert load_model(tmp_path).input_size == expected


def test_a_model_that_reads_bgr_gets_what_its_processor_gives(tmp_path):
    module, picture = saved(tmp_path, "ViTForImageClassification"), toys.photo(64, 64)
    sizes = {"size": {"shortest_edge": 64}, "crop_size": {"height": 64, "width": 64}}
    (processor := transformers.MobileViTImageProcessorPil(**sizes)).save_pretrained(tmp_path)
    expected = module(processor(picture, return_tensors="pt").pixel_values).logits[0].detach()
    np.testing.assert_allclose(load_model(tmp_path).predict(picture), expected, atol=1e-4)


def test_a_missing_backbone_library_gets_a_whole_install_line(tmp_path, monkeypatch):
    def lacking(*_, **__):
        raise ImportError("\nTimmBackbone requires the timm library but it was not found. Do:\n")

    saved(tmp_path, "YolosForObjectDetection")
    monkeypatch.setattr(transformers.AutoModelForObjectDetection, "from_pretrained", lacking)
    with pytest.raises(InputError, match=r"^timm is not installed.*pip install '\.\[torch\]'$"):
        load_model(tmp_path)
