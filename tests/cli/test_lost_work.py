"""Ordinary slips must lose nothing, and must not make a score look better than it is."""

import json
import shutil
from pathlib import Path

import gymnasium
import jax
import numpy as np
import pytest
import tifffile
import toys
from PIL import Image

from agents import runs
from agents.pqn import PQN
from agents.segmentation import segment
from agents.segmentation.segmenter import Segmenter
from agents.tasks import task_for
from agents.training import fit
from jaxenv import coding, coloring, sequences
from jaxenv.coding.build import merge_files
from jaxenv.core import InputError, InputWarning
from jaxenv.io import datafile

V1 = Path(__file__).parents[1] / "formats" / "v1"
SMALL = (
    "--features-only",
    "--num-envs",
    8,
    "--rollout-steps",
    6,
    "--hidden",
    8,
    "--minibatches",
    2,
)


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in files}


def flipped(path, place):
    octets = bytearray(path.read_bytes())
    octets[place] ^= 1
    (copy := path.with_name("damaged")).write_bytes(octets)
    return copy


def test_any_changed_byte_of_a_dataset_is_found(tmp_path):
    coloring.touching_cells(2, (4, 4), 2).save(path := tmp_path / "data")
    for place in range(path.stat().st_size):
        with pytest.raises(InputError, match="/damaged: "):
            header = datafile.read_header(flipped(path, place))
            coloring.load(header.path), header.hashes(np.arange(2), None)


def test_only_the_rows_that_are_read_are_checked(tmp_path, refused):
    toys.coding_dataset(3).save(tmp_path / "data")
    pixels = datafile.read_header(tmp_path / "data").arrays["pixels"]
    damaged = flipped(tmp_path / "data", pixels.start + np.prod(pixels.shape) - 1)
    assert len(coding.load(damaged, [0, 1])) == 2
    assert "example 2 fails its checksum" in refused("inspect", damaged)
    for read in (
        lambda: coding.Params(damaged).data,
        lambda: merge_files([damaged], tmp_path / "m"),
    ):
        with pytest.raises(InputError, match="example 2 fails its checksum"):
            read()


def test_a_damaged_file_of_version_1_is_found(tmp_path):
    damaged = flipped(Path(shutil.copy(V1 / "coding.safetensors", tmp_path)), -1)
    with pytest.raises(InputError, match="do not match their fingerprint"):
        coding.load(damaged, [0])


def test_a_folder_has_one_writer_and_a_killed_one_leaves_no_lock(tmp_path, train, cli, refused):
    first = train("-o", "run", "--total-steps", 10**9, "--resume")
    toys.wait_until((tmp_path / "run/.jaxenv-lock").exists, first)
    command = ("train", "coding", "--data", tmp_path / "data", *SMALL, "-o", tmp_path / "run")
    assert "in use by another run" in refused(*command, "--resume")
    with pytest.raises(InputError, match="in use by another run"):
        fit(PQN(coding), coding.Params(toys.coding_dataset()), folder=tmp_path / "run")
    first.kill()
    first.wait()
    cli(*command, "--resume", "--total-steps", 96)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    from agents.cli import main

    folder = tmp_path_factory.mktemp("finished")
    toys.coding_dataset(17).save(folder / "data")
    flags = ("--data", folder / "data", *SMALL, "--total-steps", 96, "-o", folder / "run")
    assert main(["train", "coding", *map(str, flags)]) == 0
    return folder / "run"


@pytest.mark.parametrize("gone", ["", "checkpoints", "metrics.jsonl", "checkpoints summary.json"])
def test_resuming_a_finished_run_overwrites_nothing(finished, tmp_path, cli, refused, gone):
    run = shutil.copytree(finished, tmp_path / "run")
    for name in gone.split():
        (shutil.rmtree if name == "checkpoints" else Path.unlink)(run / name)
    before = {
        k: v
        for k, v in contents(run).items()
        if "summary" not in gone or k.suffix not in (".png", ".gif", ".npy")
    }
    cli("train", "coding", "-o", run, "--resume")
    if "checkpoints" in gone:
        assert "no checkpoint" in refused(
            "train", "coding", "-o", run, "--resume", "--total-steps", 960
        )
    assert before.items() <= contents(run).items()


def test_a_run_goes_on_without_its_metrics(finished, tmp_path, cli):
    (shutil.copytree(finished, tmp_path / "run") / "metrics.jsonl").unlink()
    cli("train", "coding", "-o", tmp_path / "run", "--resume", "--total-steps", 192)
    assert [row["step"] for row in runs.load(tmp_path / "run").metrics] == [144, 192]


