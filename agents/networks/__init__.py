"""The Flax networks that the agents share."""

from agents.networks.conv import Conv

__all__ = ["Conv"]
