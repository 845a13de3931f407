"""Default run lengths, batch sizes and learning rates.

Run lengths come from a cost model, never from a timer, so they are the same on every machine.
"""

import math
from typing import NamedTuple

from errbar.core.network import Network, Objective

MIN_STEP_COUNT = 1500
MIN_EPOCHS, MAX_EPOCHS = 3, 6000


class TrainingPlan(NamedTuple):
    """The batch size and the length of a run."""

    batch_size: int
    epochs: int

    def count_steps(self, objective: Objective) -> int:
        """Return the step count on `objective`, whose data loader may set its own batch size."""
        return int(self.epochs * objective.batches_per_epoch)


def get_default_batch_size(row_count: int) -> int:
    """Return 32 up to 2,000 rows, doubled for each fourfold of `row_count`, and at most 256."""
    doublings = math.ceil(math.log(max(row_count / 2000, 1), 4))
    return 32 * 2 ** min(doublings, 3)


def get_default_learning_rate(network: Network) -> float:
    """Return Adam's peak rate: 0.01, or 0.003 if `network` is pretrained; at most 0.1/√fan-in."""
    fan_in = max(block.column_count for block in network.blocks)
    return min(0.003 if network.pretrained else 0.01, 0.1 / math.sqrt(fan_in))


def limit_sample_count(network: Network, sample_count: int) -> int:
    """Limit `sample_count` to the copies of `network` that fit in 512 MiB, or to 8 if more."""
    return min(sample_count, max(2**27 // network.weight_count, 8))


def estimate_step_seconds(network: Network, batch_size: int) -> float:
    """Estimate the single-core time of one gradient and Adam step on `batch_size` rows."""
    # With few inputs, the activations and the loss cost more than the multiplications.
    unit_count = sum(block.row_count for block in network.blocks if block.kind == "dense")
    row_cost = max(network.multiplications_per_row, 10 * unit_count, 150)
    return network.step_overhead_seconds + 5.5e-11 * (
        row_cost * batch_size + 8 * network.weight_count
    )


def compute_time_budget(network: Network, row_count: int, effort: float = 1.0) -> float:
    """Return the seconds for a run: `effort` × 0.2 × (`row_count` / 400)^(2/3).

    The budget covers at least the backend's overhead for 4,000 steps per unit of `effort`, up to 5.
    """
    seconds = effort * 0.2 * (row_count / 400) ** (2 / 3)
    return max(seconds, min(effort, 5) * 4000 * network.step_overhead_seconds)


def plan_training(
    network: Network, row_count: int, epochs: int | None, batch_size: int | None, effort: float = 1
) -> TrainingPlan:
    """Choose `epochs` and `batch_size` where they are None.

    Args:
        network: The network to train.
        row_count: The number of training rows.
        epochs: The number of epochs, or None to derive it from the time budget.
        batch_size: The batch size, or None for `get_default_batch_size(row_count)`.
        effort: Multiplies the time budget. Default 1. A method passes less when a step costs
            several gradients or when it makes several runs.
    """
    batch_size = min(batch_size or get_default_batch_size(row_count), row_count)
    if epochs is not None:
        return TrainingPlan(batch_size, epochs)
    budget = compute_time_budget(network, row_count, effort)
    step_count = max(budget / estimate_step_seconds(network, batch_size), MIN_STEP_COUNT)
    epochs = math.ceil(step_count / math.ceil(row_count / batch_size))
    return TrainingPlan(batch_size, min(max(epochs, MIN_EPOCHS), MAX_EPOCHS))
