"""Finding a mistyped flag without importing a command, and with it JAX.

A flag is an argument of a command's function, or for `train` a field with a docstring. So the
names are read from the source. The command's own parser still judges each flag that passes here.
"""

from __future__ import annotations

import ast
import difflib
import re
from collections.abc import Sequence
from pathlib import Path

import jaxenv

_SETTING = re.compile(r'^    (\w+): .*\n(?: {8}.*\n| {4}[)\]].*\n)*    """', re.MULTILINE)
_OWN_CODE = re.compile(r"(?:--[\w-]+=)?(?!gym:|gymnax:|model:)[\w.]+:[\w.]+")


def known_flags(module: str, function: str) -> set[str]:
    """The names that a command may take, with underscores. For `train`, of any task or agent."""
    here = Path(__file__).parent
    if function == "train":
        files = [*here.parent.rglob("*.py"), *Path(jaxenv.__file__).parent.rglob("*.py")]
        return {name for file in files for name in _SETTING.findall(file.read_text("utf-8"))}
    source = ast.parse((here / f"{module}.py").read_text("utf-8"))
    found = next(n for n in source.body if isinstance(n, ast.FunctionDef) and n.name == function)
    return {argument.arg for argument in found.args.args}


def mistake(module: str, function: str, arguments: Sequence[str]) -> str | None:
    """What to say of the first flag that the command cannot have, if there is one."""
    if function == "train" and any(map(_OWN_CODE.fullmatch, arguments)):
        return None  # a user's agent has flags of its own
    names = known_flags(module, function) | {"help"}
    flags = [f"--{no}{name.replace('_', '-')}" for name in sorted(names) for no in ("", "no-")]
    for word in arguments[: [*arguments, "--"].index("--")]:
        flag = word.partition("=")[0].replace("_", "-")
        if flag.startswith("--") and flag not in flags:
            nearest = difflib.get_close_matches(flag, flags, n=1)
            hint = f"did you mean {nearest[0]!r}?" if nearest else "--help lists them"
            return f"unknown flag {flag!r}; {hint}"
    return None
