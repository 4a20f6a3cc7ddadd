"""`jaxenv inspect` and `jaxenv report`."""

from __future__ import annotations

import json
import math
from pathlib import Path

import numpy as np
from tyro.conf import Positional

from agents import reports
from agents.cli.common import Output, command
from agents.cli.tables import print_table
from agents.store.checkpoints import Checkpoints
from agents.store.folder import RunFolder
from jaxenv import coding, coloring
from jaxenv.core.errors import check_choice, naming
from jaxenv.io import datafile, figures
from jaxenv.io.files import as_path, check_output, reaching

_BLOCK_BYTES = 2**28
_QPS_SHOWN = 5
_REPORT = "jaxenv report"


@command("inspect")
def inspect(file: Positional[Path]) -> None:
    """Check a dataset file or a run folder, and say what it holds and how it was made.

    Example: jaxenv inspect photos.safetensors

    Args:
        file: The dataset file, or the run folder.
    """
    with reaching(file):
        is_folder = as_path(file).is_dir()
    if is_folder:
        _inspect_run(RunFolder(file))
    else:
        _inspect_dataset(datafile.read_header(file))


@command("report")
def report(
    runs: Positional[list[Path]],
    output: Output = Path("results/report.png"),
    methods: tuple[str, ...] = (),
    overwrite: bool = False,
) -> None:
    """Compare runs in a table for each task and one figure, with 95% intervals over seeds.

    Example: jaxenv report runs/first runs/second

    Args:
        runs: Run folders. Those that differ only in their seeds are pooled.
        output: The figure to write. It replaces an earlier report's.
        methods: A name for each run, to rank methods over tasks; by default its agent and flags.
        overwrite: Replace the output even if it is not a report.
    """
    check_choice("kind of figure", output.suffix.lower(), (".png", ".pdf", ".svg"))
    check_output(output, overwrite or figures.is_by(output, _REPORT))
    overview = reports.report(runs, methods)
    for task, table in overview.tables.items():
        rows = {label: {k: _cell(v) for k, v in row.items()} for label, row in table.items()}
        print_table(f"{task}: mean over seeds, with its 95% interval", rows)
        for pair, ahead in overview.differences.get(task, {}).items():
            print(f"On the same episodes, {pair}: {_cell(ahead)}")
    if overview.ranking:
        rows = {
            label: {k: _cell(v) for k, v in row.items()} for label, row in overview.ranking.items()
        }
        print_table("Interquartile mean over tasks, with a stratified bootstrap interval", rows)
    for note in overview.notes:
        print(note)
    figures.save(overview.plot(), output, _REPORT)
    print(f"Wrote {as_path(output)}")


def _cell(value: int | tuple[float, ...]) -> str:
    if isinstance(value, int):
        return f"{value:,}"
    spread = " ± {:.2g}" if len(value) == 2 else " ({:.4g} to {:.4g})"
    return f"{value[0]:.4g}" + ("" if math.isnan(value[1]) else spread.format(*value[1:]))


def _inspect_run(folder: RunFolder) -> None:
    stored, rows, summary = folder.config(), folder.metrics(), folder.summary()
    steps, checkpoint = rows[-1]["step"] if rows else 0, Checkpoints(folder.path / "checkpoints")
    with naming(folder.path):
        total = stored["settings"]["total_steps"]
        is_finished = folder.has_policies() and (steps >= total or not rows)
        state = "finished" if is_finished else f"unfinished, at {steps:,} of {total:,} steps"
        print(f"{stored['agent']} on {stored['environment']}: {state}")
        latest = checkpoint.latest()
        print(f"checkpoint: {'none' if latest is None else f'after {latest:,} updates'}")
        for name, value in stored.items():
            if value not in (None, {}) and name not in ("agent", "environment"):
                print(f"{name.replace('_', ' ')}: {json.dumps(value, ensure_ascii=False)}")
        if "scores" in summary:
            print_table("Scores on the test data", summary["scores"])


def _inspect_dataset(header: datafile.Header) -> None:
    check_choice(f"kind of dataset in {header.path}:", header.kind, ("coding", "coloring"))
    size = sum(math.prod(array.shape) * array.dtype.itemsize for array in header.arrays.values())
    means: dict[str, np.ndarray] = {}
    # Reading checks every value. It goes block by block, as the file may outgrow the memory.
    for rows in np.array_split(np.arange(header.rows), min(-(-size // _BLOCK_BYTES), header.rows)):
        part = (coding.load if header.kind == "coding" else coloring.load)(header.path, rows)
        if isinstance(part, coding.Dataset):
            for name, table in {"bpp": part.bpp, **part.distortions}.items():
                means[name] = means.get(name, 0) + table.mean(2, float).sum(0) / header.rows
    if len(part) == header.rows:
        print(part)
    else:
        print(f"{header.rows:,} examples in {size / 1e9:,.1f} GB, of which the last are {part}")
    print(f"format version: {header.version}\nfingerprint: {header.fingerprint}")
    for name, value in part.provenance.items():
        print(f"{name.replace('_', ' ')}: {json.dumps(value, ensure_ascii=False)}")
    if isinstance(part, coding.Dataset):
        rows = np.linspace(0, len(part.qps) - 1, _QPS_SHOWN).round().astype(int)
        shown = {f"QP {part.qps[i]}": {k: float(v[i]) for k, v in means.items()} for i in rows}
        print_table("Mean of all blocks", shown)
