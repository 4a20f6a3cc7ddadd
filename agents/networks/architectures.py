"""The choice among the built-in networks for discrete and continuous actions."""

from typing import Literal

Architecture = Literal["small", "paper"]
