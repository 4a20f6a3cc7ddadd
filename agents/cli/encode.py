"""`jaxenv encode` and `jaxenv compare`."""

from __future__ import annotations

import json
from pathlib import Path

from tyro.conf import Positional

from agents import hevc, runs
from agents.cli.batches import each_picture
from agents.cli.common import Output, command, warn
from agents.hevc.comparison import ANCHOR
from agents.hevc.encoder import check_target
from agents.hevc.rate_curves import BPP_RANGE
from agents.tables import print_table
from agents.training.progress import progress_bar
from jaxenv.coding.build.photos import find_masks, find_photos, read_mask
from jaxenv.coding.grid import PAPER_SIZE
from jaxenv.core import InputError
from jaxenv.core.types import Json
from jaxenv.io import figures, images
from jaxenv.io.files import check_output, write_text

_TOLERANCE = 0.1


@command("encode")
def encode(
    photos: Positional[list[Path]],
    output: Output,
    run: Path | None = None,
    quality: float | None = None,
    bpp: float | None = None,
    qp_maps: bool = False,
    model: str | None = None,
    masks: Path | None = None,
    bit_depth: int | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    network: str | None = None,
    agent: str | None = None,
) -> None:
    """Write a standard .hevc file for each photo, at its own size, with the agent's QPs.

    Example: jaxenv encode photo.jpg --quality 40 -o coded/

    Args:
        photos: Photos, or folders of them.
        output: The folder to write to.
        run: A run folder of `jaxenv train coding`; by default the shipped policy.
        quality: From 0 to 100; by default 50.
        bpp: Aim for this many bits per pixel instead.
        qp_maps: Also write each photo's QPs, one a line, in raster order.
        model: The classifier that makes the masks; by default the one that made the run's data.
        masks: A folder with an importance mask for each photo, used instead of the classifier.
        bit_depth: How many bits of a 16-bit photo are in use; by default the fewest that hold it.
        workers: Photos to work on at once; by default one for each core.
        overwrite: Replace results that exist.
        network: module:Name of your own network, if the run used one.
        agent: The same for your own agent.
    """
    check_target(quality, bpp)
    found = find_photos(photos)
    mask_of = (
        {found[name]: path for name, path in find_masks(masks, list(found)).items()}
        if masks
        else {}
    )
    encoder = hevc.Encoder(run and runs.load(run, network=network, agent=agent), model)

    def code(path: Path) -> tuple[list[bytes], str]:
        picture = images.read_rgb(path, bit_depth=bit_depth)
        mask = read_mask(mask_of[path], picture.shape[:2]) if masks else None
        encoded = encoder.encode(picture, quality, bpp=bpp, mask=mask)
        if bpp and abs(encoded.bpp / bpp - 1) > _TOLERANCE:
            warn(f"{path}: QPs 22 to 51 come no nearer to {bpp} bpp than {encoded.bpp:.4f}")
        qps = ["".join(f"{qp}\n" for qp in encoded.qps.flat).encode()] * qp_maps
        return [encoded.stream, *qps], f"{len(encoded.stream):,} bytes, {encoded.bpp:.4f} bpp"

    each_picture(code, found, output, (".hevc", ".qp.txt")[: 1 + qp_maps], overwrite, workers)


@command("compare")
def compare(
    photos: Positional[list[Path]],
    output: Output = Path("results/compare"),
    run: Path | None = None,
    labels: Path | None = None,
    label_column: str | None = None,
    judge: tuple[str, ...] = (),
    model: str | None = None,
    data: Path | None = None,
    size: tuple[int, int] = (PAPER_SIZE, PAPER_SIZE),
    bit_depth: int | None = None,
    bpp_range: tuple[float, float] = BPP_RANGE,
    workers: int | None = None,
    overwrite: bool = False,
    network: str | None = None,
    agent: str | None = None,
) -> None:
    """Encode, decode and classify photos, and report the bits saved against one QP everywhere.

    Example: jaxenv compare photos/ --labels labels.csv --judge resnet18 resnet50

    Args:
        photos: Photos, or folders of them.
        output: The folder for curves.png and comparison.json.
        run: A run folder of `jaxenv train coding`; by default the shipped policy.
        labels: A CSV file of file names and class indices, for top-1 accuracy.
        label_column: Its column of class indices: a heading, or a number from 1.
        judge: The classifiers that read the decoded pictures; by default the one that makes masks.
        model: The classifier that makes the masks; by default the one that made the run's data.
        data: A dataset built from these photos, which saves measuring the optimum's tables again.
        size: Height and width to resize to, in multiples of 64.
        bit_depth: How many bits of a 16-bit photo are in use; by default the fewest that hold it.
        bpp_range: The sizes, at one QP everywhere, that BD-rates cover.
        workers: Photos to work on at once; by default one for each core.
        overwrite: Replace results that exist.
        network: module:Name of your own network, if the run used one.
        agent: The same for your own agent.
    """
    for name in ("curves.png", "comparison.json"):
        check_output(output / name, overwrite)
    with progress_bar("comparing") as report:
        result = hevc.compare(
            photos,
            hevc.Encoder(run and runs.load(run, network=network, agent=agent), model),
            labels=labels,
            label_column=label_column,
            judges=judge,
            data=data,
            size=size,
            bit_depth=bit_depth,
            bpp_range=bpp_range,
            workers=workers,
            progress=report,
            warn=warn,
        )
    summary: Json = {"format_version": 1, "photos": result.photos, "judges": {}}
    summary["bpp"] = {method: sizes.mean(0).tolist() for method, sizes in result.bpp.items()}
    for name in result.scores:
        summary["judges"][name] = _report(result, name)
    figures.save(result.plot(), output / "curves.png")
    write_text(output / "comparison.json", json.dumps(summary, indent=2) + "\n")
    print(f"Compared {len(result.photos)} photos; saved in {output}")


def _report(result: hevc.Comparison, judge: str) -> Json:
    """Print one judge's table, and return its curves and BD-rates."""
    rows: dict[str, Json] = {method: {} for method in result.bpp if method != ANCHOR}
    stored: Json = {}
    for score, methods in result.scores[judge].items():
        stored[score] = {method: {"curve": v.mean(0).tolist()} for method, v in methods.items()}
        for method, row in rows.items():
            try:
                rate, low, high = stored[score][method]["bd_rate"] = result.bd_rate(
                    judge, score, method
                )
                row[score] = f"{rate:+.1%} ({low:+.0%} to {high:+.0%})"
            except InputError as error:
                warn(f"no BD-rate for {method} by {score}: {error}")
                row[score] = None
    print_table(f"BD-rate against one QP everywhere, with 95% intervals; judge {judge}", rows)
    return stored
