"""`jaxenv inspect`."""

from __future__ import annotations

import importlib
import json
from pathlib import Path

import numpy as np
from tyro.conf import Positional

from agents.cli.common import command, print_table
from jaxenv import coding
from jaxenv.coding.grid import MIN_QP
from jaxenv.core import datafile
from jaxenv.core.errors import check_choice


@command("inspect")
def inspect(file: Positional[Path]) -> None:
    """Check a dataset file, and say what it holds and how it was made.

    Example: jaxenv inspect photos.safetensors

    Args:
        file: The dataset file.
    """
    header = datafile.read_header(file)
    check_choice(f"kind of dataset in {file}:", header.kind, ("coding", "coloring"))
    dataset = importlib.import_module(f"jaxenv.{header.kind}").load(file)
    print(dataset)
    print(f"format version: {header.version}\nfingerprint: {header.fingerprint}")
    for name, value in dataset.provenance.items():
        print(f"{name.replace('_', ' ')}: {json.dumps(value, ensure_ascii=False)}")
    if isinstance(dataset, coding.Dataset):
        tables = {"bpp": dataset.bpp, **dataset.distortions}
        rows = {
            f"QP {qp}": {name: float(np.mean(t[:, qp - MIN_QP])) for name, t in tables.items()}
            for qp in (22, 30, 38, 45, 51)
        }
        print_table("Mean of all CTUs", rows)
