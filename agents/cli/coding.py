"""The commands that make coding datasets: `build coding`, `import coding` and `merge`."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from tyro.conf import Positional

from agents.cli.common import Output, command, save_dataset, warn
from agents.training.progress import progress_bar
from jaxenv import coding
from jaxenv.coding.build import build_dataset, merge_files
from jaxenv.coding.build.folder import Preset, clear_cache
from jaxenv.coding.legacy import import_arrays
from jaxenv.core import InputError
from jaxenv.io.files import as_path, check_output
from jaxenv.vision.classifier import DEFAULT_MODEL


@command("build coding")
def build(
    photos: Positional[Path],
    output: Output,
    model: str = DEFAULT_MODEL,
    masks: Path | None = None,
    preset: Preset = "default",
    size: tuple[int, int] | None = None,
    block: int | None = None,
    qps: tuple[int, ...] | None = None,
    views: int | None = None,
    bit_depth: int | None = None,
    group_by_folder: bool = False,
    part: tuple[int, int] = (1, 1),
    workers: int | None = None,
    overwrite: bool = False,
    every_qp: bool = False,
) -> None:
    """Code each photo with x265 over a range of QPs, and measure what a vision model loses.

    Run it again after an interruption, and it goes on where it stopped.

    Example: jaxenv build coding photos/ -o photos.safetensors

    Args:
        photos: A folder of photos, searched with its subfolders.
        output: The dataset file to write.
        model: resnet18, resnet50, a timm or transformers hub name or folder, or module:Name.
        masks: A folder with an importance mask for each photo, used instead of the model.
        preset: The defaults of the next four. default is about the model's input size, blocks of
            32, QPs 18 to 51 by 3, and 4 views. paper is 576x576, 64, 22 to 51, and 1.
        size: Height and width to resize to, in multiples of the block.
        block: The side of the blocks that get a QP each: 64, 32 or 16.
        qps: The rising QPs to choose from, from 0 to 51.
        views: Pictures to make of each photo: itself, then random crops, every other one mirrored.
        bit_depth: How many bits of a 16-bit photo are in use; by default its folder decides.
        group_by_folder: Keep each subfolder's photos on one side of a train/test split.
        part: Build only part I of N, counted from 1, to join later with `jaxenv merge`.
        workers: Photos to work on at once; by default one for each core.
        overwrite: Replace the output if it exists.
        every_qp: With a preset's blocks and QPs, code at each QP in place of interpolating.
    """
    check_output(output, overwrite)
    cache = output.with_name(f"{output.name}.parts")
    with progress_bar("building") as report:
        dataset = build_dataset(
            photos,
            model=model,
            masks=masks,
            preset=preset,
            size=size,
            block=block,
            qps=qps,
            every_qp=every_qp,
            views=views,
            bit_depth=bit_depth,
            group_by_folder=group_by_folder,
            part=part,
            cache=cache,
            workers=workers,
            progress=report,
            warn=warn,
        )
    save_dataset(dataset, output)
    print(f"Skipped {len(dataset.provenance['skipped'])} unreadable photos")
    clear_cache(cache)


@command("import coding")
def import_(
    source: Positional[Path],
    output: Output,
    resample: Literal["bicubic", "nearest"] = "bicubic",
    overwrite: bool = False,
) -> None:
    """Convert a folder in the paper's layout, or a .npz file of luma, masks, bpp and distortion.

    Example: jaxenv import coding paper_data/ -o paper.safetensors

    Args:
        source: The folder, or the .npz file.
        output: The dataset file to write.
        resample: How to resize the folder's pictures; Pillow before version 7 used nearest.
        overwrite: Replace the output if it exists.
    """
    check_output(output, overwrite)
    if not source.exists():
        raise InputError(f"{source}: no such file or folder")
    if source.is_dir():
        with progress_bar("importing") as report:
            dataset = coding.import_legacy(source, resample, progress=report)
    else:
        dataset = import_arrays(source)
    save_dataset(dataset, output)


@command("merge")
def merge(parts: Positional[list[Path]], output: Output, overwrite: bool = False) -> None:
    """Join coding datasets, such as those of `jaxenv build coding --part`.

    Example: jaxenv merge part1.safetensors part2.safetensors -o photos.safetensors

    Args:
        parts: The dataset files, in any order.
        output: The dataset file to write.
        overwrite: Replace the output if it exists.
    """
    check_output(output, overwrite)
    count = merge_files(parts, output)
    print(f"Wrote {as_path(output)}: {count:,} pictures")
