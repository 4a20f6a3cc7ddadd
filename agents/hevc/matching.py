"""Which entry of a label file is about which photo."""

from __future__ import annotations

import collections
import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from jaxenv.core.errors import InputError

Parts = tuple[str, ...]


def parts_of(path: str) -> Parts:
    """A path's parts from the last, in one Unicode form, as macOS spells accents its own way."""
    parts = re.split(r"[/\\]+", unicodedata.normalize("NFC", path))
    return tuple(part for part in reversed(parts) if part not in ("", ".", ".."))


def without_suffix(path: str) -> Parts:
    """`parts_of`, without the file's suffix."""
    name, *folders = parts_of(path) or ("",)
    return (name.rpartition(".")[0] or name, *folders)


def matched(
    entries: Sequence[Parts], photos: Mapping[str, Path], key: Callable[[str], Parts] = parts_of
) -> dict[str, list[int]]:
    """For each photo, the positions of the entries that share the most of its path's end.

    `x.jpg` and `test/x.jpg` both find `photos/test/x.jpg`. So does `/old/place/x.jpg`, unless the
    entries also know a folder named `test`, or that folder is part of the photo's name.

    Args:
        entries: the paths that a label file gives.
        photos: by name, which is the path below the folder that was searched.
        key: gives the parts of a photo's path that entries are compared with.
    """
    paths = {name: key(str(path.absolute())) for name, path in photos.items()}
    owners = collections.defaultdict(list)
    for name, parts in paths.items():
        for length in range(1, len(parts) + 1):
            owners[parts[:length]].append(name)
    folders = {folder for parts in entries for folder in parts[1:]}
    best: dict[str, dict[int, list[int]]] = {name: {} for name in photos}
    shared: dict[Parts, list[int]] = collections.defaultdict(list)
    for position, parts in enumerate(entries):
        length = next((n for n in range(len(parts), 0, -1) if parts[:n] in owners), 0)
        shared[parts[:length]].append(position)
    for end, positions in shared.items():
        whole, length = [i for i in positions if len(entries[i]) == len(end)], len(end)
        for name in owners.get(end, ()):
            is_elsewhere = length < len(key(name)) or folders & {*paths[name][length : length + 1]}
            if own := whole or ([] if is_elsewhere else positions):
                best[name][length] = own
    found = {name: each[max(each)] if each else [] for name, each in best.items()}
    claimed: dict[int, str] = {}
    for name, positions in found.items():
        if positions and (other := claimed.setdefault(positions[0], name)) != name:
            entry = "/".join(entries[positions[0]][::-1])
            raise InputError(f"{entry} could be {other} or {name}; give their folders too")
    return found
