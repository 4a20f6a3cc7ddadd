"""Help is quick, and a mistyped flag gets the nearest one."""

import subprocess
import sys

import pytest


def test_help_imports_nothing_heavy():
    script = "import sys, agents.cli; agents.cli.main(['--help']); print('numpy' in sys.modules)"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert "usage: jaxenv" in printed and printed.endswith("False\n")


@pytest.mark.parametrize(
    ("typed", "nearest"),
    [
        ("train coding --sedd 1", "--seed"),
        ("train gymnax:CartPole-v1 --total_step=9", "--total-steps"),
        ("encode a.png -o b --qualty 3", "--quality"),
    ],
)
def test_a_mistyped_flag(typed, nearest, cli):
    assert nearest in cli(*typed.split(), status=2)
