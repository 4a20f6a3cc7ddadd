"""Train and test splits that keep related examples on one side."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from jaxenv.core.errors import InputError


def split_indices(
    groups: Sequence[str] | np.ndarray, test_fraction: float, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Positions of the training and test examples, drawing whole groups for the test side."""
    if not 0 < test_fraction < 1:
        raise InputError(f"test_fraction must be between 0 and 1, not {test_fraction}")
    distinct, group_of = np.unique(np.asarray(groups), return_inverse=True)
    if len(distinct) < 2:
        raise InputError("cannot split a dataset with one source picture; give test data apart")
    count = int(np.clip(round(test_fraction * len(distinct)), 1, len(distinct) - 1))
    # RandomState's stream is frozen, so a stored run finds the same split with any NumPy.
    is_test = np.random.RandomState(seed).permutation(len(distinct))[group_of] < count
    return np.flatnonzero(~is_test), np.flatnonzero(is_test)
