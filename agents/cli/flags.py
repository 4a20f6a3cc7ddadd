"""The flags of `jaxenv train`, which depend on the environment and the agent."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import tomllib
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple

import tyro

from agents import runs
from agents.store.folder import RunFolder
from agents.tasks import default_task, is_ours, own
from agents.tasks.base import DatasetTask, Task
from agents.tasks.control import JaxTask
from agents.training import Learner, config
from agents.training.cluster import Launch
from agents.training.learner import field_names
from jaxenv.core.errors import InputError, check_choice, check_positive, check_seed, first_line
from jaxenv.core.imports import find
from jaxenv.core.settings import fallbacks, filled, unresolved
from jaxenv.core.types import Json, PyTree

_DESCRIPTION = """\
Train an agent on ENV, then score it on unseen data. ENV is a standard task from jaxenv list; or
coding, coloring, world-model, model:RUN, gymnax:NAME, gym:NAME, or your own as module:Name.
coding is Coding-v0, unless you give data or a setting of the task.
The flags below are those of {env} with --agent {agent}. Their defaults are what this command
would use, on this machine and with its data. {env} takes {agents}.

Example: jaxenv train CodingBudget-v0 --agent ppo -o runs/first"""


# As a primitive, or the parser would read the annotations of an environment that is a dataclass.
_AS_IT_IS = tyro.constructors.PrimitiveConstructorSpec(1, "", list, lambda _: True, lambda _: [""])
_Opaque = Annotated[object, tyro.conf.Suppress, _AS_IT_IS]
_HIDDEN = {"setting": False}
_STANDARD_CODING = "Coding-v0"


@dataclass(frozen=True, kw_only=True)
class RunOptions:
    """Settings of the run itself."""

    agent: str | None = None
    """Which agent to train, or your own as module:Name."""
    network: str | None = None
    """Your own network, as module:Name."""
    optimizer: str | None = None
    """Your own optimizer, as module:name; optax:lion, say."""
    init_from: str | None = None
    """Start from this run's policy, with its settings as the defaults; or from the shipped one."""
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
    sweep: tuple[str, ...] = ()
    """Settings to cross with the seeds in that vmap, as in learning_rate=1e-3,3e-4."""
    data_memory: float | None = None
    """Gigabytes that the data may take on each device; larger data trains in parts."""
    checkpoint_seconds: float = 300
    """The time between checkpoints."""
    tensorboard: bool = False
    """Also write metrics for TensorBoard."""
    profile: bool = False
    """Write a trace of one chunk of training, for Perfetto or XProf."""
    compile_cache: Path | None = None
    """Where to keep compiled programs between runs; by default in your cache folder."""
    coordinator: str | None = None
    """HOST:PORT of process 0, for several hosts. Cloud TPU, SLURM and Open MPI 4 need no flags."""
    num_processes: int | None = None
    """How many processes train together."""
    process_id: int | None = None
    """This process's number, from 0."""
    local_device_ids: tuple[int, ...] | None = None
    """This process's GPUs; by default the scheduler's binding, or an even share of its node's."""

    def __post_init__(self) -> None:
        check_positive(seeds=self.seeds)
        check_seed(self.seed, self.seeds)
        if self.resume and self.output is None:
            raise InputError("--resume needs the run folder: add -o DIR")

    @property
    def swept(self) -> dict[str, list[float]]:
        """`sweep` as `fit` takes it."""
        values: dict[str, list[float]] = {}
        for entry in self.sweep:
            name, _, listed = entry.partition("=")
            if (name := name.strip().replace("-", "_")) in values:
                raise InputError(f"--sweep names {name} twice")
            try:
                words = listed.split(",")
                values[name] = [int(w) if w.strip().isdecimal() else float(w) for w in words]
            except ValueError as error:
                raise InputError(f"--sweep takes name=number,number, not {entry!r}") from error
        return values

    def own_flags(self, *parts: str) -> list[str]:
        """The flags of those parts that name a user's code, which a folder alone never runs."""
        given = {f"--{part}": getattr(self, part) for part in parts}
        return [word for k, v in given.items() if v and ":" in v for word in (k, v)]


class Parsed(NamedTuple):
    """The flags of one command."""

    options: RunOptions
    task: Task
    learner: Learner
    init: runs.Run | None


def device_flags(arguments: list[str]) -> tuple[Launch, int | None]:
    """The arguments of `joined`, and the size of any population. Reading them touches no device."""
    early = _peek(_as_flags(_read_toml(_peek(arguments).config)) + arguments)
    if early.resume and early.output and RunFolder(early.output).exists():
        early.population = RunFolder(early.output).config()["settings"].get("population")
    return Launch(*(getattr(early, name) for name in Launch._fields)), early.population


