"""How near real files come to a target size, and to the sizes that the tables predict.

Usage: python benchmarks/bitstreams.py PHOTOS DATASET, where the dataset was built from the photos.
"""

from __future__ import annotations

from pathlib import Path

import numpy as np
import timing
import tyro
from tyro.conf import Positional

from agents.cli.common import Output
from agents.hevc import Encoder
from jaxenv import coding
from jaxenv.coding import bitstream
from jaxenv.coding.grid import CTU, MAX_QP, MIN_QP, NUM_ACTIONS
from jaxenv.core.types import Json
from jaxenv.io import images
from jaxenv.io.workers import in_parallel

TARGETS = (0.04, 0.08, 0.15, 0.3)


def main(
    photos: Positional[Path],
    data: Positional[Path],
    run: Path | None = None,
    output: Output = Path("results"),
) -> None:
    """Report relative errors in size. Each photo gets one of the four targets, in turn.

    Args:
        photos: A folder of photos.
        data: The dataset built from them.
        run: A run folder; by default the shipped policy.
        output: The folder to write to.
    """
    dataset, encoder = coding.load(data), Encoder(run)
    params = coding.Params(dataset, distortion="task", features_only=True)

    def errors(index: int) -> list[float]:
        photo, target = (
            images.read_rgb(photos / dataset.names[index]),
            TARGETS[index % len(TARGETS)],
        )
        encoded = encoder.encode(photo, bpp=target, scale=1)
        miss = encoded.bpp / target - 1
        out_of_reach = (encoded.qps == (MAX_QP if miss > 0 else MIN_QP)).all()
        found = [np.nan if out_of_reach else miss]
        resized = images.resize(photo, (CTU * dataset.grid[0], CTU * dataset.grid[1]))
        random = np.random.RandomState(index).randint(NUM_ACTIONS, size=coding.max_steps(params))
        for actions in (random, np.asarray(coding.optimal_actions(params, index))):
            real = 8 * len(bitstream.encode(resized, MIN_QP + actions.reshape(dataset.grid)))
            found.append(dataset.bpp[index, actions, range(len(actions))].sum() * CTU**2 / real - 1)
        return found

    rows: dict[str, Json] = {}
    names = ("file against its target", "table against file, random QPs", "the same, optimal QPs")
    columns = np.array(list(in_parallel(errors, range(len(dataset))))).T
    for name, column in zip(names, columns, strict=True):
        known = column[~np.isnan(column)]
        low, median, high = np.percentile(known, (5, 50, 95)).tolist()
        within = int((np.abs(known) <= 0.1).sum())
        rows[name] = {
            "photos": len(known),
            "within 10%": within,
            "5%": low,
            "median": median,
            "95%": high,
        }
    timing.report("bitstreams", rows, output)


if __name__ == "__main__":
    tyro.cli(main)
