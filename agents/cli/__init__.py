"""The `jaxenv` command. This module imports nothing heavy, so that help comes at once."""

from __future__ import annotations

import difflib
import importlib
import logging
import os
import sys
from collections.abc import Sequence

import jaxenv

__all__ = ["main"]

# name: (module.function, what it does)
_COMMANDS = {
    "train": ("train.train", "train an agent, and score it on unseen data"),
    "evaluate": ("train.evaluate", "score a finished run again"),
    "build coding": ("coding.build", "make a coding dataset from a folder of photos"),
    "build coloring": ("coloring.build", "make a coloring dataset from images and labels"),
    "import coding": ("coding.import_", "convert the paper's folder layout, or your arrays"),
    "merge": ("coding.merge", "join coding datasets that were built in parts"),
    "inspect": ("inspect.inspect", "describe a dataset file"),
    "encode": ("encode.encode", "write HEVC files with an agent's QP for each CTU"),
    "compare": ("encode.compare", "measure the bits that an agent saves at equal accuracy"),
    "segment": ("coloring.segment", "label the instances in images with a trained agent"),
    "record": ("record.record", "record episodes of a Gymnasium environment"),
}
_HELP = f"""\
usage: jaxenv COMMAND [options]

Reinforcement-learning environments for image tasks, in JAX.

commands:
{chr(10).join(f"  {name:<16}{summary}" for name, (_, summary) in _COMMANDS.items())}

example: jaxenv train coding
For a command's options: jaxenv COMMAND --help"""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Returns 0, 2 for bad input, 1 for a failed run, or 128 + a signal."""
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    if arguments == ["--version"]:
        print(f"jaxenv {jaxenv.__version__}")
        return 0
    name = next((n for n in _COMMANDS if arguments[: len(n.split())] == n.split()), None)
    if name is None:
        if not arguments or {"-h", "--help"} & set(arguments):
            print(_HELP)
            return 0
        typed = " ".join(arguments[: 2 if arguments[0] in ("build", "import") else 1])
        (nearest,) = difflib.get_close_matches(typed, _COMMANDS, n=1, cutoff=0)
        return _fail(f"unknown command {typed!r}; did you mean {nearest!r}?", 2)
    try:
        return _run(name, arguments[len(name.split()) :])
    except KeyboardInterrupt:
        return _fail("interrupted; finished work is kept", 130)
    except BrokenPipeError:  # the reader, such as head, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _run(name: str, arguments: list[str]) -> int:
    import jax

    from agents.training import TrainingError
    from jaxenv.core.errors import InputError, first_line

    # When a checkpoint fails, asyncio logs each of its writes again; we report the fault once.
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)
    module, function = _COMMANDS[name][0].split(".")
    try:
        getattr(importlib.import_module(f"agents.cli.{module}"), function)(arguments)
    except InputError as error:
        return _fail(str(error), 2)
    except TrainingError as error:
        return _fail(str(error), error.exit_status)
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            return _fail(f"out of memory ({first_line(error)}); try a smaller batch", 1)
        raise
    except SystemExit as stop:  # the parser has printed help or a usage error
        return int(stop.code or 0)
    return 0


def _fail(message: str, status: int) -> int:
    print(f"jaxenv: {message}", file=sys.stderr)
    return status