def parse(arguments: list[str]) -> Parsed:
    """Flags win over the TOML file, which wins over a stored run's settings and the defaults."""
    if arguments[:1] in (["-h"], ["--help"]):
        arguments = ["coding", *arguments]
    if not arguments or arguments[0].startswith("-"):
        raise InputError("name the environment first, as in: jaxenv train coding")
    task, flags = _task(arguments[0]), arguments[1:]
    from_file = _read_toml(_peek(flags).config)
    flags = _as_flags(from_file) + flags
    early, options = _peek(flags), RunOptions()
    if task.name == "coding" and _means_the_standard(task, flags, early):
        task = default_task(_STANDARD_CODING)
    resumed, init = _stored_runs(task, early)
    if resumed:
        task, sweep = runs.task_of(resumed), resumed.config["sweep"]
        swept = tuple(f"{name}={','.join(map(str, values))}" for name, values in sweep.items())
        options = RunOptions(seed=resumed.seeds.start, seeds=len(resumed.seeds), sweep=swept)
    earlier = (
        init and not resumed and init.config["environment"] == task.name and runs.task_of(init)
    )
    if earlier:
        task = _without_data(earlier, task)
    # The task's settings come first, because the default agent depends on them.
    (task,) = _parse([task], flags, return_unknown_args=True, add_help=False)
    learners, stored = task.learners(), resumed or init
    name = early.agent or (stored.config["agent"] if stored else next(iter(learners)))
    if ":" not in name:
        check_choice(f"agent for {task.name}:", name, learners)
    learner = own.learner(name, learners.values()) if ":" in name else learners[name]
    if stored and type(stored.agent) is type(learner):
        kept = stored.config["settings"]
        learner = config.with_settings(learner, kept if resumed else config.without_sizes(kept))
    configs = [dataclasses.replace(options, agent=name), task, learner]
    known = [setting for each in configs for setting in config.settings(each)]
    for setting in sorted(_named_in(flags) - {*known}):
        if takers := [k for k, each in learners.items() if setting in config.settings(each)]:
            raise InputError(
                f"--{setting.replace('_', '-')} is not a flag of {name}; add --agent {takers[0]}"
            )
    for setting in from_file:
        check_choice(f"setting in {early.config}:", setting, known)
    spelled = [f"--{no}{setting.replace('_', '-')}" for setting in known for no in ("", "no-")]
    for flag in flags:
        if flag.startswith("--") and flag != "--help":
            check_choice("flag", flag.partition("=")[0].replace("_", "-"), spelled)
    description = _DESCRIPTION.format(env=task.name, agent=name, agents=", ".join(learners))
    if {"-h", "--help"} & set(flags):
        configs = _as_resolved(configs, flags)
    options, task, learner = _parse(configs, flags, description=description)
    if resumed:
        _check_defaults_kept(resumed, config.settings(task), flags)
    if earlier:
        task = task.starting_from(earlier)
    task = filled(task, {name: values[0] for name, values in options.swept.items()})
    parts = {"network": options.network, "optimizer": options.optimizer}
    for part, named in parts.items():
        if named and part not in field_names(learner):
            raise InputError(f"--agent {name} takes no --{part}")
    learner = dataclasses.replace(learner, **{k: find(v) for k, v in parts.items() if v})
    return Parsed(options, task, learner, init)


def _means_the_standard(task: Task, flags: list[str], early: argparse.Namespace) -> bool:
    """Whether `train coding` is left as it is by its flags, or goes on with such a run."""
    if early.resume and early.output and RunFolder(early.output).exists():
        return RunFolder(early.output).config()["environment"] == _STANDARD_CODING
    named = _named_in([*flags, *(f"--{swept.strip()}" for swept in early.sweep or ())])
    return not (early.init_from or "-h" in flags or named & {"help", *config.settings(task)})


def _check_defaults_kept(resumed: runs.Run, settings: Json, flags: list[str]) -> None:
    """A stored None cannot be compared with a value once the task has resolved it."""
    stored = resumed.config["task"]
    for name in _named_in(flags) & settings.keys() - {"data", "test_data"}:
        if stored.get(name) is None and settings[name] is not None:
            raise InputError(
                f"{resumed.label} holds another run: {name} was None and is now {settings[name]}"
            )


def _as_resolved(configs: list[PyTree], flags: list[str]) -> list[PyTree]:
    """The settings that this command would train with, as far as its data can be read."""
    options, task, learner = _parse(configs, [f for f in flags if f not in ("-h", "--help")])
    with contextlib.suppress(InputError):
        learner = learner.resolved(task.training_params())
        task = task.anchored()
    return [options, task, learner]


def _task(name: str) -> Task:
    if is_ours(name) or ":" not in name:
        return default_task(name)
    return JaxTask.of(name, own.environment(name))


