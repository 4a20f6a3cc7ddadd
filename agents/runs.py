"""Run folders: what `jaxenv train` leaves, and how to open it again."""

from __future__ import annotations

import dataclasses
import functools
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import jax

import jaxenv
from agents.tasks import default_task
from agents.tasks.base import Report, Task
from agents.training.curves import learning_curves
from agents.training.storage import load_policies, read_metrics
from jaxenv.core import InputError, datafile, figures
from jaxenv.core.errors import check_choice, first_line
from jaxenv.core.files import PathLike, write_text

__all__ = ["Run", "load"]

FORMAT_VERSION = 1
Config = TypeVar("Config")


@dataclass(frozen=True, repr=False)
class Run:
    """A run folder. Get one from `load`.

    Attributes:
        folder: where it is.
        agent: the learner, with the settings that it was trained with.
        seeds: the seeds that were trained together.
    """

    folder: Path
    agent: Any
    seeds: range
    _task: Any
    _agent_name: str
    _fingerprint: str | None
    _devices: int

    def __repr__(self) -> str:
        return f"Run({str(self.folder)!r}, {self._agent_name} on {self._task.name})"

    @functools.cached_property
    def policies(self) -> list[Any]:
        """The trained policy of each seed, as host arrays."""
        if not (self.folder / "policy").is_dir():
            raise InputError(
                f"{self.folder} has no policy yet; finish it with: "
                f"jaxenv train {self._task.name} -o {self.folder} --resume"
            )
        stacked = load_policies(self.folder / "policy")
        return [jax.tree.map(lambda leaf, i=i: leaf[i], stacked) for i in range(len(self.seeds))]

    @property
    def policy(self) -> Any:
        """The first seed's policy, for `agent.act`."""
        return self.policies[0]

    @property
    def metrics(self) -> list[dict[str, Any]]:
        """The rows of `metrics.jsonl`."""
        return read_metrics(self.folder / "metrics.jsonl")


def load(folder: PathLike) -> Run:
    """Open a run folder. Its training data need not be at hand."""
    path = Path(folder) / "config.json"
    try:
        config = json.loads(path.read_text(encoding="utf-8-sig"))
    except (FileNotFoundError, NotADirectoryError) as error:
        raise InputError(f"{folder}: not a run folder; it has no config.json") from error
    except (OSError, ValueError) as error:
        raise InputError(f"{path}: cannot read it: {first_line(error)}") from error
    with datafile.blamed(path):
        datafile.check_version(config["format_version"], FORMAT_VERSION)
        task = _with_settings(default_task(config["environment"]), config["task"])
        agent = _with_settings(task.learners()[config["agent"]], config["settings"])
        return Run(
            Path(folder),
            agent,
            range(config["seed"], config["seed"] + config["seeds"]),
            task,
            config["agent"],
            config["data_fingerprint"],
            config["devices"],
        )


def opened(run: Run | PathLike, environment: str) -> Run:
    """A run, or its folder, that must be a finished one on `environment`."""
    run = run if isinstance(run, Run) else load(run)
    if run._task.name != environment:
        raise InputError(f"{run.folder} was trained on {run._task.name}, not on {environment}")
    _ = run.policies  # fails now, before any long work, if there is none
    return run


def plan(folder: Path, task: Task, agent_name: str, agent: Any, seeds: range) -> Run:
    """A run that is not on disk yet."""
    task = task.anchored()
    return Run(folder, agent, seeds, task, agent_name, task.fingerprint(), jax.device_count())


def write_config(run: Run) -> None:
    """Store every setting, so that the run outlives any change of defaults."""
    config = _config(run) | {"format_version": FORMAT_VERSION, "jaxenv": jaxenv.__version__}
    write_text(run.folder / "config.json", json.dumps(config, indent=2) + "\n")


def check_same(stored: Run, wanted: Run) -> None:
    """Refuse to resume with anything changed, but for where the same data now lies."""
    before, after = (
        {k: v for k, v in (c | c["task"] | c["settings"]).items() if not isinstance(v, dict)}
        for c in (_config(stored), _config(wanted))
    )
    changes = [
        f"{name} was {before.get(name)} and is now {value}"
        for name, value in after.items()
        if name != "data" and before.get(name) != value
    ]
    if changes:
        raise InputError(f"cannot resume {stored.folder}: {'; '.join(changes)}")


def evaluate(run: Run, pictures: bool, **paths: str) -> Report:
    """Score the run on unseen data; `paths` replace `data` or `test_data`."""
    for name in paths:
        if not hasattr(run._task, name):
            raise InputError(f"{run._task.name} takes no --{name.replace('_', '-')}")
    task = dataclasses.replace(run._task, **paths)
    if task.fingerprint() != run._fingerprint:
        raise InputError(f"{task.data} is not the data that {run.folder} was trained on")
    report = task.evaluate(run.agent, run.policies, run.folder if pictures else None)
    test_data = getattr(task, "test_data", None)
    if test_data and dataclasses.replace(task, data=test_data).fingerprint() == run._fingerprint:
        return report._replace(title=report.title.replace("unseen", "training"))
    return report


def write_summary(run: Run, report: Report) -> None:
    """Leave `summary.json` and the learning curve."""
    rows = run.metrics
    summary = {
        "format_version": FORMAT_VERSION,
        "steps": rows[-1]["step"],
        "seconds": rows[-1]["seconds"],
        "scores": report.table,
    }
    write_text(run.folder / "summary.json", json.dumps(summary | report.figures, indent=2) + "\n")
    figures.save(learning_curves(rows), run.folder / "learning_curve.png")


def settings(config: Any) -> dict[str, Any]:
    """The fields of a task or learner that are flags."""
    fields = [field for field in dataclasses.fields(config) if field.metadata.get("setting", True)]
    return {field.name: getattr(config, field.name) for field in fields}


def _with_settings(config: Config, values: dict[str, Any]) -> Config:
    for name in values:
        check_choice("setting", name, settings(config))
    values = {k: tuple(v) if isinstance(v, list) else v for k, v in values.items()}
    return dataclasses.replace(config, **values)  # type: ignore[type-var]


def _config(run: Run) -> dict[str, Any]:
    return {
        "environment": run._task.name,
        "agent": run._agent_name,
        "seed": run.seeds.start,
        "seeds": len(run.seeds),
        "devices": run._devices,
        "data_fingerprint": run._fingerprint,
        "task": settings(run._task),
        "settings": settings(run.agent),
    }
