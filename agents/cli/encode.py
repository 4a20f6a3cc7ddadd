"""`jaxenv encode` and `jaxenv decode`."""

from __future__ import annotations

import io
from pathlib import Path
from typing import Literal

from PIL import Image
from tyro.conf import Positional

from agents import hevc, runs
from agents.cli.batches import each_picture
from agents.cli.common import Output, command, warn
from agents.hevc.encoder import check_target
from agents.hevc.sizes import check_size
from jaxenv.coding import bitstream
from jaxenv.coding.build.photos import find_masks, find_photos, read_mask
from jaxenv.coding.grid import CTU, check_block
from jaxenv.core.errors import InputError, naming
from jaxenv.io import images
from jaxenv.io.files import reaching, real

_TOLERANCE = 0.1


@command("encode")
def encode(
    photos: Positional[list[Path]],
    output: Output,
    run: Path | None = None,
    quality: float | None = None,
    bpp: float | None = None,
    scale: Literal["auto"] | float | None = None,
    max_side: int | None = None,
    block: int | None = None,
    format: bitstream.Format = "hevc",
    rule: bool = False,
    qp_maps: bool = False,
    model: str | None = None,
    masks: Path | None = None,
    bit_depth: int | None = None,
    workers: int | None = None,
    overwrite: bool = False,
    network: str | None = None,
    agent: str | None = None,
) -> None:
    """Write a standard .hevc or .heic file for each photo, with the QPs that a model needs.

    Example: jaxenv encode photo.jpg --scale auto --quality 40 -o coded/

    Args:
        photos: Photos, or folders of them.
        output: The folder to write to.
        run: A run folder of `jaxenv train coding`; by default the shipped policy.
        quality: From 0 to 100; by default 50.
        bpp: Aim for this many bits for each pixel of the original instead.
        scale: auto picks the size from the model and the target; or a factor up to 1.
        max_side: Shrink a photo until no side is longer.
        block: The side of the blocks that get a QP each: 64, 32 or 16. By default 32 with --scale
            or --max-side, and otherwise 64.
        format: hevc is a raw stream; heic opens in viewers, and takes about 300 bytes more.
        rule: Choose the QPs by the best rule that learns nothing, in the agent's place.
        qp_maps: Also write each photo's QPs, one a line, in raster order.
        model: What will read the pictures: a timm or transformers hub name or folder, or
            module:Name; by default the one that made the run's data.
        masks: A folder with an importance mask for each photo, used instead of the model.
        bit_depth: How many bits of a 16-bit photo are in use; by default the fewest that hold it.
        workers: Photos to work on at once; by default one for each core.
        overwrite: Replace results that exist.
        network: module:Name of your own network, if the run used one.
        agent: The same for your own agent.
    """
    check_target(quality, bpp)
    check_size(scale, max_side)
    check_block(block or CTU)
    # Results in a folder among the photos are passed over; beside them, they may be photos.
    is_apart = not any(real(path).is_relative_to(real(output)) for path in photos)
    found = find_photos(
        photos,
        lambda path: (
            is_apart and path.suffix == ".heic" and real(path).is_relative_to(real(output))
        ),
    )
    mask_of = (
        {found[name]: path for name, path in find_masks(masks, list(found)).items()}
        if masks
        else {}
    )
    trained = run and runs.load(run, network=network, agent=agent)
    encoder = hevc.Encoder(trained, model, rule=hevc.Rule() if rule else None)

    def code(path: Path) -> tuple[list[bytes], str]:
        picture = images.read_rgb(path, bit_depth=bit_depth)
        mask = read_mask(mask_of[path], picture.shape[:2]) if masks else None
        encoded = encoder.encode(
            picture,
            quality,
            bpp=bpp,
            mask=mask,
            scale=scale,
            max_side=max_side,
            block=block,
            format=format,
        )
        if bpp and abs(encoded.bpp / bpp - 1) > _TOLERANCE:
            warn(f"{path}: its QPs come no nearer to {bpp} bpp than {encoded.bpp:.4f}")
        qps = ["".join(f"{qp}\n" for qp in encoded.qps.flat).encode()] * qp_maps
        return [encoded.stream, *qps], f"{len(encoded.stream):,} bytes, {encoded.bpp:.4f} bpp"

    each_picture(code, found, output, (f".{format}", ".qp.txt")[: 1 + qp_maps], overwrite, workers)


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
        overwrite: Replace results that exist.
    """

    def picture(path: Path) -> tuple[list[bytes], str]:
        try:
            with reaching(path):
                content = path.read_bytes()
            with naming(path):
                decoded = bitstream.decode(content, restore=not coded_size, check=True)
        except InputError as error:
            raise images.UnreadableImageError(str(error)) from error
        Image.fromarray(decoded).save(file := io.BytesIO(), "PNG", compress_level=1)
        return [file.getvalue()], f"{decoded.shape[1]}x{decoded.shape[0]}"

    bitstream.require_x265()
    found = images.find_images(files, (".hevc", ".h265", ".265", ".heic", ".heif"))
    each_picture(picture, found, output, (".png",), overwrite, workers)
