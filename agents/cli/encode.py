"""`jaxenv encode` and `jaxenv decode`."""

from __future__ import annotations

import contextlib
import dataclasses
import io
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
from PIL import Image
from tyro.conf import Positional

from agents import hevc, runs
from agents.cli.common import Output, command, print_outcomes, warn
from agents.hevc import totals
from agents.hevc.encoder import DEFAULT_QUALITY, check_target, check_trials
from agents.hevc.room import Room
from agents.hevc.search import Checked
from agents.hevc.sizes import check_size, default_scale
from jaxenv.codec import heic, x265
from jaxenv.coding import bitstream
from jaxenv.coding.build.photos import find_masks, read_mask
from jaxenv.coding.grid import CTU, check_block
from jaxenv.core import InputError
from jaxenv.core.types import Json
from jaxenv.io import images, manifest
from jaxenv.io.batches import Batch, Made, Outcome
from jaxenv.io.files import as_path, content_hash, reaching
from jaxenv.vision.answers import DEFAULT_DISTANCE
from jaxenv.vision.loading import fingerprint_of

_TOLERANCE = 0.1
_QP_MAP = ".qp.txt"


@command("encode")
def encode(
    photos: Positional[list[Path]],
    output: Output,
    run: Path | None = None,
    quality: float | None = None,
    bpp: float | None = None,
    total_size: str | None = None,
    keep_answer: bool = False,
    distance: float | None = None,
    scale: Literal["auto"] | float | None = None,
    max_side: int | None = None,
    block: int | None = None,
    format: bitstream.Format = "hevc",
    rule: bool = False,
    qp_maps: bool = False,
    model: str | None = None,
    trials: int | None = None,
    masks: Path | None = None,
    bit_depth: int | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    network: str | None = None,
    agent: str | None = None,
) -> None:
    """Write a standard .hevc or .heic file for each photo, with the QPs that a model needs.

    Example: jaxenv encode photo.jpg --quality 40 -o coded/

    Args:
        photos: Photos, or folders of them.
        output: The folder to write to.
        run: A run folder of `jaxenv train coding`; by default the shipped policy.
        quality: From 0 to 100; by default 50.
        bpp: Aim for this many bits for each pixel of the original instead.
        total_size: Or fit the folder's coded files into this size, such as 2MB, at one price.
        keep_answer: Or write the smallest file found on which the model gives the original's
            answer: its top class, its confident detections, or an output within --distance.
        distance: How far any other output may move; by default 0.1.
        scale: auto picks the size that suits each photo's QPs; or a factor, where 1 keeps the
            size. By default auto, but 1 with --max-side or --masks.
        max_side: Shrink a photo until no side is longer.
        block: The side of the blocks that get a QP each: 64, 32 or 16. By default 32, or 64
            where the size is kept.
        format: hevc is a raw stream; heic opens in viewers, and takes about 300 bytes more.
        rule: Choose the QPs by the best rule that learns nothing, in the agent's place.
        qp_maps: Also write each photo's QPs, one a line, in raster order.
        model: What will read the pictures: a timm or transformers hub name or folder, an .onnx
            file, or module:Name; by default the one that made the run's data.
        trials: How many files of each photo that model may read, of which the best is kept. By
            default 6 or 12 with --model, and otherwise 1.
        masks: A folder with an importance mask for each photo, used instead of the model.
        bit_depth: How many bits of a 16-bit photo are in use; by default its folder decides.
        workers: Photos to work on at once; by default one for each core.
        overwrite: Also replace jaxenv's results of other settings. No other file is ever replaced.
        network: module:Name of your own network, if the run used one.
        agent: The same for your own agent.
    """
    check_target(quality, bpp, total_size, keep_answer, distance, masks is not None)
    check_trials(trials, model is not None and not masks)
    check_size(scale, max_side)
    check_block(block or CTU)
    images.check_bit_depth(bit_depth)
    found = images.find_images(photos, is_result=_is_our_heic)
    mask_of = {found[k]: v for k, v in find_masks(masks, list(found)).items()} if masks else {}
    scale = default_scale(scale, max_side, masks is not None)
    sizes: Json = {"scale": scale, "max_side": max_side, "block": block}
    target: Json = {"bpp": bpp}
    if keep_answer:
        target |= {"keep_answer": True, "distance": distance or DEFAULT_DISTANCE}

    def read(path: Path) -> tuple[np.ndarray, np.ndarray | None]:
        picture = images.read_rgb(path, bit_depth=bit_depth, whites=whites)
        return picture, read_mask(mask_of[path], picture.shape[:2]) if masks else None

    def coder(path: Path) -> totals.Coder:
        return encoder.rereading(lambda: encoder.guided(*read(path)), format=format, **sizes)

    def code(path: Path, endings: Sequence[str]) -> Made:
        if room is None:
            picture, mask = read(path)
            encoded = encoder.encode(picture, quality, mask=mask, format=format, **target, **sizes)
        elif isinstance(file := room.files[path], InputError):
            raise file
        else:
            encoded = file
        if bpp and abs(encoded.bpp / bpp - 1) > _TOLERANCE:
            warn(f"{path}: its QPs come no nearer to {bpp} bpp than {encoded.bpp:.4f}")
        qps = "".join(f"{qp}\n" for qp in encoded.qps.flat).encode()
        contents = [qps if ending == _QP_MAP else encoded.stream for ending in endings]
        facts: list[Json] = []
        if isinstance(encoded, Checked):
            facts = [
                {"kept": encoded.kept, "bytes": len(encoded.stream), "of": path.stat().st_size}
            ]
        return Made(contents, f"{len(encoded.stream):,} bytes, {encoded.bpp:.4f} bpp", facts)

    def inputs(path: Path) -> Json:
        mask: Json = {"mask": mask_of[path]} if masks else {}
        return mask | together | ({"whites": whites} if whites and images.is_deep(path) else {})

    with manifest.writing(as_path(output)) as results:
        trained = run and runs.load(run, network=network, agent=agent)
        encoder = hevc.Encoder(trained, model, rule=hevc.Rule() if rule else None, trials=trials)
        encoder.block_for(block, is_scaled=False)
        whites = images.whites_near(found.values(), bit_depth)
        for record in results.records:  # the choice stands when the brightest photo is removed
            for dtype, white in record.inputs.get("whites", {}).items():
                if white > whites.get(dtype, white) and not overwrite:
                    whites[dtype] = white
                    warn(f"{white:g} is kept as white, as for the results in {output}")
        asked = DEFAULT_QUALITY if quality is None else quality
        settings = sizes | target
        settings |= {
            "quality": None if bpp or keep_answer else asked,
            "bit_depth": bit_depth,
            "policy": "rule" if rule else encoder.run.fingerprint,
            "model": "masks" if masks else fingerprint_of(encoder.model),
        }
        if total_size is not None:
            settings |= {"quality": None, "total_size": totals.in_bytes(total_size)}
        if encoder.searches and not masks:
            settings |= {"trials": encoder.trials}
        if not masks and not keep_answer:
            warn(_search_in_words(encoder))
        if scale == "auto" and not masks:
            height, width = encoder.model.input_size
            warn(
                f"coding for {encoder.model.name}, which reads {width}x{height} pixels, so larger "
                "photos are shrunk; --scale 1 keeps their size"
            )
        batch = Batch(
            make=code,
            endings=(f".{format}", _QP_MAP)[: 1 + qp_maps],
            settings=settings,
            inputs=inputs,
            overwrite=overwrite,
            workers=workers,
        )
        room, together = None, dict[str, object]()
        if total_size is not None:  # each file then depends on every photo, and on what else stays
            room = Room(batch, found, results, coder)
            together = {"photos": _hash_of_all([*found.values(), *mask_of.values()])}
            together |= {"others": room.taken} if room.taken else {}
            batch = dataclasses.replace(batch, prepare=lambda: room.files)
        facts: list[Json] = []
        try:
            print_outcomes(_noting_answers(batch.run(found, results), results, facts))
        finally:
            if facts:
                kept, size, whole = (sum(f[k] for f in facts) for k in ("kept", "bytes", "of"))
                print(f"{size:,} bytes, from {whole:,}; {kept:,} of {len(facts):,} answers kept")


