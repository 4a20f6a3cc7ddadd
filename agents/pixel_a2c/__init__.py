"""Coloring from rewards alone, with every pixel as an agent (Tuan et al., "ColorRL", 2021)."""

from agents.pixel_a2c.agent import PixelA2C

__all__ = ["PixelA2C"]
