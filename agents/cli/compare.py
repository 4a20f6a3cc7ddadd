"""`jaxenv compare`."""

from __future__ import annotations

import json
from pathlib import Path

from tyro.conf import Positional

from agents import hevc, runs
from agents.cli.common import Output, command, warn
from agents.cli.tables import print_table
from agents.hevc.methods import ANCHOR, METHODS
from agents.hevc.rate_curves import BPP_RANGE
from agents.training.progress import progress_bar
from jaxenv.coding.grid import PAPER_SIZE
from jaxenv.core import InputError
from jaxenv.core.types import Json
from jaxenv.io import figures
from jaxenv.io.files import check_output, write_text

_AGENTS = ("scaled agent", "searched agent")


@command("compare")
def compare(
    photos: Positional[list[Path]],
    output: Output = Path("results/compare"),
    run: Path | None = None,
    labels: Path | None = None,
    label_column: str | None = None,
    judge: tuple[str, ...] = (),
    model: str | None = None,
    trials: int | None = None,
    masks: Path | None = None,
    methods: tuple[str, ...] = (),
    tune_on: tuple[Path, ...] = (),
    data: Path | None = None,
    size: tuple[int, int] = (PAPER_SIZE, PAPER_SIZE),
    bit_depth: int | None = None,
    bpp_range: tuple[float, float] = BPP_RANGE,
    workers: int | None = None,
    overwrite: bool = False,
    network: str | None = None,
    agent: str | None = None,
) -> None:
    """Code photos in several ways, and report the bits that each saves at equal quality.

    Example: jaxenv compare photos/ --labels labels.csv --judge resnet18 resnet50

    Args:
        photos: Photos, or folders of them.
        output: The folder for curves.png and comparison.json.
        run: A run folder of `jaxenv train coding`; by default the shipped policy.
        labels: A CSV file of file names and class indices; or for a detector, a folder of YOLO
            files or COCO's JSON.
        label_column: The CSV's column of class indices: a heading, or a number from 1.
        judge: The models that read the decoded pictures; by default the one that guides.
        model: The one that guides: a timm or transformers hub name or folder, an .onnx file, or
            module:Name; by default the one that made the run's data.
        trials: How many files of each photo a search may try; by default as for encode.
        masks: A folder with an importance mask for each photo, to guide in the model's place.
        methods: Which to measure beside one QP, by default all: "CAM rule", shrink, AVIF,
            "gradient rule", "trial rule", agent, "scaled agent", optimum; and with --model also
            "searched QP", "searched shrink", "searched agent".
        tune_on: Other photos, on which each method's settings are tuned first.
        data: A dataset built from these photos, which saves measuring the optimum's tables again.
        size: Height and width to resize to, in multiples of 64.
        bit_depth: How many bits of a 16-bit photo are in use; by default its folder decides.
        bpp_range: The sizes, at one QP everywhere, that BD-rates cover.
        workers: Photos to work on at once; by default one for each core.
        overwrite: Replace results that exist.
        network: module:Name of your own network, if the run used one.
        agent: The same for your own agent.
    """
    for name in ("curves.png", "comparison.json"):
        check_output(output / name, overwrite)
    with progress_bar("comparing") as report:
        result = hevc.compare(
            photos,
            hevc.Encoder(
                run and runs.load(run, network=network, agent=agent), model, trials=trials
            ),
            labels=labels,
            label_column=label_column,
            judges=judge,
            masks=masks,
            methods=methods,
            tune_on=tune_on,
            data=data,
            size=size,
            bit_depth=bit_depth,
            bpp_range=bpp_range,
            workers=workers,
            progress=report,
            warn=warn,
        )
    summary: Json = {"format_version": 1, "photos": result.photos, "judges": {}}
    summary["bpp"] = {method: sizes.mean(0).tolist() for method, sizes in result.bpp.items()}
    summary["psnr"] = {method: each.mean(0).tolist() for method, each in result.psnr.items()}
    summary["settings"] = result.settings
    for method, settings in result.settings.items():
        if tune_on and settings:
            print(f"Tuned {method}: {', '.join(f'{k} {v}' for k, v in settings.items())}")
    for name in result.scores:
        summary["judges"][name] = _report(result, name)
    figures.save(result.plot(), output / "curves.png")
    write_text(output / "comparison.json", json.dumps(summary, indent=2) + "\n")
    print(f"Compared {len(result.photos)} photos; saved in {output}")


def _report(result: hevc.Comparison, judge: str) -> Json:
    """Print one judge's table, and return its curves and BD-rates."""
    rows: dict[str, Json] = {method: {} for method in result.bpp if method != ANCHOR}
    stored: Json = {score: {} for score in result.scores[judge]}

    def cell(score: str, method: str, anchor: str, kept: Json) -> str | None:
        try:
            kept["curve"] = result.curve(judge, score, method)[1].tolist()
            rate, low, high = kept["bd_rate"] = result.bd_rate(judge, score, method, anchor)
        except InputError as error:
            warn(f"no BD-rate for {method} by {score}: {error}")
            return None
        first, last = kept["covered_bpp"] = result.delta(judge, score, method, anchor).covered
        return f"{rate:+.1%} ({low:+.0%} to {high:+.0%}), {first:.3f}-{last:.3f} bpp"

    for score, kept in stored.items():
        try:
            kept[ANCHOR] = {"curve": result.curve(judge, score, ANCHOR)[1].tolist()}
        except InputError as error:
            warn(f"no {score}: {error}")
            continue
        for method in result.bpp:
            if method != ANCHOR:
                rows[method][score] = cell(score, method, ANCHOR, kept.setdefault(method, {}))
        for own in (name for name in _AGENTS if name in result.bpp):
            if (rival := result.strongest(judge, score, METHODS[own].searches)) != ANCHOR:
                lead = kept[own]["against_strongest"] = {"method": rival}
                row = rows.setdefault(f"{own} against {rival}", {})
                row[score] = cell(score, own, rival, lead)
    first = next(iter(stored))
    for method, kept in stored[first].items():
        if "bd_rate" in kept:
            ours, theirs = kept["psnr"] = result.psnr_at_equal(judge, first, method)
            rows[method][f"PSNR at equal {first}"] = f"{ours:.1f} dB ({ours - theirs:+.1f})"
    title = f"BD-rate against one QP, its 95% interval, and the sizes it covers; judge {judge}"
    print_table(title, rows)
    return stored
