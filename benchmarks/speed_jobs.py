"""The training jobs that speed.py runs in errbar and in each peer."""

from typing import NamedTuple

import numpy as np

LEARNING_RATE = 3e-3
DROPOUT_RATE = 0.05
RENYI_ALPHA = 0.5
RENYI_SAMPLE_COUNT = 10
INITIAL_LOG_STD = -5.0


class Job(NamedTuple):
    """Adam on a ReLU network with learned Gaussian noise and a standard normal prior."""

    method: str
    hidden: tuple[int, ...]
    batch_size: int
    epochs: int
    x: np.ndarray
    y: np.ndarray
    x_test: np.ndarray

    @property
    def widths(self) -> tuple[int, ...]:
        return (self.x.shape[1], *self.hidden, 1)

    @property
    def step_count(self) -> int:
        return self.epochs * len(self.x) // self.batch_size


class Timing(NamedTuple):
    """CPU seconds per step and for a process's first fit, and the predicted test means."""

    step_seconds: float
    fit_seconds: float
    predictions: np.ndarray
