"""Dropout on a perceptron's inputs as well as on its hidden units."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Self, cast

import numpy as np

from errbar.backends.numba.perceptron import Perceptron
from errbar.core.data import ArrayData, Data
from errbar.core.network import Network, Objective
from errbar.likelihoods.base import Likelihood


@dataclass(frozen=True, eq=False)
class InputDropoutPerceptron(Perceptron):
    """A perceptron whose dropout rate also applies to the inputs. It exists only in training."""

    @classmethod
    def from_perceptron(cls, network: Perceptron) -> Self:
        return cls(**_get_field_values(network))

    def create_objective(
        self,
        likelihood: Likelihood,
        data: Data,
        batch_size: int,
        rng: np.random.Generator,
        *,
        dropout: float = 0.0,
        shuffle: bool = True,
    ) -> Objective:
        """An epoch reads each row once, so masking all rows once per epoch is exact."""
        rows = cast(ArrayData, data)
        create = partial(super().create_objective, likelihood, dropout=dropout, shuffle=shuffle)

        def create_epoch_objective() -> Objective:
            masked = replace(rows, x=rows.x * _sample_mask(rows.x.shape, dropout, rng))
            return create(masked, batch_size, rng)

        if not dropout:
            return create(rows, batch_size, rng)
        return cast(Objective, _PerEpochObjective(create_epoch_objective))

    def freeze_dropout(
        self, weights: np.ndarray, rate: float, count: int, rng: np.random.Generator
    ) -> tuple[Network, np.ndarray]:
        """Return a plain `Perceptron`, since the masks are folded into the weights."""
        stack = super().freeze_dropout(weights, rate, count, rng)[1]
        mask = _sample_mask((count, 1, self.input_count), rate, rng)
        self.blocks[0].get_matrix(stack)[:, :, : self.input_count] *= mask
        return Perceptron(**_get_field_values(self)), stack


class _PerEpochObjective:
    """Runs each epoch of a training loop on a new objective from `create_objective`."""

    def __init__(self, create_objective: Callable[[], Objective]) -> None:
        self._create_objective, self._objective = create_objective, create_objective()
        self.batches_per_epoch = self._objective.batches_per_epoch

    def run(self, loop: Callable[..., None], start: int, stop: int, *state: Any) -> None:
        while start < stop:
            epoch_stop = (start // self.batches_per_epoch + 1) * self.batches_per_epoch
            self._objective.run(loop, start, min(epoch_stop, stop), *state)
            if epoch_stop <= stop:
                self._objective = self._create_objective()
            start = epoch_stop


def _sample_mask(shape: tuple[int, ...], rate: float, rng: np.random.Generator) -> np.ndarray:
    """Return 0 with the probability `rate`, and otherwise 1 / (1 − `rate`)."""
    return (rng.random(shape, np.float32) >= rate) / np.float32(1 - rate)


def _get_field_values(network: Perceptron) -> dict[str, Any]:
    return {field.name: getattr(network, field.name) for field in fields(Perceptron)}
