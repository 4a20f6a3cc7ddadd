"""Fail if a name, argument or default in the last release's API reference has broken."""

import re
import subprocess
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from io import BytesIO

import griffe

RELEASE = "caba3bd"
# A base class that was never public may go, as long as its members stay.
ALLOWED = (griffe.BreakageKind.CLASS_REMOVED_BASE,)
NEVER_CALLED = ("agents.runs.Run.__init__",)  # its arguments were private; `load` makes one
CORRECTED = ("segment(min_pixels): Parameter default was changed",)  # to the run's own value


def loaded(folder: str) -> griffe.ModulesCollection:
    """Both packages as they lie in a folder, read without importing them."""
    loader = griffe.GriffeLoader(search_paths=[folder], allow_inspection=False)
    for package in ("jaxenv", "agents"):
        loader.load(package, try_relative_path=False)
    loader.resolve_aliases(external=False)
    return loader.modules_collection


def git(*arguments: str) -> bytes:
    """A command's output."""
    return subprocess.run(["git", *arguments], check=True, stdout=subprocess.PIPE).stdout


def breaks(old: griffe.ModulesCollection, new: griffe.ModulesCollection) -> Iterator[str]:
    """Each break, in a line."""
    for module in re.findall(r"^::: (\S+)", git("show", f"{RELEASE}:docs/api.md").decode(), re.M):
        if not set(old[module].exports or ()) <= set(new[module].exports or ()):
            yield f"{module}.__all__ has lost a name"
        # Only what the module exports is promised, not the modules inside it.
        before = griffe.Module(module)
        before.members = {name: old[module].members[name] for name in old[module].exports or ()}
        for breakage in griffe.find_breaking_changes(before, new[module]):
            if breakage.kind not in ALLOWED and breakage.obj.path not in NEVER_CALLED:
                line = re.sub(r"\x1b\[\d+m", "", breakage.explain(griffe.ExplanationStyle.ONE_LINE))
                if not any(known in line for known in CORRECTED):
                    yield line


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as release:
        with tarfile.open(fileobj=BytesIO(git("archive", RELEASE, "jaxenv", "agents"))) as archive:
            archive.extractall(release, filter="data")
        found = sorted(set(breaks(loaded(release), loaded("."))))
    print("\n".join(found) or f"The public surface of {RELEASE} is whole")
    sys.exit(bool(found))
