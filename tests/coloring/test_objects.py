import jax
import numpy as np
import pytest
import tifffile
import toys

from jaxenv import coloring


def measured(labels, **options):
    dataset = coloring.Dataset.from_arrays([np.uint8(labels > 0)], [labels], **options)
    return dataset, coloring.measure_objects(dataset)


def test_settings_grow_with_the_objects():
    small, large = (measured(toys.discs(256, radius, 64))[1] for radius in (6, 24))
    assert (small.diameter, large.diameter) == pytest.approx((12, 48), abs=0.5)
    assert (small.crop, large.crop) == ((48, 48), (144, 144))
    assert small.settings["ring_radii"] < large.settings["ring_radii"]
    assert small.min_pixels < 10 < large.min_pixels and not small.membranes


def test_crowded_cells_get_more_steps_and_fill_their_membranes():
    labels = coloring.touching_cells(1, (96, 96), 20).labels[0]
    crowded = measured(labels * (labels == np.roll(labels, 1, 0)))[1].settings
    sparse = measured(toys.discs())[1].settings
    assert crowded["steps"] > sparse["steps"]
    assert crowded["first_background_weight"] < 0.1 < sparse["first_background_weight"]


def test_the_voxels_shape_comes_from_the_file(tmp_path):
    z, y, x = np.indices((12, 40, 40))
    ball = np.uint16(np.square([3 * (z - 6), y - 20, x - 20]).sum(0) <= 12**2)
    notes = {"axes": "ZYX", "spacing": 1.5, "unit": "um"}
    for name in ("x.tif", "x_masks.tif"):
        tifffile.imwrite(tmp_path / name, ball, imagej=True, resolution=(2, 2), metadata=notes)
    params = coloring.Params(coloring.read_folder(tmp_path), preset="data")
    assert params.settings.anisotropy == 3
    assert params.objects.diameter == pytest.approx(24, abs=1)
    assert coloring.read_folder(tmp_path, anisotropy=2).provenance["anisotropy"] == 2


def test_crops_aim_at_objects_and_have_room_for_the_densest_place():
    labels = np.zeros((300, 300), int)
    labels[:64, :64] = toys.discs(64, 3, 8)
    params = coloring.Params(measured(labels)[0], 32, preset="data")
    keys = jax.random.split(jax.random.key(0), 64)
    states = jax.vmap(coloring.reset, (0, None))(keys, params)[0]
    assert states.valid.all() and np.mean(states.image.any((1, 2, 3))) > 0.6
    assert params.settings.max_instances < 64


@pytest.mark.parametrize("share", [0.0, 0.8])
def test_aimed_crops_draw_an_image_by_its_objects(share):
    counts = np.array([0, 1, 3, 12])
    labels = [np.arange(1, 17).reshape(4, 4).repeat(4, 0).repeat(4, 1) for _ in counts]
    labels = [np.where(each <= count, each, 0) for each, count in zip(labels, counts, strict=True)]
    images = [np.full((16, 16), number, np.uint8) for number in range(len(counts))]
    dataset = coloring.Dataset.from_arrays(images, labels, intensity="range")
    params = coloring.Params(dataset, 16, preset="cremi", ring_radii=2, object_share=share)

    keys = jax.random.split(jax.random.key(0), 4000)
    drawn = jax.jit(jax.vmap(lambda key: coloring.reset(key, params)[0].image[0, 0, 0]))(keys)
    expected = share * counts / counts.sum() + (1 - share) / len(counts)
    np.testing.assert_allclose(np.bincount(drawn) / len(keys), expected, atol=0.025)
