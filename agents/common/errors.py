"""Why training stops early."""

from __future__ import annotations

import signal


class TrainingError(RuntimeError):
    """Training stopped early. The message says why, and what was kept."""

    exit_status = 1


class StoppedError(TrainingError):
    """A signal ended training, after a checkpoint."""

    def __init__(self, number: int, steps: int) -> None:
        super().__init__(f"stopped by {signal.Signals(number).name} after {steps:,} steps")
        self.exit_status = 128 + number
