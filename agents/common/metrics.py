"""What an update reports."""

from __future__ import annotations

from typing import NamedTuple

from jax.typing import ArrayLike


class Mean(NamedTuple):
    """A metric as a sum and a count, so that it averages rightly over updates and devices."""

    total: ArrayLike
    count: ArrayLike = 1.0  # type: ignore[assignment]


Metrics = dict[str, Mean]
