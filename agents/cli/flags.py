"""The flags of `jaxenv train`, which depend on the environment and the agent."""

from __future__ import annotations

import argparse
import contextlib
import dataclasses
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, NamedTuple, get_type_hints

import tyro

from agents import runs
from agents.store import config
from agents.store.folder import RunFolder
from agents.tasks import family_of, is_ours, options_for, own, task_for
from agents.tasks.data import DataOptions
from agents.tasks.learners import learners
from agents.training import Learner
from agents.training.cluster import Launch
from agents.training.learner import field_names
from jaxenv.core import EnvParams
from jaxenv.core.errors import InputError, check_choice, check_positive, check_seed, first_line
from jaxenv.core.imports import find, instance
from jaxenv.core.settings import among, fallbacks, filled, unresolved
from jaxenv.core.types import Json, PyTree, checked_env
from jaxenv.suite import Task, registry

_DESCRIPTION = """\
Train an agent on ENV, then score it on unseen data. ENV is a standard task from jaxenv list; or
coding, coloring, world-model, model:RUN, gymnax:NAME, gym:NAME, or your own as module:Name, or
module:Name-v0 for a task that it registers. coding is Coding-v0, unless you change its data or
one of its settings.
The flags below are those of {env} with --agent {agent}. Their defaults are what this command
would use, on this machine and with its data. {env} takes {agents}.

Example: jaxenv train CodingBudget-v0 --agent ppo -o runs/first"""


# As a primitive, or the parser would read the annotations of an environment that is a dataclass.
_AS_IT_IS = tyro.constructors.PrimitiveConstructorSpec(1, "", list, lambda _: True, lambda _: [""])
_Opaque = Annotated[object, tyro.conf.Suppress, _AS_IT_IS]
_HIDDEN = {"setting": False}
_STANDARD_CODING = "Coding-v0"
_HELP = {"-h", "--help"}
_OPEN = tyro.conf.arg(help_behavior_hint="(default: it follows from the data and the other flags)")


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
        return _swept(self.sweep)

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
    validates: bool


def device_flags(arguments: list[str]) -> tuple[Launch, int | None]:
    """The arguments of `joined`, and the size of any population. Reading them touches no device."""
    early = _peek(_as_flags(_read_toml(_peek(arguments).config)) + arguments)
    if early.resume and early.output and RunFolder(early.output).exists():
        early.population = RunFolder(early.output).config()["settings"].get("population")
    return Launch(*(getattr(early, name) for name in Launch._fields)), early.population


def parse(arguments: list[str]) -> Parsed:
    """Flags win over the TOML file, which wins over a stored run's settings and the defaults."""
    if _HELP & set(arguments[:1]):
        arguments = ["coding", *arguments]
    if not arguments or arguments[0].startswith("-"):
        raise InputError("name the environment first, as in: jaxenv train coding")
    name, from_file = own.registered(arguments[0]), _read_toml(_peek(arguments).config)
    flags = [flag for flag in _as_flags(from_file) + arguments[1:] if flag not in _HELP]
    early, defaults = _peek(flags), options_for(name)
    resumed, init = _stored_runs(name, early)

    # The task's flags come first, because the agents and their flags depend on them.
    (chosen,), rest = _parse([defaults], flags, return_unknown_args=True, add_help=False)
    swept = {key: values[0] for key, values in _swept(early.sweep or ()).items()}
    first = (
        {} if resumed else among(swept, type(defaults))
    )  # a drawn price gives way to a swept one
    task = _task(name, defaults, first | chosen, resumed, init)
    earlier, offered = resumed or init, learners(task)
    with contextlib.suppress(InputError):  # training says what is wrong with the data
        offered = offered if early.agent or earlier else learners(task, task.params)
    agent = early.agent or (earlier.config["agent"] if earlier else next(iter(offered)))
    if ":" not in agent:
        check_choice(f"agent for {task.name}:", agent, offered)
    learner = own.learner(agent, offered.values()) if ":" in agent else offered[agent]
    if earlier and type(earlier.agent) is type(learner):
        kept = earlier.config["settings"]
        learner = config.with_settings(learner, kept if resumed else config.without_sizes(kept))
    options = RunOptions(agent=agent)
    if resumed:
        sweep = [f"{k}={','.join(map(str, v))}" for k, v in resumed.config["sweep"].items()]
        seeds = {"seed": resumed.seeds.start, "seeds": len(resumed.seeds)}
        options = RunOptions(agent=agent, sweep=tuple(sweep), **seeds)  # type: ignore[arg-type]

    _check_names(flags, from_file, early.config, [options, defaults, learner], offered)
    if _HELP & set(arguments):
        _show_help(task, [options, dataclasses.replace(defaults, **chosen), learner], rest, offered)
    (for_run, for_learner), _ = _parse([options, learner], rest)
    options = dataclasses.replace(options, **for_run)
    for part in ("network", "optimizer"):
        if getattr(options, part) and part not in field_names(learner):
            raise InputError(f"--agent {agent} takes no --{part}")
        for_learner |= {part: find(named)} if (named := getattr(options, part)) else {}
    _check_sweep(task, learner, swept)
    validates = bool(resumed.config["validation"]) if resumed else isinstance(defaults, DataOptions)
    validates &= bool(resumed or not task.summary)
    return Parsed(options, task, dataclasses.replace(learner, **for_learner), init, validates)


