"""A total size for a folder, in which some coded files stay as they are."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from agents.hevc import totals
from agents.training.progress import progress_bar
from jaxenv.coding.bitstream import FORMATS
from jaxenv.core import InputError
from jaxenv.core.errors import remark
from jaxenv.io.batches import Batch
from jaxenv.io.files import size_of
from jaxenv.io.manifest import Manifest


class Room:
    """The room that a batch's photos share.

    Args:
        batch: whose settings hold the `total_size` in bytes.
        photos: by name.
        results: the folder's manifest.
        coder: gives a photo's file at each level.

    Attributes:
        taken: the bytes of the coded files that stay, such as those of photos that are gone.
    """

    def __init__(
        self,
        batch: Batch,
        photos: Mapping[str, Path],
        results: Manifest,
        coder: Callable[[Path], totals.Coder],
    ) -> None:
        staying, self._own = batch.staying(photos, results)
        self._staying = [path for path in staying if path.suffix[1:] in FORMATS]
        self._batch, self._coder, self.taken = batch, coder, sum(map(size_of, self._staying))

    @functools.cached_property
    def files(self) -> dict[Path, totals.Encoded | InputError]:
        """Each photo's. One that cannot be read keeps its old file, so the rest make room."""
        files = self._fitted(self._own, self._staying)
        failed = [photo for photo, file in files.items() if isinstance(file, InputError)]
        if old := [self._own[photo] for photo in failed if self._own[photo].exists()]:
            files |= self._fitted([p for p in files if p not in failed], self._staying + old)
        return files

    def _fitted(
        self, photos: Iterable[Path], staying: list[Path]
    ) -> dict[Path, totals.Encoded | InputError]:
        total, taken = self._batch.settings["total_size"], sum(map(size_of, staying))
        if staying:
            more = f" and {len(staying) - 1:,} more" * (len(staying) > 1)
            said = f"{taken:,} of the {total:,} bytes are taken by {staying[0]}{more}"
            if taken >= total:
                raise InputError(f"{said}; delete what you do not need, or choose another folder")
            remark(said)
        with progress_bar("fitting") as report:
            coders = [*map(self._coder, photos)]
            files = totals.within(coders, total - taken, self._batch.workers, report)
        return dict(zip(photos, files, strict=True))
