"""The flags of `jaxenv train`, which depend on the environment and the agent."""

from __future__ import annotations

import argparse
import dataclasses
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import tyro

from agents import runs
from agents.tasks import default_task
from agents.tasks.base import Task
from jaxenv.core.errors import InputError, check_choice, check_positive, check_seed, first_line

_DESCRIPTION = """\
Train an agent on ENV, then score it on unseen data. ENV is coding, coloring, world-model,
model:RUN, gymnax:NAME or gym:NAME. The flags below are those of {env} with --agent {agent};
{env} takes {agents}.

Example: jaxenv train coding --total-steps 200000 -o runs/first"""


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """Settings of the run itself."""

    agent: str | None = None
    """Which agent to train."""
    output: Annotated[Path | None, tyro.conf.arg(aliases=["-o"])] = None
    """The run folder; by default a new one under runs/."""
    config: Path | None = None
    """A TOML file of flags, such as total_steps = 1000. Flags on the command line win."""
    resume: bool = False
    """Go on from the run folder's last checkpoint, with its settings; start if there is none."""
    seed: int = 0
    """The first seed."""
    seeds: int = 1
    """How many agents to train in one vmap."""
    checkpoint_seconds: float = 300
    """The time between checkpoints."""
    tensorboard: bool = False
    """Also write metrics for TensorBoard."""
    profile: bool = False
    """Write a trace of one chunk of training, for Perfetto or XProf."""
    compile_cache: Path | None = None
    """A folder in which to keep compiled programs between runs."""
    coordinator: str | None = None
    """HOST:PORT of process 0, for several hosts. Cloud TPU and SLURM need no flags."""
    num_processes: int | None = None
    """How many processes train together."""
    process_id: int | None = None
    """This process's number, from 0."""

    def __post_init__(self) -> None:
        check_positive(seeds=self.seeds)
        check_seed(self.seed, self.seeds)
        if self.resume and self.output is None:
            raise InputError("--resume needs the run folder: add -o DIR")


def cluster_flags(arguments: list[str]) -> tuple[str | None, int | None, int | None]:
    """The coordinator, the number of processes and this one's. Reading them touches no device."""
    early = _peek(_as_flags(_read_toml(_peek(arguments).config)) + arguments)
    return early.coordinator, early.num_processes, early.process_id


def parse(arguments: list[str]) -> tuple[RunOptions, Task, Any]:
    """Flags win over the TOML file, which wins over a resumed run's settings and the defaults."""
    if arguments[:1] in (["-h"], ["--help"]):
        arguments = ["coding", *arguments]
    if not arguments or arguments[0].startswith("-"):
        raise InputError("name the environment first, as in: jaxenv train coding")
    task, flags = default_task(arguments[0]), arguments[1:]
    from_file = _read_toml(_peek(flags).config)
    flags = _as_flags(from_file) + flags
    early, options, stored = _peek(flags), RunOptions(), None
    if early.resume and early.output and (early.output / "config.json").exists():
        stored = runs.load(early.output)
        if stored._task.name != task.anchored_name:
            raise InputError(f"cannot resume {early.output}: it trained on {stored._task.name}")
        task = stored._task
        options = RunOptions(
            agent=stored._agent_name, seed=stored.seeds.start, seeds=len(stored.seeds)
        )
    # The task's settings come first, because the agents' defaults depend on them.
    (task,) = _parse([task], flags, return_unknown_args=True, add_help=False)
    learners = task.learners()
    name = (options.agent or next(iter(learners))) if early.agent is None else early.agent
    check_choice(f"agent for {task.name}:", name, learners)
    learner = stored.agent if stored and name == stored._agent_name else learners[name]
    configs = [dataclasses.replace(options, agent=name), task, learner]
    known = [setting for config in configs for setting in runs.settings(config)]
    for setting in from_file:
        check_choice(f"setting in {early.config}:", setting, known)
    spelled = [f"--{no}{setting.replace('_', '-')}" for setting in known for no in ("", "no-")]
    for flag in flags:
        if flag.startswith("--") and flag != "--help":
            check_choice("flag", flag.partition("=")[0].replace("_", "-"), spelled)
    description = _DESCRIPTION.format(env=task.name, agent=name, agents=", ".join(learners))
    options, task, learner = _parse(configs, flags, description=description)
    if hasattr(learner, "env"):  # the task's own flags may have changed its environment
        learner = dataclasses.replace(learner, env=task.learners()[name].env)
    return options, task, learner


def _parse(configs: list[Any], flags: list[str], **options: Any) -> list[Any]:
    """Copies of frozen configs, updated from one flat list of flags."""
    groups = dict(zip(("run", "task", "agent")[: len(configs)], configs, strict=True))
    fields = [
        (
            name,
            Annotated[type(config), tyro.conf.arg(name="")],
            dataclasses.field(default_factory=lambda config=config: config),  # type: ignore[misc]
        )
        for name, config in groups.items()
    ]
    parsed = tyro.cli(
        dataclasses.make_dataclass("Flags", fields),
        args=flags,
        prog="jaxenv train ENV",
        config=(tyro.conf.SuppressFixed,),
        **options,
    )
    parsed = parsed[0] if isinstance(parsed, tuple) else parsed
    return [getattr(parsed, name) for name in groups]


def _peek(flags: list[str]) -> argparse.Namespace:
    """The few flags that decide what the others are."""
    parser = argparse.ArgumentParser("jaxenv train ENV", add_help=False, allow_abbrev=False)
    parser.add_argument("--agent")
    parser.add_argument("--config", type=Path)
    parser.add_argument("-o", "--output", type=Path)
    parser.add_argument("--resume", action=argparse.BooleanOptionalAction)
    parser.add_argument("--coordinator")
    parser.add_argument("--num-processes", "--num_processes", type=int)
    parser.add_argument("--process-id", "--process_id", type=int)
    return parser.parse_known_args(flags)[0]


def _read_toml(path: Path | None) -> dict[str, Any]:
    """Settings by name. Tables only group them, and dashes stand for underscores."""
    if path is None:
        return {}
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 text, which TOML must be") from error
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path}: not valid TOML: {first_line(error)}") from error
    flat: dict[str, Any] = {}
    for key, entry in document.items():
        for name, value in entry.items() if isinstance(entry, dict) else [(key, entry)]:
            if flat.setdefault(name.replace("-", "_"), value) != value:
                raise InputError(f"{path}: {name} is set twice")
    return flat


def _as_flags(settings: dict[str, Any]) -> list[str]:
    def word(value: Any) -> str:
        return str(int(value) if isinstance(value, float) and value.is_integer() else value)

    flags = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            flags += [f"--{flag}", *map(word, value if isinstance(value, list) else [value])]
    return flags
