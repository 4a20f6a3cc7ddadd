"""The `jaxenv` command. This module imports nothing heavy, so that help comes at once."""

from __future__ import annotations

import contextlib
import gc
import importlib
import io
import logging
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import FrameType

import jaxenv

__all__ = ["main"]

# name: (module.function, what it does)
_COMMANDS = {
    "list": ("train.list_", "list the standard tasks"),
    "train": ("train.train", "train an agent, and score it on unseen data"),
    "evaluate": ("train.evaluate", "score a finished run again"),
    "build coding": ("coding.build", "make a coding dataset from a folder of photos"),
    "build coloring": ("coloring.build", "make a coloring dataset from images and labels"),
    "import coding": ("coding.import_", "convert the paper's folder layout, or your arrays"),
    "merge": ("coding.merge", "join coding datasets that were built in parts"),
    "inspect": ("inspect.inspect", "describe a dataset file or a run folder"),
    "report": ("inspect.report", "compare runs in a table and a figure"),
    "encode": ("encode.encode", "write HEVC or HEIC files with the QPs that a model needs"),
    "decode": ("encode.decode", "turn such files into PNGs of the original size"),
    "compare": ("compare.compare", "measure the bits that an agent saves at equal accuracy"),
    "segment": ("coloring.segment", "label the instances in images: nuclei, or what a run learned"),
    "score": ("coloring.score", "score any tool's instance labels against the true ones"),
    "record": ("record.record", "record episodes of a Gymnasium environment"),
}
_DESCRIPTION = """Reinforcement-learning environments for image tasks, in JAX.

Example: jaxenv train coding. For a command's options: jaxenv COMMAND --help"""
_LESS_MEMORY = {
    "train": "; try a smaller batch or --data-memory",
    "segment": "; try a smaller --tile",
    **dict.fromkeys(("build coding", "encode", "decode", "compare"), "; try fewer --workers"),
}
_OBJECTS_BETWEEN_COLLECTIONS = 20_000  # at Python's 700, collecting slows importing and tracing


def main(arguments: Sequence[str] | None = None) -> int:
    """Run a command. Returns 0, 2 for bad input, 1 for a failed run, or 128 + a signal."""
    if arguments is not None:
        return _main(list(arguments), is_ours=False)
    sys.unraisablehook = _unless_left_over  # the process is ours
    if isinstance(sys.stdout, io.TextIOWrapper):  # for file names that are not UTF-8
        sys.stdout.reconfigure(errors="backslashreplace")
    gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
    for name in ("asyncio", "absl"):  # their threads repeat a failed checkpoint, some of them late
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.CRITICAL)
    return _main(sys.argv[1:], is_ours=True)


class _Terminated(BaseException):
    """SIGTERM, where no training loop is there to write a checkpoint."""


def _main(arguments: list[str], is_ours: bool) -> int:
    if arguments == ["--version"]:
        print(f"jaxenv {jaxenv.__version__}")
        return 0
    try:
        name = _chosen(arguments)
        with _stopping_on_signals(is_ours), _short_warnings():
            return _run(name, arguments[len(name.split()) :], is_ours)
    except SystemExit as stop:  # the parser has printed help or a usage error
        return int(stop.code or 0)
    except _Terminated:
        return _stopped(signal.SIGTERM)
    except KeyboardInterrupt:
        return _stopped(signal.SIGINT)
    except BrokenPipeError:  # the reader, such as head, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141


def _chosen(arguments: list[str]) -> str:
    """The command's name. Its flags are parsed later, as they need its module."""
    import tyro  # the benchmarks use this package's tables without it

    def itself(name: str) -> Callable[[], str]:
        return lambda: name

    app = tyro.extras.SubcommandApp()
    for name, (_, summary) in _COMMANDS.items():
        app.command(name=name, help=summary)(itself(name))
    typed = " ".join(arguments[: 2 if arguments[:1] in (["build"], ["import"]) else 1])
    is_help = typed not in _COMMANDS and (not arguments or {"-h", "--help"} & set(arguments))
    return app.cli(prog="jaxenv", description=_DESCRIPTION, args=["--help" if is_help else typed])


def _run(name: str, arguments: list[str], is_ours: bool) -> int:
    module, function = _COMMANDS[name][0].split(".")

    import jax

    from agents.cli.cache import keep_programs
    from agents.training import TrainingError
    from jaxenv.core import platform
    from jaxenv.core.errors import InputError, first_line

    if is_ours:
        keep_programs()
    if is_ours and name in ("build coding", "encode", "compare"):
        platform.share_gpu()
    try:
        getattr(importlib.import_module(f"agents.cli.{module}"), function)(arguments)
    except InputError as error:
        return _fail(str(error), 2)
    except TrainingError as error:
        return _fail(str(error), error.exit_status)
    except (MemoryError, jax.errors.JaxRuntimeError) as error:
        if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
            return _fail(f"out of memory ({first_line(error)}){_LESS_MEMORY.get(name, '')}", 1)
        raise
    return 0


@contextlib.contextmanager
def _stopping_on_signals(is_ours: bool) -> Iterator[None]:
    def stop(number: int, frame: FrameType | None) -> None:
        if is_ours and frame and frame.f_globals.get("__name__", "").startswith("jax."):
            # An interrupted compiler works on, and crashes once an exception frees its input.
            os._exit(_stopped(number))
        raise _Terminated if number == signal.SIGTERM else KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()
    numbers = [signal.SIGINT, signal.SIGTERM] if is_main else []
    heeded = [number for number in numbers if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, stop) for number in heeded}
    try:
        yield
    except ImportError as error:  # a compiled module wraps whatever interrupts its import
        if isinstance(error.__cause__, _Terminated | KeyboardInterrupt):
            raise error.__cause__ from None
        raise
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)


def _stopped(number: int) -> int:
    cause = "interrupted" if number == signal.SIGINT else "stopped by SIGTERM"
    sys.stdout.flush()
    return _fail(f"{cause}; finished work is kept", 128 + number)


@contextlib.contextmanager
def _short_warnings() -> Iterator[None]:
    """The library's advice as one line each, without the place in our source."""
    usual, here = warnings.showwarning, Path(__file__).parents[1]
    ours, said = (here, Path(jaxenv.__file__).parent), set()

    def show(message: Warning | str, category: type[Warning], filename: str, *rest: object) -> None:
        if not any(map(Path(filename).is_relative_to, ours)):
            usual(message, category, filename, *rest)  # type: ignore[arg-type]
        elif str(message) not in said:
            said.add(str(message))
            print(f"jaxenv: {message}", file=sys.stderr, flush=True)

    with warnings.catch_warnings():
        warnings.filterwarnings("always", module="jaxenv.core.errors")
        # The parser says this of any agent that subclasses a bare `Agent`. No flag has those types.
        warnings.filterwarnings("ignore", "Could not resolve type parameter", module="tyro")
        warnings.showwarning = show  # type: ignore[assignment]
        yield


def _unless_left_over(fault: sys.UnraisableHookArgs) -> None:
    """After one write of a checkpoint fails, each of the others finds Orbax's event loop closed."""
    if isinstance(fault.exc_value, _Terminated):  # raised where Python ignores it
        os._exit(_stopped(signal.SIGTERM))
    if fault.object is not None or str(fault.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(fault)


def _fail(message: str, status: int) -> int:
    print(f"jaxenv: {message}", file=sys.stderr, flush=True)
    return status
