"""`jaxenv build coloring`, `jaxenv segment` and `jaxenv score`."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Annotated, Literal

import tyro
from tyro.conf import Positional

from agents import runs
from agents.cli.common import Output, command, print_outcomes, save_dataset
from agents.cli.tables import print_table
from agents.segmentation import folders
from agents.segmentation.segmenter import Segmenter
from agents.segmentation.summaries import TABLE
from agents.training.progress import progress_bar
from jaxenv import coloring
from jaxenv.coloring.intensity import Intensity
from jaxenv.coloring.labels import Splitting
from jaxenv.coloring.stacks import checked_channels
from jaxenv.core.types import Json
from jaxenv.io import manifest
from jaxenv.io.files import as_path, check_output, write_text

_INVERT = {"auto": None, "yes": True, "no": False}


@command("build coloring")
def build(
    folder: Positional[Path],
    output: Output,
    axes: str | None = None,
    channels: tuple[str, ...] = (),
    intensity: Intensity = "percentile",
    labels: Splitting = "auto",
    image_key: str | None = None,
    label_key: str | None = None,
    anisotropy: float | None = None,
    overwrite: bool = False,
) -> None:
    """Pack images and their instance labels into a dataset file.

    Example: jaxenv build coloring microscopy/ -o cells.safetensors

    Args:
        folder: Holds images/ and masks/, or A/ and B/; or x_masks.tif beside each x.tif; or a
            folder for each field; or HDF5 files.
        output: The dataset file to write.
        axes: The images' axes, such as TYX or ZCYX, in place of what the files say. T is time, and
            P positions or wells.
        channels: Which channels to keep, by name or counted from 0; by default all.
        intensity: percentile stretches each channel of each image; range keeps 8-bit values.
        labels: split makes each connected piece an instance, and keep takes the ids as they are.
            auto splits masks that mark every object with one value.
        image_key: The images' array in an HDF5 file; by default raw.
        label_key: The labels' array; by default label.
        anisotropy: A voxel's depth over its width, in place of what the files say.
        overwrite: Replace the output if it exists.
    """
    check_output(output, overwrite)
    with progress_bar("reading") as report:
        dataset = coloring.read_folder(
            folder,
            axes=axes,
            channels=channels or None,
            intensity=intensity,
            labels=labels,
            image_key=image_key,
            label_key=label_key,
            anisotropy=anisotropy,
            progress=report,
        )
    save_dataset(dataset, output)


@command("segment")
def segment(
    images: Positional[list[Path]],
    output: Output,
    run: Path | None = None,
    diameter: float | None = None,
    anisotropy: float | None = None,
    invert: Literal["auto", "yes", "no"] = "auto",
    csv: bool = False,
    rois: bool = False,
    outlines: bool = False,
    axes: str | None = None,
    channels: tuple[str, ...] = (),
    image_key: str | None = None,
    tile: int | None = None,
    min_pixels: int | None = None,
    overwrite: bool = False,
    network: str | None = None,
    agent: str | None = None,
) -> None:
    """Write each image's labels, a table of the images, and a contact sheet.

    Run it again, and it goes on.

    Example: jaxenv segment images/ -o labels/ --csv

    Args:
        images: Images, volumes or time-lapses of any size, or folders of them.
        output: The folder to write to.
        run: A run folder of `jaxenv train coloring`; by default the shipped policy, for
            fluorescent nuclei.
        diameter: The objects' usual width in pixels; by default like images decide it together.
        anisotropy: A voxel's depth over its width, in place of what the files say.
        invert: Swap dark and bright. auto does it for the shipped policy, where nuclei are dark.
        csv: Also measure each object, into a table for each image and objects.csv for all.
        rois: Also write a zip of outlines for ImageJ's ROI Manager.
        outlines: Also draw the outlines over the image.
        axes: The images' axes, such as TYX or ZCYX, in place of what the files say.
        channels: Which channels to read, by name or counted from 0; by default those of the run's
            data, or the one that is named for a nuclear stain.
        image_key: The images' array in an HDF5 file; by default raw.
        tile: The longest side that the network reads at once; by default 512, or 128 in 3D.
        min_pixels: Smaller instances become background; by default the run's.
        overwrite: Also replace jaxenv's results of other settings. No other file is ever replaced.
        network: module:Name of your own network, if the run used one.
        agent: The same for your own agent.
    """
    found = folders.images_in(images)
    options: Json = {
        "tile": tile,
        "min_pixels": min_pixels,
        "axes": axes,
        "invert": _INVERT[invert],
    }
    options["channels"] = checked_channels(channels) if channels else None
    options |= {"diameter": diameter, "anisotropy": anisotropy}
    asked = {folders.OUTLINES: outlines, TABLE: csv, folders.ROIS: rois}
    with manifest.writing(as_path(output)) as results:
        segmenter = Segmenter(run and runs.load(run, network=network, agent=agent), **options)
        settings = options | {"image_key": image_key, "policy": segmenter.run.fingerprint}
        folder = folders.Folder(segmenter, found, image_key, results, settings)
        print_outcomes(folder.run([ending for ending in asked if asked[ending]], overwrite))


@command("score")
def score(
    predicted: Positional[Path],
    true: Positional[Path],
    output: Annotated[Path | None, tyro.conf.arg(aliases=["-o"])] = None,
    axes: str | None = None,
    labels: Splitting = "auto",
    label_key: str | None = None,
    overwrite: bool = False,
) -> None:
    """Score instance labels, from jaxenv or any other tool, against the true ones.

    Example: jaxenv score labels/ masks/

    Args:
        predicted: A label file, or a folder of them.
        true: The same. Files pair by name, but for an ending such as _labels or _masks.
        output: Also write the scores to this JSON file.
        axes: The labels' axes, such as TYX, in place of what the files say.
        labels: split makes each connected piece an instance, and keep takes the ids as they are.
            auto splits masks that mark every object with one value.
        label_key: The labels' array in an HDF5 file; by default label.
        overwrite: Replace the output if it exists.
    """
    if output:
        check_output(output, overwrite)
    with progress_bar("scoring") as report:
        scores, count = coloring.score_files(
            predicted, true, axes=axes, labels=labels, key=label_key, progress=report
        )
    rows = {name.replace("_", " "): {"score": value} for name, value in sorted(scores.items())}
    print_table(f"Scores on {count} image{'s' * (count > 1)}", rows)
    if output:
        write_text(output, json.dumps({"images": count, "scores": scores}, indent=2) + "\n")
