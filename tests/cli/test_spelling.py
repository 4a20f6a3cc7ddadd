"""Help and mistyped flags are answered before anything heavy is imported."""

import subprocess
import sys

import pytest

from agents.cli import flags, spelling
from agents.tasks import default_task
from agents.training import config

SCRIPT = "import sys, agents.cli; agents.cli.main(sys.argv[1:]); print('numpy' in sys.modules)"


@pytest.mark.parametrize(
    ("typed", "said"),
    [
        ("--help", "usage: jaxenv"),
        ("train coding --sedd 1", "did you mean '--seed'?"),
        ("train gymnax:CartPole-v1 --total_step=9", "did you mean '--total-steps'?"),
        ("encode a.png -o b --qualty 3", "did you mean '--quality'?"),
        ("build coloring a -o b --xyzzyqqqqq", "--help lists them"),
    ],
)
def test_nothing_heavy_is_imported(typed, said):
    command = [sys.executable, "-c", SCRIPT, *typed.split()]
    printed = subprocess.check_output(command, text=True, stderr=subprocess.STDOUT)
    assert said in printed and printed.endswith("False\n")


@pytest.mark.parametrize(
    "name",
    ["Coding-v0", "coding", "coloring", "world-model", "gymnax:CartPole-v1", "gym:CartPole-v1"],
)
def test_every_real_flag_passes(name):
    task = default_task(name)
    hidden = {k for k, field in task.__dataclass_fields__.items() if "flag" in field.metadata}
    configs = flags.RunOptions(), task, *task.learners().values()
    real = {setting for each in configs for setting in config.settings(each)} - hidden
    assert len(real) > 20 and not real - spelling.known_flags("train", "train")


def test_a_users_agent_and_odd_file_names_pass():
    assert spelling.mistake("train", "train", ["coding", "--agent=my:A", "--own", "1"]) is None
    assert spelling.mistake("inspect", "inspect", ["--", "--odd"]) is None
    assert spelling.mistake("inspect", "inspect", ["--odd"])
