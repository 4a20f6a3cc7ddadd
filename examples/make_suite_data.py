"""Remake the packaged tables, and the policy that the stream task's rules use.

Usage: python examples/make_suite_data.py PHOTOS WORK_FOLDER

PHOTOS holds CID22's folders train and test, and a folder validation with the photos that
flickr-credits.csv lists. It needs the build extra, and about 20 minutes of one core. A second call
goes on from what WORK_FOLDER holds.
"""

import sys
from pathlib import Path

import numpy as np
from flax.traverse_util import flatten_dict
from safetensors.numpy import save_file

import jaxenv
from agents.all_actions import AllActions
from agents.training import fit
from agents.training.progress import progress_bar
from jaxenv.coding import packaged
from jaxenv.coding.build import build_dataset
from jaxenv.suite import stream_baselines


def main(photos: Path, work: Path) -> None:
    """Build each split with the defaults, and train `Coding-v0` with the defaults."""
    for split in ("validation", *packaged.SPLITS):
        source, views = ("flickr", 1) if split == "validation" else ("cid22", 4)
        with progress_bar(split) as report:
            built = build_dataset(photos / split, views=views, cache=work / split, progress=report)
        tables = packaged.calibrated_tables(built, np.float16)
        tables.save(packaged.FOLDER / f"{source}-{split}.safetensors")
    env, params = jaxenv.make("Coding-v0")
    policy = fit(AllActions(env), params).policy["params"]
    save_file(flatten_dict(policy, sep="/"), stream_baselines.POLICY)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