def _stored_runs(task: Task, early: argparse.Namespace) -> tuple[runs.Run | None, runs.Run | None]:
    """The run to resume, and the one to start from."""
    parts = {"network": early.network, "agent": early.agent if ":" in (early.agent or "") else None}
    resumed = init = None
    if early.resume and early.output and RunFolder(early.output).exists():
        stored = RunFolder(early.output).config()
        if stored["task"] is None:
            raise InputError(f"cannot resume {early.output}: fit made it, so call fit again")
        if stored["environment"] != (task.anchored() if ":" in task.name else task).name:
            raise InputError(f"cannot resume {early.output}: it trained on {stored['environment']}")
        resumed = runs.load(early.output, env=task.name, **parts)
    if early.init_from == "shipped" and not RunFolder("shipped").exists():
        init = runs.shipped(task.family)
    elif early.init_from:
        init = runs.in_family(runs.load(early.init_from, env=task.name, **parts))
    return resumed, init


def _without_data(stored: Task, fresh: Task) -> Task:
    """An earlier run's task, which shapes what its policy observes, on this run's own data."""
    if not isinstance(stored, DatasetTask):
        return stored
    plain = [field.name for field in dataclasses.fields(DatasetTask)]
    plain += [field.name for field in dataclasses.fields(stored) if "flag" in field.metadata]
    return dataclasses.replace(stored, **{name: getattr(fresh, name) for name in plain})


def _parse(configs: list[PyTree], flags: list[str], **options: PyTree) -> list[PyTree]:
    """Copies of frozen configs, updated from one flat list of flags."""
    whole = (filled(each, fallbacks(each)) for each in configs)  # for the parser's types
    shown = dict(zip(("run", "task", "agent"), map(_flags_of, whole), strict=False))
    fields = [
        (
            name,
            Annotated[type(each), tyro.conf.arg(name="")],
            dataclasses.field(default_factory=lambda each=each: each),  # type: ignore[misc]
        )
        for name, each in shown.items()
    ]
    parsed = tyro.cli(
        dataclasses.make_dataclass("Flags", fields),
        args=flags,
        prog="jaxenv train ENV",
        config=(tyro.conf.SuppressFixed,),
        **options,
    )
    found = parsed[0] if isinstance(parsed, tuple) else parsed
    updated = []
    for old, new in zip(configs, (getattr(found, name) for name in shown), strict=True):
        still_open = set(unresolved(old)) - _named_in(flags)
        values = {k: v for k, v in config.settings(new).items() if k not in still_open}
        updated.append(dataclasses.replace(old, **values))
    return updated


def _named_in(flags: list[str]) -> set[str]:
    """The settings that some flags give."""
    names = (flag.partition("=")[0][2:].replace("-", "_") for flag in flags if flag[:2] == "--")
    return {name.removeprefix("no_") for name in names}


def _flags_of(settings: PyTree) -> PyTree:
    """A copy of a config, of a subclass that hides from the parser whatever is not a flag."""
    fields = [field for field in dataclasses.fields(settings) if field.init]
    hidden = [
        (field.name, _Opaque, dataclasses.field(default=None, metadata=_HIDDEN))
        for field in fields
        if not field.metadata.get("setting", True) or not field.metadata.get("flag", True)
    ]
    kind = type(settings)
    shown = dataclasses.make_dataclass(
        kind.__name__, hidden, bases=(kind,), frozen=True, kw_only=True
    )
    shown.__doc__ = kind.__doc__
    return shown(**{field.name: getattr(settings, field.name) for field in fields})


def _peek(flags: list[str]) -> argparse.Namespace:
    """The few flags that decide what the others are."""
    parser = argparse.ArgumentParser("jaxenv train ENV", add_help=False, allow_abbrev=False)
    parser.add_argument("--agent")
    parser.add_argument("--network")
    parser.add_argument("--init-from", "--init_from")
    parser.add_argument("--local-device-ids", "--local_device_ids", type=int, nargs="*")
    parser.add_argument("--config", type=Path)
    parser.add_argument("-o", "--output", type=Path)
    parser.add_argument("--resume", action=argparse.BooleanOptionalAction)
    parser.add_argument("--sweep", nargs="*")
    parser.add_argument("--population", type=int)
    parser.add_argument("--coordinator", dest="coordinator_address")
    parser.add_argument("--num-processes", "--num_processes", type=int)
    parser.add_argument("--process-id", "--process_id", type=int)
    return parser.parse_known_args(flags)[0]


def _read_toml(path: Path | None) -> Json:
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
    flat: Json = {}
    for key, entry in document.items():
        for name, value in entry.items() if isinstance(entry, dict) else [(key, entry)]:
            if flat.setdefault(name.replace("-", "_"), value) != value:
                raise InputError(f"{path}: {name} is set twice")
    return flat


def _as_flags(settings: Json) -> list[str]:
    def word(value: object) -> str:
        return str(int(value) if isinstance(value, float) and value.is_integer() else value)

    flags = []
    for name, value in settings.items():
        flag = name.replace("_", "-")
        if isinstance(value, bool):
            flags.append(f"--{flag}" if value else f"--no-{flag}")
        else:
            flags += [f"--{flag}", *map(word, value if isinstance(value, list) else [value])]
    return flags
