"""Rebuild the packaged coding dataset from scikit-image's public-domain and CC0 photos.

Usage: python examples/make_sample_dataset.py jaxenv/coding/data/sample.safetensors.xz

With a name that holds "validation", it makes that split's file from three other photos.
"""

import lzma
import sys
import tempfile
from pathlib import Path

import numpy as np
import skimage.data
from PIL import Image

from jaxenv.coding.build import build_dataset

# How many square crops to take of each. Credits: jaxenv/coding/data/CREDITS.md.
CROPS = {
    "astronaut": 3,
    "brick": 1,
    "camera": 3,
    "cell": 2,
    "chelsea": 3,
    "clock": 2,
    "coffee": 3,
    "hubble_deep_field": 1,
    "retina": 3,
    "rocket": 4,
    "text": 2,
}
VALIDATION = {"coins": 2, "gravel": 1, "immunohistochemistry": 2}


def write_crops(folder: Path, crops: dict[str, int]) -> None:
    """One subfolder for each photo, so that a split keeps its crops together."""
    random = np.random.RandomState(0)
    for name, count in crops.items():
        photo = getattr(skimage.data, name)()
        (folder / name).mkdir()
        for number, share in enumerate(np.linspace(0.9, 0.45, count)):
            side = int(share * min(photo.shape[:2]))
            top, left = (random.randint(length - side + 1) for length in photo.shape[:2])
            crop = photo[top : top + side, left : left + side]
            Image.fromarray(crop).save(folder / name / f"{number}.png")


def main(output: Path) -> None:
    """Build, then pack: the delta filter pairs each byte with its own channel's neighbor."""
    with tempfile.TemporaryDirectory() as scratch:
        write_crops(Path(scratch), VALIDATION if "validation" in output.name else CROPS)
        file = Path(scratch) / "sample.safetensors"
        build_dataset(scratch, preset="paper", group_by_folder=True).save(file)
        filters = [
            {"id": lzma.FILTER_DELTA, "dist": 2},
            {"id": lzma.FILTER_LZMA2, "preset": 6 | lzma.PRESET_EXTREME, "lc": 3, "lp": 1, "pb": 1},
        ]
        output.write_bytes(lzma.compress(file.read_bytes(), filters=filters))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
