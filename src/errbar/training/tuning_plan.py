"""How often, and on how many rows, MAP training tunes its prior and noise."""

from dataclasses import replace
from typing import NamedTuple

from errbar.training.marginal_likelihood import EvidenceTuner
from errbar.training.schedules import estimate_step_seconds

MIN_ROUND_COUNT, MAX_ROUND_COUNT = 3, 12
MAX_ROW_COUNT = 4096
DEEP_TIME_FRACTION = 0.2
"""The fraction of a deep network's training time that all passes for the curvature may take."""
DEEP_ROW_COST = 5.0
"""The cost of one row's curvature in a deep network, relative to its gradient."""
DEEP_MIN_ROW_COUNT, DEEP_TARGET_ROW_COUNT = 64, 512
ACCELERATED_EIGH_COST = 10.0
"""An accelerator speeds up an eigendecomposition this many times less than a gradient."""


class TuningPlan(NamedTuple):
    """The tuning of one run.

    Attributes:
        round_count: The number of rounds during training.
        row_count: The rows of each round; for a deep network also of the pass after training.
    """

    round_count: int
    row_count: int


def limit_tuning_cost(tuner: EvidenceTuner) -> EvidenceTuner:
    """Return `tuner`, with one backward pass for each row if its network is deep."""
    return replace(tuner, direction_count=1) if tuner.network.is_deep else tuner


def plan_tuning(tuner: EvidenceTuner, row_count: int, training_seconds: float) -> TuningPlan:
    """Plan the tuning of a run on `row_count` rows, whose steps take `training_seconds`.

    Tuning gets a third of that time, but at least 3 rounds; for a deep network strictly a fifth.
    """
    network, direction_count = tuner.network, min(tuner.likelihood.output_count, 16)
    eigh_cost = sum(b.row_count**3 + b.column_count**3 for b in network.blocks if b.kind == "dense")
    eigh_seconds = 2e-10 * eigh_cost * (ACCELERATED_EIGH_COST if network.is_accelerated else 1)
    fixed_seconds = 5e-4 + eigh_seconds * (tuner.structure == "kron")
    if network.is_deep:
        budget = DEEP_TIME_FRACTION * training_seconds
        row_seconds = DEEP_ROW_COST * estimate_step_seconds(network, 256) / 256

        def count_rounds(rows: int) -> int:
            return int(budget / (fixed_seconds + rows * row_seconds)) - 1

        count = min(max(count_rounds(DEEP_TARGET_ROW_COUNT), MIN_ROUND_COUNT), MAX_ROUND_COUNT)
        count = max(min(count, count_rounds(DEEP_MIN_ROW_COUNT)), 0)
        affordable = int((budget / (count + 1) - fixed_seconds) / row_seconds)
        row_count = min(max(affordable, DEEP_MIN_ROW_COUNT), MAX_ROW_COUNT, row_count)
    else:
        row_count = MAX_ROW_COUNT if row_count > 2 * MAX_ROW_COUNT else row_count
        seconds = fixed_seconds + (1 + direction_count) * estimate_step_seconds(network, row_count)
        count = min(max(int(training_seconds / 3 / seconds), MIN_ROUND_COUNT), MAX_ROUND_COUNT)
    tunes_noise = tuner.tunes_noise or tuner.likelihood.has_input_dependent_noise
    return TuningPlan(count if tunes_noise or not tuner.fixed_prior else 0, row_count)
