"""`jaxenv build coloring`, `jaxenv segment` and `jaxenv score`."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import tyro
from PIL import Image
from tyro.conf import Positional

from agents import runs
from agents.cli.common import Output, command, print_outcomes, save_dataset
from agents.cli.tables import print_table
from agents.measurements import places, roi_set, table_csv
from agents.segmentation.segmenter import Segmenter
from agents.segmentation.summaries import OBJECTS, PREVIEW, TABLE, png, preview, write_summaries
from agents.training.progress import progress_bar
from jaxenv import coloring
from jaxenv.coloring.intensity import Intensity
from jaxenv.coloring.labels import Splitting
from jaxenv.coloring.plots import outlined, overlay
from jaxenv.coloring.stacks import checked_channels
from jaxenv.core.errors import remark
from jaxenv.core.types import Json
from jaxenv.io import manifest, ome, rasters
from jaxenv.io.batches import Batch, Made, Outcome
from jaxenv.io.calibration import label_tiff
from jaxenv.io.files import as_path, check_output, write_text
from jaxenv.io.images import find_images

_LABELS, _OVERLAY, _OUTLINES, _ROIS = "_labels.tif", "_overlay.png", "_outlines.png", "_rois.zip"
_PICTURES = _LABELS, _OVERLAY, _OUTLINES, PREVIEW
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
        diameter: The objects' usual width in pixels; by default it is estimated for each image.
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
    found = find_images(images, rasters.SUFFIXES, lambda path: path.name.endswith(_PICTURES))
    sets = ome.sets_among(found.values())
    found = {name: path for name, path in found.items() if path in sets}
    names = {path: name for name, path in found.items()}
    options: Json = {
        "tile": tile,
        "min_pixels": min_pixels,
        "axes": axes,
        "invert": _INVERT[invert],
    }
    options["channels"] = checked_channels(channels) if channels else None
    options |= {"diameter": diameter, "anisotropy": anisotropy}
    skipped: dict[str, str] = {}

    def noted(outcomes: Iterable[Outcome]) -> Iterator[Outcome]:
        for (name, path), outcome in zip(found.items(), outcomes, strict=True):
            if outcome.status == "skipped":
                skipped[name] = outcome.line.removeprefix(f"{path}: ")
            yield outcome
        results.flush()
        if written := write_summaries(results, skipped):
            print(f"All of them are in {', '.join(str(results.folder / name) for name in written)}")

    with manifest.writing(as_path(output), images) as results:
        segmenter = Segmenter(run and runs.load(run, network=network, agent=agent), **options)
        csv = csv or results.writer_of(OBJECTS) is not None  # or that would lack the new images
        optional = [*[_OUTLINES] * outlines, *[TABLE] * csv, *[_ROIS] * rois]
        batch = Batch(
            make=lambda path, endings: _labeled(segmenter, names[path], path, image_key, endings),
            endings=[_LABELS, _OVERLAY, PREVIEW, *optional],
            settings=options | {"image_key": image_key, "policy": segmenter.run.fingerprint},
            inputs=lambda path: {other.name: other for other in sets[path] if other.exists()},
            overwrite=overwrite,
            workers=1,
        )
        print_outcomes(noted(batch.run(found, results)))


def _labeled(
    segmenter: Segmenter, name: str, path: Path, key: str | None, endings: Sequence[str]
) -> Made:
    notes: list[str] = []

    def note(message: str) -> None:
        notes.append(message)
        remark(message, path)

    series, firsts, rows = [], list[tuple[np.ndarray, np.ndarray]](), list[Json]()
    for whole, seen in segmenter.read(path, key, note):
        labels, before = np.empty(seen.frames.shape[:-1], np.int32), len(firsts)
        for own, place, frame in zip(labels, places(seen), segmenter.frames(seen), strict=True):
            own[...] = frame.labels
            firsts += [(frame.picture, own)] * (not place["frame"])
            warnings = [*dict.fromkeys(notes), *["no objects were found"] * (not frame.diameter)]
            row = {"file": name, "position": before + place["position"], "frame": place["frame"]}
            row |= {"count": int(own.max()), "diameter": round(frame.diameter, 1)}
            row |= {"zoom": round(frame.zoom, 2), "channel": " ".join(seen.channel_names)}
            rows.append(row | {"warnings": "; ".join(warnings)})
        series.append((whole, labels.reshape(seen.pixels.shape[:-1])))
    files: dict[str, Callable[[], bytes]] = {
        _LABELS: lambda: label_tiff([(n, s.axes, s.calibration) for s, n in series], "jaxenv"),
        _OVERLAY: lambda: png(Image.fromarray(overlay(*firsts[0]))),
        _OUTLINES: lambda: png(Image.fromarray(outlined(*firsts[0]))),
        PREVIEW: lambda: preview(firsts),
        TABLE: lambda: table_csv(name, series),
        _ROIS: lambda: roi_set(series),
    }
    line = f"{sum(row['count'] for row in rows)} instances"
    line += f" in {len(rows)} frames" * (len(rows) > 1)
    if diameters := [row["diameter"] for row in rows if row["count"]]:
        line += f", about {np.median(diameters):.0f} pixels wide"
    return Made([files[ending]() for ending in endings], line, rows)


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
