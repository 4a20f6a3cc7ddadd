import dataclasses

import jax
import numpy as np
import pytest
import toys
from hypothesis import given, settings
from hypothesis import strategies as st

from agents.training.feed import Feed
from jaxenv import coloring
from jaxenv.coloring import patches
from jaxenv.coloring.scenes import Scenes
from jaxenv.core import InputError

SIZES = [(160, 150), *[(32, 32), (30, 47), (17, 64)] * 4]


def mixed(sizes=SIZES):
    examples = [coloring.touching_cells(1, size, 3, i).example(0) for i, size in enumerate(sizes)]
    return coloring.Dataset.from_arrays(*zip(*examples, strict=True), intensity="range")


def pictures(scenes):
    places = zip(np.asarray(scenes.starts), np.asarray(scenes.shapes), strict=True)
    return [patches.unpacked(np.asarray(scenes.images), *place) for place in places]


def test_neither_the_file_nor_the_device_pads_to_the_largest(tmp_path):
    dataset = mixed()
    dataset.save(tmp_path / "data")
    pixels = dataset.shapes.prod(1).sum()
    assert (tmp_path / "data").stat().st_size < 3.2 * pixels
    placed = coloring.Params(tmp_path / "data").data
    assert sum(leaf.nbytes for leaf in jax.tree.leaves(placed)) < 4 * pixels
    assert coloring.load(tmp_path / "data").fingerprint() == dataset.fingerprint()


def test_a_mixed_dataset_still_shows_padded_arrays():
    dataset = mixed()
    first = dataset.example(1)
    assert dataset.images.shape == (13, 160, 150, 1) and not dataset.labels[1, 32:].any()
    renamed = dataclasses.replace(dataset, provenance={"by": "me"})
    toys.same_trees(renamed.example(1), first)
    assert renamed.fingerprint() == mixed().fingerprint()


@settings(max_examples=15)
@given(rows=st.lists(st.integers(0, 12), min_size=1, max_size=16))
def test_any_rows_are_read_whole_and_fit_the_promised_shape(rows, tmp_path_factory):
    dataset, path = mixed(), tmp_path_factory.getbasetemp() / "mixed"
    dataset.save(path)
    source = coloring.Params(path).source
    scenes = source.read(np.array(rows))
    assert scenes.labels.shape[1:] == source.row_among(len(rows)).labels.shape
    toys.same_trees(pictures(scenes), [dataset.example(row)[0] for row in rows])
    toys.same_trees(coloring.load(path, rows).example(0), dataset.example(rows[0]))


def test_parts_of_mixed_data_fit_their_memory_even_after_a_tree_map():
    dataset = mixed()
    params = jax.tree.map(lambda leaf: leaf, coloring.Params(dataset))
    feed = Feed(params, 0.8 * params.source.bytes_of(13) / 1e9)
    assert feed.parts > 1
    for number in range(feed.parts):
        part = feed.part(number).data
        assert part.images.shape == feed.layout.data.images.shape
        toys.same_trees(pictures(part), [dataset.example(i)[0] for i in feed.rows_of(number)[0]])


def test_damage_names_the_image(tmp_path):
    mixed().save(path := tmp_path / "data")
    path.write_bytes(path.read_bytes().replace(mixed().example(5)[0].tobytes(), bytes(30 * 47)))
    assert len(coloring.load(path, [4, 6])) == 2
    with pytest.raises(InputError, match="example 5 fails its checksum"):
        coloring.load(path)


@pytest.mark.parametrize(
    ("sizes", "size", "platform"),
    [(SIZES[:4], (24, 40), "cpu"), ([(5, 40, 20), (9, 18, 35)], (6, 16, 24), "tpu")],
)
def test_packed_images_give_the_crops_of_padded_ones(sizes, size, platform, monkeypatch):
    monkeypatch.setenv("JAXENV_TUNE_FOR", platform)
    dataset = mixed(sizes)
    packed = coloring.Params(dataset, size, True, ring_radii=2, steps=2, object_share=0.5)
    padded = packed.with_data(
        Scenes(dataset.images, dataset.shapes, dataset.labels, packed.data.ids)
    )

    @jax.jit
    def crops(params):
        state = jax.vmap(coloring.reset, (0, None))(
            jax.random.split(jax.random.key(0), 16), params
        )[0]
        return state.image.astype(int), state.geometry.regions

    (ours, our_labels), (plain, plain_labels) = crops(packed), crops(padded)
    np.testing.assert_array_equal(our_labels, plain_labels)
    assert np.abs(ours - plain).max() <= 1 and ours.std() > 10
