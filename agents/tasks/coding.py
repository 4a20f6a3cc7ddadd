"""Semantic coding on a user's dataset, or with other settings than the named tasks'."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from agents.tasks.data import DataOptions, Splits
from jaxenv import coding
from jaxenv.coding import packaged
from jaxenv.core import InputError
from jaxenv.core.settings import among
from jaxenv.core.types import Json, PyTree
from jaxenv.io import datafile, figures
from jaxenv.suite import Evaluation, Task, coding_baselines
from jaxenv.suite.episodes import Entry, Episodes
from jaxenv.suite.scoring import ByReturns

_PICTURES_DRAWN = 4


@dataclass(frozen=True, kw_only=True)
class CodingOptions(DataOptions, coding.Settings):
    """Settings of the coding environment. Their defaults are the best that the data allows."""

    preset: Literal["default", "paper"] = "default"
    """paper is the paper's reward and observation, and DQN with its network and settings."""


def coding_task(name: str, values: Json) -> Task:
    """It is scored beside random play, the best constant QP and the optimum."""
    settings = among(values, coding.Settings)
    settings["preset"] = "paper" if values.get("preset") == "paper" else None
    splits = Splits(
        values,
        _groups,
        coding.load,
        lambda file: datafile.read_header(file, "coding").fingerprint,
        lambda name: packaged.named(name or _default_data(settings)),
    )

    def data(split: str, **settings: PyTree) -> coding.Params:
        params = coding.Params(splits[split].data, indices=splits[split].rows, **settings)
        if split == "train" and (file := values.get("test_data")) is not None:
            test = coding.Params(file, indices=[0], **settings)  # so that it fails before training
            test.check_like(params.describe(), "a policy for the training data")
            if test.distortion != params.distortion:
                raise InputError(
                    f"{file} pays for {test.distortion!r} distortion, but the training data for "
                    f"{params.distortion!r}; choose one that both have with --distortion"
                )
        return params

    def scorer(task: Task, entry: Entry, split: str) -> Evaluation:
        found, params = ByReturns(coding_baselines.exam)(task, entry, split), task.params(split)
        (_, constant, *_, best), notes = found.table, [*found.notes]
        if entry.folder:
            shown = np.unique(np.linspace(0, len(params) - 1, _PICTURES_DRAWN).astype(int))
            held, options = coding_baselines.episodes(params, shown)
            played = Episodes.of(coding, held, options).play(
                entry.agent, entry.weights[entry.shown]
            )
            maps: Json = {"agent's QP": played["actions"]}
            maps[f"{best} QP"] = coding_baselines.optimal(held, options)
            figure = coding.plot(splits.read(split, shown), np.arange(len(shown)), maps)
            figures.save(figure, entry.folder / "qp_maps.png")
        if "train" not in splits:
            notes.append("The constant QP was chosen on these pictures.")
        if found.score is not None:
            gap = f"the gap from the constant QP to the {best}"
            notes.append(f"The agent closed {found.score:.1%} of {gap}.")
        single = {"pictures": len(params), "constant_qp": int(constant.split()[-1])}
        return dataclasses.replace(
            found,
            title=found.title.replace("episodes", "pictures"),
            figures=single | {"gap_closed": found.score},
            notes=tuple(notes),
        )

    def origin() -> Json:
        return splits.origin() | {"preset": values.get("preset", "default")}

    return Task(name, coding, settings, data, scorer, origin=origin)


def _default_data(settings: Json) -> str:
    """CID22's tables; or the sample, for any setting that needs the paper's."""
    shown = [settings.get(name) is not None for name in ("cues_only", "features_only")]
    shown += [
        bool(settings.get(name)) for name in ("observe_sensitivity", "legacy_flags", "preset")
    ]
    is_open = not any(shown) and settings.get("distortion") in (None, "calibrated")
    return "cid22-train" if is_open or settings.get("cues_only") else "sample"


def _groups(data: coding.Dataset | str) -> Sequence[str]:
    if isinstance(data, str):
        return datafile.read_header(data, "coding").texts("sources")
    return data.sources
