"""Distributions of one target with point masses at fixed values."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from errbar.predictive.families.base import RowDistributions

MATCH_TOLERANCE = 1e-6
"""A value is on a point mass within this fraction of the minimum spacing between them."""


@dataclass(frozen=True, eq=False)
class AtomDistributions(RowDistributions):
    """Point masses at `values`, and the remaining probability on an independent `body`.

    Attributes:
        values: The sorted locations of the point masses, (atoms,).
        probabilities: Their probabilities, (rows, atoms).
        sample_means: Each posterior sample's Σ probability·value, (samples, rows).
        body: The distribution of the remaining probability; None (the default) if there is none.
        sample_body_weights: Each posterior sample's probability of `body`, (samples, rows).
    """

    values: np.ndarray
    probabilities: np.ndarray
    sample_means: np.ndarray
    body: RowDistributions | None = None
    sample_body_weights: np.ndarray | None = None

    @property
    def is_discrete(self) -> bool:
        return self.body is None or self.body.is_discrete

    @property
    def has_atoms(self) -> bool:
        return True

    def compute_moments(self) -> np.ndarray:
        weights, (body_mean, epistemic_std, aleatoric_std) = self._weights, np.zeros((3, 1))
        if self.body is not None:
            body_mean, epistemic_std, aleatoric_std = self.body.compute_moments()[..., 0]
        means = self.sample_means + weights * body_mean
        mean = means.mean(axis=0)
        epistemic = means.var(axis=0) + np.mean(weights**2, axis=0) * epistemic_std**2
        total = np.sum(self.probabilities * (self.values - mean[:, None]) ** 2, axis=1)
        total += weights.mean(0) * ((body_mean - mean) ** 2 + epistemic_std**2 + aleatoric_std**2)
        aleatoric = np.maximum(total - epistemic, 0)
        return np.stack([mean, np.sqrt(epistemic), np.sqrt(aleatoric)])[..., None]

    def compute_point_mass(self, y: np.ndarray) -> np.ndarray:
        if self.body is None:
            return self._get_atom_mass(y)
        return self._get_atom_mass(y) + self._body_weight * self.body.compute_point_mass(y)

    def compute_log_prob(self, y: np.ndarray) -> np.ndarray:
        with np.errstate(divide="ignore"):
            log_mass = np.log(self._get_atom_mass(y))
            if self.body is None:
                return log_mass
            body = np.log(self._body_weight) + self.body.compute_log_prob(y)
        if self.is_discrete:
            return np.logaddexp(log_mass, body)
        return np.where(log_mass > -np.inf, log_mass, body)

    def compute_cdf(self, y: np.ndarray, *, upper: bool = False) -> np.ndarray:
        table = self._upper_sums if upper else self._lower_sums
        indices = self.values.searchsorted(y + self._tolerance, side="right")
        result = table[np.arange(len(table))[:, None], indices]
        if self.body is not None:
            result = result + self._body_weight * self.body.compute_cdf(y, upper=upper)
        return np.where(np.isnan(y), np.nan, np.minimum(result, 1))

    def compute_quantile(self, probability: np.ndarray | float) -> np.ndarray:
        probabilities = probability + 0 * self._body_weight
        if self.body is None:
            return self.values[np.sum(self._lower_sums[:, 1:-1] < probabilities, axis=1)][:, None]
        points = self.values[:, None, None] + 0 * probabilities
        atom_count = np.sum(self.compute_cdf(points) < probabilities, axis=0)
        remainder = probabilities - np.take_along_axis(self._lower_sums, atom_count, axis=1)
        levels = np.where(probabilities < 1, remainder / np.maximum(self._body_weight, 1e-300), 1)
        next_atom = np.append(self.values, np.inf)[atom_count]
        return np.minimum(self.body.compute_quantile(levels.clip(0, 1)), next_atom)

    def compute_breakpoints(self) -> np.ndarray:
        points = self.values[:, None, None] + 0 * self._body_weight
        return points if self.body is None else np.vstack([points, self.body.compute_breakpoints()])

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        uniforms = rng.random((count, len(self.probabilities)))
        indices = np.zeros(uniforms.shape, int)
        for cumulative in self._lower_sums.T[1:]:
            indices += uniforms >= cumulative
        atoms = self.values[np.minimum(indices, len(self.values) - 1), None]
        if self.body is None:
            return atoms
        return np.where(indices[..., None] < len(self.values), atoms, self.body.sample(count, rng))

    def _get_atom_mass(self, y: np.ndarray) -> np.ndarray:
        indices = self.values.searchsorted(y - self._tolerance).clip(max=len(self.values) - 1)
        is_atom = abs(self.values[indices] - y) <= self._tolerance
        return np.where(is_atom, np.take_along_axis(self.probabilities, indices, axis=1), 0.0)

    @cached_property
    def _tolerance(self) -> float:
        return MATCH_TOLERANCE * np.diff(self.values).min() if self.body is None else 0.0

    @property
    def _weights(self) -> np.ndarray:
        weights = self.sample_body_weights
        return 0 * self.sample_means if weights is None else weights

    @cached_property
    def _body_weight(self) -> np.ndarray:
        return self._weights.mean(axis=0)[:, None]

    @cached_property
    def _lower_sums(self) -> np.ndarray:
        """The probability of the first k point masses in column k, (rows, atoms + 1)."""
        return np.pad(self.probabilities.cumsum(axis=1), ((0, 0), (1, 0)))

    @cached_property
    def _upper_sums(self) -> np.ndarray:
        """The probability of all but the first k point masses in column k."""
        return np.pad(self.probabilities[:, ::-1].cumsum(axis=1)[:, ::-1], ((0, 0), (0, 1)))
