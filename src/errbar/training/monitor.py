"""Callbacks, progress and early stopping, for every training run of one fit."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, cast

import numpy as np

from errbar.core.data import Data
from errbar.core.network import Network, Objective
from errbar.core.posterior import Samples
from errbar.likelihoods.base import Likelihood
from errbar.training.selection import VALIDATION_BATCH_SIZE
from errbar.utils.arrays import Array

PROGRESS_UPDATE_COUNT = 200
MIN_EARLY_STOPPING_EPOCHS, EARLY_STOPPING_FRACTION = 5, 0.2


class EpochReport(NamedTuple):
    """The argument of a training callback. Losses are per row, for standardized targets.

    Attributes:
        run: The 0-based index of the run. Each member, chain, warm start or tuning fit is one run.
        epoch: The number of epochs that the run has completed.
        epoch_count: The planned length of the run.
        loss: The mean negative log-likelihood, or negative bound, since the previous report.
        validation_loss: The negative log-likelihood of `validation_data`; None if not measured.
    """

    run: int
    epoch: float
    epoch_count: float
    loss: float
    validation_loss: float | None


Callback = Callable[[EpochReport], object]


class _MonitoredObjective(Objective, Protocol):
    """The objective of a module, which also describes its rows."""

    likelihood: Likelihood
    row_count: int


@dataclass
class Monitor:
    """The observers of one fit.

    Attributes:
        callbacks: Functions that receive each `EpochReport`, and return True to end the run.
        show_progress: Receives a run's index, completed epochs and planned epochs; None for no bar.
        validation: The rows that select each optimizer's best epoch; None by default.
        early_stopping_epochs: The epochs without a lower validation loss after which a run ends.
            Default None: a fifth of the run, and at least 5.
        run_count: The number of runs so far.
    """

    callbacks: Sequence[Callback] = ()
    show_progress: Callable[[int, float, float], None] | None = None
    validation: Data | None = None
    early_stopping_epochs: int | None = None
    run_count: int = 0


_monitor: ContextVar[Monitor | None] = ContextVar("monitor", default=None)


@contextmanager
def use_monitor(monitor: Monitor) -> Iterator[None]:
    """Report the runs inside the block to `monitor`. They must run on the calling thread."""
    token = _monitor.set(monitor)
    try:
        yield
    finally:
        _monitor.reset(token)


def get_validation_data() -> Data | None:
    """Return the validation rows of the active monitor, or None."""
    monitor = _monitor.get()
    return monitor.validation if monitor else None


class RunReporter:
    """Reports one run of `epoch_count` epochs on `row_count` rows to the active monitor, if any."""

    def __init__(self, epoch_count: float, row_count: int) -> None:
        self.monitor = _monitor.get() or Monitor()
        self.epoch_count, self.row_count = epoch_count, row_count
        self._index = self.monitor.run_count
        self.monitor.run_count += 1

    @classmethod
    def from_objective(cls, objective: Objective, step_count: int) -> "RunReporter":
        """Create the reporter of `step_count` steps on `objective`."""
        row_count = cast(_MonitoredObjective, objective).row_count if _monitor.get() else 1
        return cls(step_count / objective.batches_per_epoch, row_count)

    def report_progress(self, epoch: float) -> None:
        """Advance the progress bar to `epoch`."""
        if self.monitor.show_progress:
            self.monitor.show_progress(self._index, epoch, self.epoch_count)

    def report_epoch(
        self, epoch: float, log_likelihood: float, validation_loss: float | None = None
    ) -> bool:
        """Report the `log_likelihood` of all rows; return whether a callback requests a stop."""
        self.report_progress(epoch)
        loss = -float(log_likelihood) / self.row_count
        report = EpochReport(self._index, float(epoch), self.epoch_count, loss, validation_loss)
        results = [callback(report) for callback in self.monitor.callbacks]
        return any(result is True or result is np.True_ for result in results)


class MonitoredRun:
    """Runs an optimizer's loop, reports each interval of its history, and stops it early.

    Args:
        network: The network that is trained.
        objective: The initial objective.
        interval_stops: The step at which each interval ends, ascending; the last ends the run.
        get_log_likelihood: Returns a completed interval's mean log-likelihood or bound, by index.
        results: The arrays that the loop trains in place. The first is the theta that validation
            rows score. At the end of the run all are restored to their best interval.
        early_stopping: Whether to use the monitor's validation rows. Default True.

    Attributes:
        current_step: The number of completed steps.
        is_stopped: Whether a callback or early stopping has ended the run.
        best_likelihood: The objective's likelihood in the best interval; None without validation.
    """

    def __init__(
        self,
        network: Network,
        objective: Objective,
        interval_stops: np.ndarray,
        get_log_likelihood: Callable[[int], float],
        results: Sequence[Array],
        early_stopping: bool = True,
    ) -> None:
        self._network, self._results = network, results
        self._interval_stops, self._get_log_likelihood = interval_stops, get_log_likelihood
        self._reporter = RunReporter.from_objective(objective, int(interval_stops[-1]))
        self._validation = self._reporter.monitor.validation if early_stopping else None
        self._validation_losses: list[float] = []
        self._best_results: list[Array] = []
        self._best_epoch, self._best_loss = 0.0, math.inf
        self.current_step, self.is_stopped = 0, False
        self.best_likelihood: Likelihood | None = None

    def run_until(
        self, step: int, objective: Objective, loop: Callable[..., None], *state: Any
    ) -> None:
        """Run `loop` on `objective` and `state` up to `step`, unless the run is stopped first."""
        for stop in self._list_stops(step):
            if self.is_stopped:
                return
            objective.run(loop, self.current_step, stop, *state)
            self.current_step = stop
            self._reporter.report_progress(stop / objective.batches_per_epoch)
            if stop in self._interval_stops:
                self._end_interval(cast(_MonitoredObjective, objective))

    def trim_history(self, history: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Return the completed intervals of `history`, with any "validation_loss"."""
        count = np.searchsorted(self._interval_stops, self.current_step, "right")
        trimmed = {key: values[:count] for key, values in history.items()}
        if self._validation_losses:
            trimmed["validation_loss"] = np.nan_to_num(self._validation_losses)
        return trimmed

    def _list_stops(self, step: int) -> list[int]:
        """Return the steps after `current_step`, up to `step`, at which something is reported."""
        monitor, stops = self._reporter.monitor, {step}
        if monitor.callbacks or self._validation is not None:
            stops.update(self._interval_stops.tolist())
        if monitor.show_progress:
            updates = np.linspace(0, self._interval_stops[-1], PROGRESS_UPDATE_COUNT + 1)
            stops.update(updates.astype(int).tolist())
        return sorted(stop for stop in stops if self.current_step < stop <= step)

    def _end_interval(self, objective: _MonitoredObjective) -> None:
        epoch, loss = self.current_step / objective.batches_per_epoch, None
        if self._validation is not None:
            checkpoint = Samples(self._network, objective.likelihood, self._results[0][None])
            loss = compute_validation_loss(checkpoint, self._validation)
            self._validation_losses.append(loss)
            if loss < self._best_loss:
                self._best_epoch, self._best_loss = epoch, loss
                self._best_results = [self._network.asarray(array) for array in self._results]
                self.best_likelihood = objective.likelihood
            max_epochs = self._reporter.monitor.early_stopping_epochs or max(
                EARLY_STOPPING_FRACTION * self._reporter.epoch_count, MIN_EARLY_STOPPING_EPOCHS
            )
            self.is_stopped = epoch - self._best_epoch >= max_epochs
        index = int(np.searchsorted(self._interval_stops, self.current_step))
        self.is_stopped |= self._reporter.report_epoch(epoch, self._get_log_likelihood(index), loss)
        if self.is_stopped or self.current_step == self._interval_stops[-1]:
            for array, best in zip(self._results, self._best_results, strict=False):
                array[...] = best


def compute_validation_loss(samples: Samples, data: Data) -> float:
    """Return the weighted mean negative log-likelihood of `data` under `samples`."""
    total, count = 0.0, 1e-30
    for x, y, weight in data.iter_batches(VALIDATION_BATCH_SIZE):
        total -= float((samples.compute_log_density(x, y) * weight).sum())
        count += float(weight.sum())
    return total / count
