"""Labeling whole images with a trained coloring agent, and measuring the objects."""

from agents.measurements import measure
from agents.segmentation.segmenter import segment

__all__ = ["measure", "segment"]