@command("decode")
def decode(
    files: Positional[list[Path]],
    output: Output,
    coded_size: bool = False,
    workers: int | None = None,
    overwrite: bool = False,
) -> None:
    """Write a PNG for each .hevc or .heic file, at the size of its original.

    Example: jaxenv decode coded/ -o decoded/

    Args:
        files: Coded files, or folders of them.
        output: The folder to write to.
        coded_size: Leave a shrunk picture small.
        workers: Files to work on at once; by default one for each core.
        overwrite: Also replace jaxenv's results of other settings. No other file is ever replaced.
    """

    def picture(path: Path, _: Sequence[str]) -> Made:
        with reaching(path):
            decoded = bitstream.decode(path.read_bytes(), restore=not coded_size, check=True)
        Image.fromarray(decoded).save(file := io.BytesIO(), "PNG", compress_level=1)
        return Made([file.getvalue()], f"{decoded.shape[1]}x{decoded.shape[0]}")

    x265.require_x265()
    found = images.find_images(files, (".hevc", ".h265", ".265", ".heic", ".heif"), is_result=None)
    batch = Batch(
        make=picture,
        endings=(".png",),
        settings={"coded_size": coded_size},
        overwrite=overwrite,
        workers=workers,
    )
    with manifest.writing(as_path(output)) as results:
        print_outcomes(batch.run(found, results))


def _search_in_words(encoder: hevc.Encoder) -> str:
    if not encoder.searches:
        return "no search: with --model and several --trials, that model picks each photo's file"
    return (
        f"{encoder.model.name} picks each photo's file from up to {encoder.trials}; other models "
        "lose a little by that, and --trials 1 turns it off"
    )


def _noting_answers(
    outcomes: Iterable[Outcome], results: manifest.Manifest, facts: list[Json]
) -> Iterator[Outcome]:
    """The outcomes. It names each lost answer and adds to `facts`, also for files that stay."""
    for outcome in outcomes:
        yield outcome
        if outcome.status != "other" and (record := results.newest(outcome.result or "")):
            facts += record.facts
            if not all(each["kept"] for each in record.facts):
                warn(f"no file keeps the answer; {results.folder / record.name} comes nearest")


def _hash_of_all(paths: Sequence[Path]) -> str:
    """One that cannot be read counts as missing; it is named when its turn comes."""
    hashes = []
    for path in paths:
        with contextlib.suppress(InputError):
            hashes.append(content_hash(path))
    return content_hash(" ".join(hashes).encode())


def _is_our_heic(path: Path) -> bool:
    """It tells even where a folder has no manifest."""
    if path.suffix == ".heic":
        with contextlib.suppress(OSError), path.open("rb") as file:
            return heic.is_wrapped(file.read(128))
    return False