@pytest.mark.parametrize("name", ["policy/notes.txt", "summary.json", "checkpoints/7/mine"])
def test_fit_replaces_nothing_of_the_users(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    with pytest.raises(InputError, match="is not a run's"):
        fit(PQN(coding), coding.Params(toys.coding_dataset()), folder=tmp_path)
    assert list(contents(tmp_path)) == [tmp_path / name]


def test_test_data_that_overlaps_is_found_under_other_names(finished, tmp_path, cli):
    fresh, old = toys.coding_arrays(5, seed=1), toys.coding_arrays(17)
    trained = runs.task_of(runs.load(finished)).params().source.hashes()
    rows = np.flatnonzero(np.isin(toys.coding_dataset(17).hashes(), trained))[:2]
    coding.Dataset.from_arrays(**fresh).save(tmp_path / "fresh")
    assert "5 unseen pictures" in cli("evaluate", finished, "--test-data", tmp_path / "fresh")
    fresh["luma"][:2] = old["luma"][rows]
    coding.Dataset.from_arrays(**fresh, names="abcde").save(tmp_path / "mixed")
    printed = cli("evaluate", finished, "--test-data", tmp_path / "mixed")
    assert "2 of these 5 overlap" in printed and "unseen" not in printed


def test_a_folder_of_fit_knows_what_it_saw(tmp_path):
    data = toys.coding_dataset(6)
    agent = PQN(coding, total_steps=48, num_envs=8, rollout_steps=6, hidden=(8,), minibatches=2)
    with pytest.warns(UserWarning, match="only 1 updates"):
        fit(agent, coding.Params(data, features_only=True, indices=[0, 1, 2]), folder=tmp_path)
    assert runs.evaluate(tmp_path, test_data=data.subset([2, 3, 4, 5])).figures["overlap"] == 1


@pytest.mark.parametrize("stored", [True, False])
def test_a_world_models_split_outlives_jaxs_random_stream(tmp_path, stored):
    values = runs.values_of(runs.load(V1 / "runs/world_model")) | {"data_fingerprint": None}
    values["data"] = str(toys.write_recording(tmp_path / "games", count=40))
    expected = np.asarray(jax.random.permutation(jax.random.key(0), 40)).tolist()
    if stored:
        values["order"] = expected = expected[::-1]
    with jax.threefry_partitionable(False), jax.default_prng_impl("rbg"):
        task = task_for("world-model", values)
        assert task.origin()["order"] == expected
        assert task.params("test").source.origin.rows.tolist() == expected[32:]


def test_episodes_refuse_positions_that_they_lack():
    episodes = sequences.Episodes(*toys.paddle_game(2), toys.PLAIN)
    for call in (lambda: episodes.subset([0, 7]), lambda: episodes.frames(2, 0)):
        with pytest.raises(InputError):
            call()
    rewards = jax.jit(lambda e, i: e.subset(i).data.rewards)(episodes, np.array([1, 7]))
    assert (rewards[0] == episodes.data.rewards[1]).all() and np.isnan(rewards[1]).all()


def test_prepare_takes_floats_on_either_scale():
    pictures = toys.paddle_game(1)[0][0]
    for scaled in (pictures / 255, pictures.astype(np.float32), pictures > 0):
        np.testing.assert_array_equal(sequences.prepare(scaled, toys.PLAIN), pictures[..., 0] > 0)
    with pytest.raises(InputError, match=r"within 0\.\.255"):
        sequences.prepare(pictures / 127.5 - 1, toys.PLAIN)


class Blank(gymnasium.Env):
    observation_space = gymnasium.spaces.Box(0, 255, (8, 8), np.uint8)
    action_space = gymnasium.spaces.Discrete(2)

    def reset(self, seed=None):
        return np.zeros((8, 8), np.uint8), {}

    def step(self, action):
        return np.zeros((8, 8), np.uint8), 0.0, False, False, {}


@pytest.mark.parametrize("exists", [True, False])
def test_a_link_is_written_through(tmp_path, exists):
    for name in ("games", "data"):
        (tmp_path / f"{name}.link").symlink_to(tmp_path / name)
    if exists:
        (tmp_path / "games").mkdir()
    sequences.record(Blank(), tmp_path / "games.link", 2, 3)
    toys.coding_dataset().save(tmp_path / "data.link")
    assert np.load(tmp_path / "games/states.npy").shape == (2, 4, 8, 8, 1)
    assert (
        len(list((tmp_path / "games").iterdir())) == 5 and len(coding.load(tmp_path / "data")) == 4
    )


def test_a_build_deletes_only_its_own_parts(tmp_path, cli, tiny_model):
    mine = toys.write_photos(tmp_path / "d.parts", 1)
    toys.coding_dataset().save(mine / "part1.safetensors")
    before = contents(mine)
    cli("build", "coding", mine, "-o", tmp_path / "d", "--model", tiny_model, "--size", 64, 64)
    assert contents(mine) == before


def test_a_dataset_that_is_replaced_after_it_was_opened_is_refused(tmp_path):
    toys.coding_dataset().save(tmp_path / "data")
    params = coding.Params(tmp_path / "data")
    toys.coding_dataset(seed=1).save(tmp_path / "data")
    with pytest.raises(InputError, match="was replaced after it was opened"):
        _ = params.data


def test_a_merge_takes_no_picture_twice_and_no_parts_of_other_builds(tmp_path, cli, refused):
    photos, masks = (toys.write_photos(tmp_path / name, 4) for name in ("photos", "masks"))
    build = ("build", "coding", photos, "--masks", masks, "--size", 64, 64, "--qps", 30, 40)
    one, two, whole = (tmp_path / name for name in ("one", "two", "whole"))
    for part, path in enumerate((one, two), 1):
        cli(*build, "--part", part, 2, "-o", path)
    cli("merge", one, two, "-o", whole)
    toys.coding_dataset().save(old := tmp_path / "old")
    toys.coding_dataset(seed=1).save(new := tmp_path / "new")
    cli(*(append := ("merge", old, new, "-o", old, "--overwrite")))
    assert "holds the same data" in refused(*append) and len(coding.load(old)) == 8
    (photos / "0.png").unlink()
    cli(*build, "--part", 2, 2, "-o", two, "--overwrite")
    assert "their photos differ" in refused("merge", one, two, "-o", whole, "--overwrite")


@pytest.fixture(scope="module")
def nuclei(tmp_path_factory):
    """A run that finds small bright nuclei in the last of three stains."""
    from agents.cli import main

    folder = tmp_path_factory.mktemp("nuclei")
    for i in range(8):
        labels = np.roll(toys.discs(32, 4, 16), (i % 3 - 1, i // 3 - 1), (0, 1))
        tifffile.imwrite(
            folder / f"{i}.tif", stained(labels), imagej=True, metadata={"axes": "CYX"}
        )
        tifffile.imwrite(folder / f"{i}_masks.tif", labels)
    assert main(f"build coloring {folder} -o {folder}/data --channels 2".split()) == 0
    flags = "--agent pixel-a2c --size 16 --steps 1 --widths 8 --step-widths 8"
    flags += " --augment none --ring-radii 2"
    flags += " --learning-rate 0.005 --total-steps 1000 --min-pixels 10 --validation-fraction 0"
    flags += " --first-background-weight 0.5"
    assert main(f"train coloring --data {folder}/data {flags} -o {folder}/run".split()) == 0
    return folder / "run"


def stained(labels, brightness=3000):
    noise = np.random.RandomState(0).normal(2000, brightness / 40, (3, *labels.shape))
    return (noise + brightness * np.stack([0 * labels + 2, labels == 0, labels > 0])).astype("u2")


def test_segment_sees_what_training_saw(nuclei, tmp_path, cli):
    truth = toys.discs(32, 4, 16)
    movie = np.stack([stained(truth, 40), stained(np.roll(truth, 2, 0), 9000)])
    (images := tmp_path / "images").mkdir()
    notes = {"axes": "TCYX", "unit": "um", "finterval": 30}
    tifffile.imwrite(images / "a.tif", movie, imagej=True, resolution=(4, 4), metadata=notes)
    assert "8 instances in 2 frames" in cli(
        "segment", images, "--run", nuclei, "-o", images / "out"
    )
    (stack,) = coloring.read_stacks(images / "out/a_labels.tif")
    assert stack.axes == "TYX" and stack.calibration == (0.25, 0.25, 0, "um", 30)
    assert coloring.scores(truth, stack.pixels[0, ..., 0])["aji"] > 0.6
    np.testing.assert_array_equal(segment(images / "a.tif", nuclei), stack.pixels[..., 0])
    np.testing.assert_array_equal(segment(movie, nuclei, axes="TCYX"), stack.pixels[..., 0])
    assert not segment(movie[0, 2], nuclei, min_pixels=100).any()

    shutil.copy(images / "a.tif", images / "b.tif")
    printed = cli("segment", images, "--run", nuclei, "-o", images / "out")
    assert "passed over 4 results" in printed
    own = {f"{x}_{y}" for x in "ab" for y in ("labels.tif", "overlay.png", "preview.png")}
    written = {path.name for path in images.glob("out/[!.]*")}
    assert written == own | {"contact_sheet.png", "images.csv"}


def test_segment_refuses_what_it_cannot_tell(nuclei, tmp_path, refused):
    command = ("segment", tmp_path / "a.tif", "--run", nuclei, "-o", tmp_path / "out")
    tifffile.imwrite(command[1], np.ones((2, 32, 32), "u1"), imagej=True, metadata={"axes": "CYX"})
    assert "--channels" in refused(*command)


def test_a_run_of_format_1_keeps_its_rule_for_intensity():
    config = json.loads((V1 / "runs/coloring/config.json").read_text())
    assert "intensity" not in config["task"]
    segmenter, dim = Segmenter(V1 / "runs/coloring"), toys.photo(40, 40) // 4
    np.testing.assert_array_equal(segmenter.picture(dim[..., :1]), dim[..., :1])
    with pytest.warns(InputWarning, match="in color"):
        ((_, stack),) = segmenter.read(dim)
    np.testing.assert_allclose(
        segmenter.picture(stack.pixels)[..., 0], Image.fromarray(dim).convert("L"), atol=1
    )