def _stored_runs(name: str, early: argparse.Namespace) -> tuple[runs.Run | None, runs.Run | None]:
    """The run to resume, and the one to start from."""
    parts = {"network": early.network, "agent": early.agent if ":" in (early.agent or "") else None}
    resumed = init = None
    if early.resume and early.output and RunFolder(early.output).exists():
        stored = RunFolder(early.output).config()["environment"]
        typed = task_for(name, {}).name if name.startswith("model:") else name
        if stored != typed and (stored, typed) != (_STANDARD_CODING, "coding"):
            raise InputError(f"cannot resume {early.output}: it trained on {stored}")
        resumed = runs.load(early.output, env=name, **parts)
    if early.init_from == "shipped" and not RunFolder("shipped").exists():
        init = runs.shipped(family_of(name))
    elif early.init_from:
        init = runs.load(early.init_from, env=name, **parts)
    return resumed, init


def _task(
    name: str, defaults: PyTree, chosen: Json, resumed: runs.Run | None, init: runs.Run | None
) -> Task:
    """The task of a stored run, or else of the defaults, with what the flags have `chosen`."""
    if resumed and (resumed.config["environment"] == name or not chosen):
        stored = runs.values_of(resumed)
        for share in {"test_fraction", "validation_fraction"} & chosen.keys() - stored.keys():
            if chosen.pop(share) != getattr(defaults, share):
                raise InputError(f"fit was given the data of {resumed.label}, so it has no {share}")
        return (
            task_for(name, stored | chosen, *_own_parts(name)) if chosen else runs.task_of(resumed)
        )
    values = config.settings(defaults)
    if init and not resumed and family_of(init.config["environment"]) == name:
        # Its settings shape what its policy observes. Its data, and the room for that, are its own.
        earlier = runs.values_of(init)
        own_data = {*vars(DataOptions()), "max_instances"}
        own_data |= {"max_steps"} if earlier.get("max_steps") == earlier.get("steps") else set()
        values |= {k: earlier[k] for k in values.keys() & earlier.keys() - own_data}
        if name == "coloring":
            from agents.tasks.coloring import fine_tuning

            return task_for(name, fine_tuning(values | chosen, earlier))
    task = task_for(name, values | chosen, *_own_parts(name))
    if name == "coding" and among(values | chosen, DataOptions) == vars(DataOptions()):
        standard = registry.named(_STANDARD_CODING)
        is_untouched = values | chosen == config.settings(defaults)
        if is_untouched or task.params().describe() == standard.params().describe():
            return standard
    if resumed:
        raise InputError(f"cannot resume {resumed.label}: it trained on {_STANDARD_CODING}")
    return task


def _own_parts(name: str) -> list[PyTree]:
    return [] if is_ours(name) or ":" not in name else [checked_env(instance(name))]


