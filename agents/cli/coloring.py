"""`jaxenv build coloring` and `jaxenv segment`."""

from __future__ import annotations

import io
from pathlib import Path

import numpy as np
from PIL import Image
from tyro.conf import Positional

from agents import runs
from agents.cli.batches import each_picture
from agents.cli.common import Output, command, save_dataset
from agents.segmentation import Segmenter
from agents.training.progress import progress_bar
from jaxenv import coloring
from jaxenv.coloring.intensity import Intensity
from jaxenv.coloring.labels import Splitting
from jaxenv.coloring.plots import overlay
from jaxenv.core.errors import naming
from jaxenv.core.sources import hash_of
from jaxenv.io import rasters
from jaxenv.io.calibration import label_tiff
from jaxenv.io.files import check_output
from jaxenv.io.images import find_images

_ENDINGS = ("_labels.tif", "_overlay.png")


@command("build coloring")
def build(
    folder: Positional[Path],
    output: Output,
    axes: str | None = None,
    channels: tuple[int, ...] = (),
    intensity: Intensity = "percentile",
    labels: Splitting = "auto",
    image_key: str | None = None,
    label_key: str | None = None,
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
        channels: Which channels to keep, counted from 0; by default all.
        intensity: percentile stretches each channel of each image; range keeps 8-bit values.
        labels: split makes each connected piece an instance, and keep takes the ids as they are.
            auto splits masks that mark every object with one value.
        image_key: The images' array in an HDF5 file; by default raw.
        label_key: The labels' array; by default label.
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
            progress=report,
        )
    save_dataset(dataset, output)


@command("segment")
def segment(
    images: Positional[list[Path]],
    run: Path,
    output: Output,
    axes: str | None = None,
    channels: tuple[int, ...] = (),
    image_key: str | None = None,
    tile: int | None = None,
    min_pixels: int | None = None,
    overwrite: bool = False,
    network: str | None = None,
    agent: str | None = None,
) -> None:
    """Write a label TIFF and an overlay for each image. Run it again, and it goes on.

    Example: jaxenv segment slide.tif --run runs/cells -o labels/

    Args:
        images: Images, volumes or time-lapses of any size, or folders of them.
        run: A run folder of `jaxenv train coloring`.
        output: The folder to write to.
        axes: The images' axes, such as TYX or ZCYX, in place of what the files say.
        channels: Which channels to read, counted from 0; by default those of the run's data.
        image_key: The images' array in an HDF5 file; by default raw.
        tile: The longest side that the network reads at once; by default 512, or 96 in 3D.
        min_pixels: Smaller instances become background; by default the run's.
        overwrite: Replace results that exist.
        network: module:Name of your own network, if the run used one.
        agent: The same for your own agent.
    """
    found = find_images(images, rasters.SUFFIXES, lambda path: path.name.endswith(_ENDINGS))
    trained = runs.load(run, network=network, agent=agent)
    segmenter = Segmenter(trained, tile, min_pixels, axes, channels or None)
    # Even an empty result then shows which settings made it.
    settings = repr((axes, channels, image_key, tile, min_pixels)).encode()
    software = f"jaxenv {hash_of([segmenter.run.policy, np.frombuffer(settings, np.uint8)])}"

    def label(path: Path) -> tuple[list[bytes], str]:
        stacks = segmenter.read(path, image_key)
        with naming(path):
            series = [(segmenter.labels(s), s.axes, s.calibration) for s in stacks]
        frames = [labels.reshape(-1, *labels.shape[-stacks[0].dims :]) for labels, *_ in series]
        drawn = overlay(segmenter.picture(stacks[0].frames[0]), frames[0][0])
        Image.fromarray(drawn).save(png := io.BytesIO(), "PNG")
        counts = [frame.max() for each in frames for frame in each]
        line = f"{sum(counts)} instances" + f" in {len(counts)} frames" * (len(counts) > 1)
        return [label_tiff(series, software), png.getvalue()], line

    each_picture(label, found, output, _ENDINGS, overwrite, workers=1)
