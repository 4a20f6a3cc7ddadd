"""`jaxenv build coloring` and `jaxenv segment`."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import tifffile
from PIL import Image
from tyro.conf import Positional

from agents import runs, segmentation
from agents.cli.common import Output, command, each_picture, save_dataset
from agents.training.progress import progress_bar
from jaxenv import coloring
from jaxenv.coloring.dataset import as_picture
from jaxenv.coloring.folders import read_image
from jaxenv.coloring.metrics import SMALLEST_INSTANCE
from jaxenv.coloring.plots import overlay
from jaxenv.core.errors import naming
from jaxenv.io.files import atomic, check_output


@command("build coloring")
def build(folder: Positional[Path], output: Output, overwrite: bool = False) -> None:
    """Pack images and their instance labels into a dataset file.

    Example: jaxenv build coloring microscopy/ -o cells.safetensors

    Args:
        folder: Holds A/ and B/, or images/ and masks/, with PNG or TIFF files.
        output: The dataset file to write.
        overwrite: Replace the output if it exists.
    """
    check_output(output, overwrite)
    with progress_bar("reading") as report:
        dataset = coloring.read_folder(folder, progress=report)
    save_dataset(dataset, output)


@command("segment")
def segment(
    images: Positional[list[Path]],
    run: Path,
    output: Output,
    tile: int | None = None,
    min_pixels: int = SMALLEST_INSTANCE,
    overwrite: bool = False,
    network: str | None = None,
    agent: str | None = None,
) -> None:
    """Write a label TIFF and an overlay for each image.

    Example: jaxenv segment slide.tif --run runs/cells -o labels/

    Args:
        images: Images or volumes of any size, or folders of them.
        run: A run folder of `jaxenv train coloring`.
        output: The folder to write to.
        tile: The longest side that the network reads at once; by default 512, or 96 in 3D.
        min_pixels: Smaller instances become background.
        overwrite: Replace results that exist.
        network: module:Name of your own network, if the run used one.
        agent: The same for your own agent.
    """
    trained = runs.opened(runs.load(run, network=network, agent=agent), "coloring")

    def label(path: Path, labels_path: Path, overlay_path: Path) -> str:
        picture = as_picture(str(path), read_image(path), None)
        with naming(path):
            labels = segmentation.segment(picture, trained, tile=tile, min_pixels=min_pixels)
        stored = labels.astype(np.uint16 if labels.max() < 2**16 else np.uint32)
        with atomic(labels_path) as temporary:
            tifffile.imwrite(
                temporary,
                stored,
                imagej=stored.dtype == np.uint16,  # ImageJ's own header has no 32-bit integers
                photometric="minisblack",
                compression="zlib",
                metadata={"axes": "ZYX"[-labels.ndim :]},
            )
        with atomic(overlay_path) as temporary:
            Image.fromarray(overlay(picture, labels)).save(temporary)
        return f"{labels_path}: {labels.max()} instances"

    each_picture(label, images, output, ("_labels.tif", "_overlay.png"), overwrite, workers=1)
