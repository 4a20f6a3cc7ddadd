"""A pretrained model's files, in a folder or on the Hugging Face hub."""

from __future__ import annotations

import json
from collections.abc import Callable, Sequence
from pathlib import Path

from jaxenv.core.errors import InputError, first_line, import_extra
from jaxenv.core.types import Json
from jaxenv.io.logs import quiet


def locate(model: str, file: str) -> Path:
    """Where one of a model's files lies, once it is downloaded."""
    if Path(model).is_dir():
        if not (Path(model) / file).is_file():
            raise InputError(f"{model}: this model folder needs {file}")
        return Path(model) / file
    if model.count("/") != 1 or model.startswith((".", "/", "~")):
        raise InputError(
            f"model {model!r} is not a folder, a hub name such as timm/resnet18.a1_in1k, "
            "module:Name, resnet18 or resnet50"
        )
    hub = import_extra("huggingface_hub", "build")
    if isinstance(cached := _try(hub.try_to_load_from_cache, model, file), str):
        return Path(cached)
    return Path(_try(hub.hf_hub_download, model, file))


def read_config(model: str, file: str = "config.json") -> Json:
    """One of a model's JSON files."""
    path = locate(model, file)
    try:
        return dict(json.loads(path.read_text(encoding="utf-8-sig")))
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"{path}: cannot read it: {first_line(error)}") from error


def timm_input_size(inputs: Json, asked: Sequence[int] | str | None) -> Sequence[int]:
    """The (height, width) asked for; or from a `pretrained_cfg`, that of testing or of training."""
    if asked is not None and not isinstance(asked, str):
        return asked
    return ((asked is None and inputs.get("test_input_size")) or inputs["input_size"])[1:]


def _try(fetch: Callable[[str, str], str], model: str, file: str) -> str:
    try:
        with quiet("huggingface_hub.utils._http", "huggingface_hub.file_download"):  # its retries
            return fetch(model, file)
    except Exception as error:  # the hub's errors and its HTTP client's share no base class
        raise InputError(
            f"cannot download {model} ({first_line(error)[:120]}); check the name and the "
            f"connection, or give a folder with its {file} and weights"
        ) from error
