"""Segmenting many files into a folder of results, which a later call brings up to date."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from agents.measurements import places, roi_set, table_csv
from agents.segmentation import summaries
from agents.segmentation.segmenter import Segmenter
from agents.segmentation.summaries import PREVIEW, SHEET, TABLE, Entry, png, preview
from agents.segmentation.views import Evidence, Survey, View
from agents.training.progress import progress_bar
from jaxenv.coloring.plots import outlined, overlay
from jaxenv.core.errors import InputError, remark
from jaxenv.core.types import Json
from jaxenv.io import ome, rasters
from jaxenv.io.batches import Batch, Made, Outcome
from jaxenv.io.calibration import label_tiff
from jaxenv.io.files import PathLike, content_hash
from jaxenv.io.images import find_images
from jaxenv.io.manifest import Manifest

LABELS, OVERLAY, OUTLINES, ROIS = "_labels.tif", "_overlay.png", "_outlines.png", "_rois.zip"


def images_in(places: Sequence[PathLike]) -> dict[str, Path]:
    """The files to segment, by name. Our own results are not among them."""

    def is_result(path: Path) -> bool:
        endings = LABELS, OVERLAY, OUTLINES, PREVIEW
        return path.name.endswith(endings) or bool(SHEET.fullmatch(path.name))

    return find_images(places, rasters.SUFFIXES, is_result)


class Folder:
    """One command's work.

    Args:
        segmenter: does it.
        images: from `images_in`. An OME-TIFF set counts as its first file.
        key: the array to read from an HDF5 file.
        results: the folder's manifest.
        settings: all that decides the results besides the images, in JSON's types.
    """

    def __init__(
        self,
        segmenter: Segmenter,
        images: Mapping[str, Path],
        key: str | None,
        results: Manifest,
        settings: Json,
    ) -> None:
        self._segmenter, self._key, self._results = segmenter, key, results
        self._settings, self._sets = (
            json.loads(json.dumps(settings)),
            ome.sets_among(images.values()),
        )
        self._names = {path: name for name, path in images.items() if path in self._sets}

    def run(self, optional: Sequence[str], overwrite: bool) -> Iterator[Outcome]:
        """Write each image's files, with those of the `optional` endings, then the summaries."""
        results = self._results
        tables = (
            file for record in results.records for file in record.files if file.endswith(TABLE)
        )
        # Or objects.csv would lack the new images.
        has_tables = TABLE in optional or any((results.folder / file).exists() for file in tables)
        endings = dict.fromkeys([LABELS, OVERLAY, PREVIEW, *optional, *[TABLE] * has_tables])
        batch = Batch(
            make=self._made,
            endings=list(endings),
            settings=self._settings,
            inputs=lambda path: self._inputs[path],
            overwrite=overwrite,
            workers=1,
        )
        outcomes = batch.run({name: path for path, name in self._names.items()}, results)
        entries = []
        for path, outcome in itertools.zip_longest(self._names, outcomes):
            yield outcome
            if path or outcome.result:
                entries.append((path, outcome))
        each = (self._entry(path, outcome, has_tables) for path, outcome in entries)
        names = summaries.write_summaries(results, each)
        yield Outcome("summary", ", ".join(str(results.folder / name) for name in names))

    def _entry(self, path: Path | None, outcome: Outcome, has_tables: bool) -> Entry:
        """From a result's files. One that was changed by hand is made again, but not written."""
        results, wanted = self._results, [PREVIEW, *[TABLE] * has_tables]
        said = outcome.line.removeprefix(f"{path}: ") * (outcome.status == "skipped")
        if not (record := results.newest(outcome.result or "")):
            assert path is not None
            return Entry([{"file": self._names[path], "warnings": f"skipped: {said}"}])
        stem = record.name.removesuffix(LABELS)
        whole = (ending for ending in wanted if results.writer_of(stem + ending))
        held = {ending: (results.folder / (stem + ending)).read_bytes() for ending in whole}
        if path and len(held) < len(wanted):
            held = dict(zip(wanted, self._made(path, wanted).contents, strict=True))
        elif has_tables and TABLE not in held:
            said = f"its objects are not in {summaries.OBJECTS} until it is segmented again"
            remark(said, record.facts[0]["file"])
        rows = [dict(row) for row in record.facts]
        for row in rows:
            row["warnings"] = "; ".join(filter(None, (row["warnings"], said)))
        return Entry(rows, held.get(PREVIEW), held.get(TABLE))

    @functools.cached_property
    def _inputs(self) -> dict[Path, Json]:
        """What each result depends on. That includes its view, which all the images decide.

        The surveys are kept there too, so that a file is read for them only once.
        """
        earlier = {
            repr(record.inputs.get("files")): record.inputs.get("surveys")
            for record in self._results.records
            if record.settings == self._settings
        }
        inputs: dict[Path, Json] = {}
        with progress_bar("looking") as report:
            for done, (path, name) in enumerate(self._names.items(), 1):
                own = inputs[path] = {"name": name, "surveys": []}
                with contextlib.suppress(InputError, MemoryError):  # it is named in its turn
                    own["files"] = [content_hash(each) for each in (path, *self._sets[path])]
                    own["picture"] = own["files"][0]
                    own["surveys"] = earlier.get(repr(own["files"])) or []
                    if self._segmenter.guesses and not own["surveys"]:
                        own["surveys"] = self._surveys(path)
                        report(done, len(self._names))
        stored = (each for own in inputs.values() for each in own["surveys"])
        surveys = [Survey(kind, Evidence(*one), Evidence(*other)) for kind, one, other in stored]
        views = iter(self._segmenter.views(surveys))
        for own in inputs.values():
            own["views"] = [list(next(views)) for _ in own["surveys"]]
        return inputs

    def _surveys(self, path: Path) -> list[list[object]]:
        stacks = self._segmenter.read(path, self._key, lambda _: None)
        each = (self._segmenter.survey(seen) for _, seen in stacks)
        return [[kind, list(upright), list(inverted)] for kind, upright, inverted in each]

    def _made(self, path: Path, endings: Sequence[str]) -> Made:
        segmenter, name, notes = self._segmenter, self._names[path], list[str]()

        def note(message: str) -> None:
            notes.append(message)
            remark(message, path)

        series, firsts, rows = [], list[tuple[np.ndarray, np.ndarray]](), list[Json]()
        stacks = segmenter.read(path, self._key, note)
        of_the_file = len(notes)
        views = [View(*view) for view in self._inputs[path]["views"]]
        for (whole, seen), view in itertools.zip_longest(stacks, views):
            del notes[of_the_file:]
            labels, before = np.empty(seen.frames.shape[:-1], np.int32), len(firsts)
            frames = segmenter.frames(seen, note, view)
            for own, place, frame in zip(labels, places(seen), frames, strict=True):
                own[...] = frame.labels
                firsts += [(frame.picture, own)] * (not place["frame"])
                warnings = [*dict.fromkeys(notes), *["no objects were found"] * (not own.any())]
                row = place | {"file": name, "position": before + place["position"]}
                row |= {"count": int(own.max()), "diameter": round(frame.diameter, 1)}
                row |= {"zoom": round(frame.zoom, 2), "channel": " ".join(seen.channel_titles)}
                rows.append(row | {"warnings": "; ".join(warnings)})
            series.append((whole, labels.reshape(seen.pixels.shape[:-1])))
        files: dict[str, Callable[[], bytes]] = {
            LABELS: lambda: label_tiff([(n, s.axes, s.calibration) for s, n in series], "jaxenv"),
            OVERLAY: lambda: png(Image.fromarray(overlay(*firsts[0]))),
            OUTLINES: lambda: png(Image.fromarray(outlined(*firsts[0]))),
            PREVIEW: lambda: preview(firsts),
            TABLE: lambda: table_csv(name, series),
            ROIS: lambda: roi_set(series),
        }
        line = f"{sum(row['count'] for row in rows)} instances"
        line += f" in {len(rows)} frames" * (len(rows) > 1)
        if diameters := [row["diameter"] for row in rows if row["count"]]:
            line += f", about {np.median(diameters):.0f} pixels wide"
        return Made([files[ending]() for ending in endings], line, rows)