def _check_names(
    flags: list[str],
    from_file: Json,
    file: Path,
    configs: list[PyTree],
    offered: dict[str, Learner],
) -> None:
    known = [setting for each in configs for setting in config.settings(each)]
    for setting in sorted(_named_in(flags) - {*known}):
        if takers := [k for k, each in offered.items() if setting in config.settings(each)]:
            flag, agent = setting.replace("_", "-"), configs[0].agent
            raise InputError(f"--{flag} is not a flag of {agent}; add --agent {takers[0]}")
    for setting in from_file:
        check_choice(f"setting in {file}:", setting, known)
    spelled = [f"--{no}{setting.replace('_', '-')}" for setting in known for no in ("", "no-")]
    for flag in flags:
        if flag.startswith("--"):
            check_choice("flag", flag.partition("=")[0].replace("_", "-"), spelled)


def _check_sweep(task: Task, learner: Learner, swept: Json) -> None:
    names = [name for name in swept if name not in field_names(learner)]
    if task.summary and names and not hasattr(learner, "task_score"):
        params = task.params()
        if isinstance(params, EnvParams) and names[0] in params.weight_names:
            raise InputError(f"{task.name} fixes its {names[0]}; sweep that from Python")


def _show_help(
    task: Task, configs: list[PyTree], flags: list[str], offered: dict[str, Learner]
) -> None:
    """With the settings that this command would train with, as far as its data can be read."""
    options, chosen, learner = configs
    learner = dataclasses.replace(learner, **_parse([options, learner], flags)[0][1])
    with contextlib.suppress(InputError):
        learner = learner.resolved(params := task.params())
        described = among(params.describe(), type(chosen)) if isinstance(params, EnvParams) else {}
        if described.get("cues_only"):  # giving any of these would change another default
            del described["features_only"]
        if described.get("weight_range"):
            del described["distortion_weight"]
        shown = ("distortion", "weight_range", "size", *unresolved(chosen))
        chosen = dataclasses.replace(chosen, **{k: v for k, v in described.items() if k in shown})
    text = _DESCRIPTION.format(env=task.name, agent=options.agent, agents=", ".join(offered))
    _parse([options, chosen, learner], ["--help"], description=text)


def _parse(
    configs: list[PyTree], flags: list[str], **options: PyTree
) -> tuple[list[Json], list[str]]:
    """For each frozen config, the values that the flags give; and the flags that are left."""
    fields = [
        (
            f"part_{k}",
            Annotated[type(each), tyro.conf.arg(name="")],
            dataclasses.field(default_factory=lambda each=each: each),  # type: ignore[misc]
        )
        for k, each in enumerate(map(_flags_of, configs))
    ]
    parsed = tyro.cli(
        dataclasses.make_dataclass("Flags", fields),
        args=flags,
        prog="jaxenv train ENV",
        config=(tyro.conf.SuppressFixed,),
        **options,
    )
    (found, rest), named = parsed if isinstance(parsed, tuple) else (parsed, []), _named_in(flags)
    parts = map(config.settings, vars(found).values())
    return [{k: v for k, v in part.items() if k in named} for part in parts], rest


def _swept(entries: Sequence[str]) -> dict[str, list[float]]:
    values: dict[str, list[float]] = {}
    for entry in entries:
        name, _, listed = entry.partition("=")
        if (name := name.strip().replace("-", "_")) in values:
            raise InputError(f"--sweep names {name} twice")
        try:
            words = listed.split(",")
            values[name] = [
                int(word) if word.strip().isdecimal() else float(word) for word in words
            ]
        except ValueError as error:
            raise InputError(f"--sweep takes name=number,number, not {entry!r}") from error
    return values


def _named_in(flags: list[str]) -> set[str]:
    """The settings that some flags give."""
    names = (flag.partition("=")[0][2:].replace("-", "_") for flag in flags if flag[:2] == "--")
    short = {"output"} if any(flag[:2] == "-o" for flag in flags) else set()
    return short | {name.removeprefix("no_") for name in names}


def _flags_of(settings: PyTree) -> PyTree:
    """A copy of a config, of a subclass that hides from the parser whatever is not a flag."""
    fields, kind = [field for field in dataclasses.fields(settings) if field.init], type(settings)
    hidden: PyTree = [
        (field.name, _Opaque, dataclasses.field(default=None, metadata=_HIDDEN))
        for field in fields
        if not field.metadata.get("setting", True)
    ]
    if open_ := unresolved(settings):  # the parser needs values of the right types
        types, settings = get_type_hints(kind), filled(settings, fallbacks(settings))
        hidden += [(k, Annotated[types[k], _OPEN], getattr(settings, k)) for k in open_]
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
