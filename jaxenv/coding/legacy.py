"""Reading the folder layout of the paper's published code, and users' own arrays."""

from __future__ import annotations

import dataclasses
import inspect
import zipfile
from pathlib import Path

import numpy as np
from etils import epy

from jaxenv.coding.dataset import Dataset, concatenate
from jaxenv.coding.grid import CTU, MAX_QP, MIN_QP, PAPER_SIZE
from jaxenv.core.errors import InputError, check_choice, first_line, import_extra, naming
from jaxenv.io.files import PathLike, load_npy
from jaxenv.io.images import open_image
from jaxenv.io.workers import Progress, in_parallel

with epy.lazy_imports():  # stepping and training need no image library
    from PIL import Image

_QPS = range(MIN_QP, MAX_QP + 1)
_CTUS = (PAPER_SIZE // CTU) ** 2
_FILTERS = ("bicubic", "nearest")


def import_legacy(
    folder: PathLike, resample: str = "bicubic", *, progress: Progress | None = None
) -> Dataset:
    """Read a folder in the paper's layout. Picture `i` is position `i` of `class_index.npy`.

    Args:
        folder: holds `class_index.npy`, `large_resolution`, `imageNet_mask` and `imageNet_64`.
        resample: "bicubic", or "nearest" as Pillow resized before version 7.
        progress: called with the pictures done and their total.
    """
    check_choice("resample", resample, _FILTERS)
    method = Image.Resampling[resample.upper()]
    folder = Path(folder)
    ids = _read_ids(folder / "class_index.npy")
    for qp in _QPS:
        for path in (_rate_path(folder, qp), _mask_folder(folder, qp)):
            if not path.exists():
                raise InputError(f"QP {qp} is missing: there is no {path}")
    bpp = np.stack([_read_rates(_rate_path(folder, qp), ids) for qp in _QPS], axis=1)

    def read(path: Path) -> np.ndarray:
        with open_image(path) as image:
            return np.asarray(image.resize((PAPER_SIZE,) * 2, method).convert("L"))

    def picture(position: int) -> Dataset:
        name = f"{ids[position]:05d}"
        luma = read(folder / "large_resolution" / f"{name}.png")
        masks = np.stack([read(_mask_folder(folder, qp) / f"{ids[position]}.png") for qp in _QPS])
        return Dataset.from_arrays(luma[None], masks[None], bpp[position][None], names=[name])

    pictures = in_parallel(picture, range(len(ids)), progress)
    return concatenate(len(ids), pictures, {"made_by": "import_legacy", "resample": resample})


def import_arrays(path: PathLike) -> Dataset:
    """Read a `.npz` file whose arrays are named as the arguments of `Dataset.from_arrays`."""
    if not zipfile.is_zipfile(path):
        raise InputError(f"{path}: neither a folder nor a whole .npz file")
    try:
        with np.load(path, allow_pickle=False) as archive:
            arrays = dict(archive)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise InputError(f"{path}: cannot read it: {first_line(error)}") from error
    with naming(path):
        for name in arrays:
            check_choice("array", name, inspect.signature(Dataset.from_arrays).parameters)
        for name in ("luma", "masks", "bpp"):
            if name not in arrays:
                raise InputError(f"it has no array named {name!r}")
        dataset = Dataset.from_arrays(**{k: v if v.ndim else v.item() for k, v in arrays.items()})
    return dataclasses.replace(dataset, provenance={"made_by": "arrays", "file": Path(path).name})


def _rate_path(folder: Path, qp: int) -> Path:
    return folder / "imageNet_64" / "imageNet_info" / f"imageNet_QP{qp}_bpp.mat"


def _mask_folder(folder: Path, qp: int) -> Path:
    return folder / "imageNet_mask" / f"CAM_{qp}"


def _read_ids(path: Path) -> np.ndarray:
    ids = load_npy(path).ravel()
    if not ids.size or ids.dtype.kind not in "iuf" or not ((ids >= 1) & (ids % 1 == 0)).all():
        raise InputError(f"{path}: must hold image ids, which are whole numbers from 1")
    return ids.astype(np.int64)


def _read_rates(path: Path, ids: np.ndarray) -> np.ndarray:
    """float (len(ids), 81) from a MATLAB file of any version."""
    h5py, matlab = import_extra("h5py", "legacy"), import_extra("scipy.io.matlab", "legacy")
    try:
        if h5py.is_hdf5(path):
            with h5py.File(path) as file:
                table = np.asarray(file["bpp"]).T
        else:
            table = matlab.loadmat(path, variable_names=["bpp"])["bpp"]
    except KeyError as error:
        raise InputError(f"{path}: it has no variable named 'bpp'") from error
    except (OSError, ValueError, TypeError, IndexError, matlab.MatReadError) as error:
        raise InputError(f"{path}: cannot read it: {first_line(error)}") from error
    if table.ndim != 2 or table.shape[1] != _CTUS or len(table) < ids.max():
        raise InputError(
            f"{path}: bpp must have {_CTUS} columns and at least {ids.max()} rows, "
            f"but its shape is {table.shape}"
        )
    rows = table[ids - 1]
    if rows.dtype.kind not in "iuf" or not (np.isfinite(rows) & (rows >= 0)).all():
        raise InputError(f"{path}: bpp holds values that are negative, NaN or infinite")
    return rows
