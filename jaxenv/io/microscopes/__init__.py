"""The files that microscopes write, through their readers. Needs the microscopy extra."""

from collections.abc import Callable, Iterator
from pathlib import Path

from jaxenv.io.microscopes import leica, nikon, ome_zarr, zeiss
from jaxenv.io.microscopes.scene import Scene

READERS: dict[str, Callable[[Path], Iterator[Scene]]] = {
    ".czi": zeiss.scenes,
    ".nd2": nikon.scenes,
    ".lif": leica.scenes,
    ".zarr": ome_zarr.scenes,
}
"""By suffix. A scene must be read before the next is asked for."""
