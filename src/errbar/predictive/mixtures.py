"""One mixture distribution for each row and target of a chunk, in standardized units."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, Self, cast

import numpy as np

from errbar.predictive import kernels
from errbar.predictive.chunks import Outputs
from errbar.predictive.components import ComponentModel, Components, evaluate_components
from errbar.predictive.correlation import TargetCorrelation
from errbar.utils.arrays import log_mean_exp, log_sum_exp


@dataclass(frozen=True, eq=False)
class Mixtures:
    """Mixtures over equally weighted posterior samples and the likelihood's components.

    The attributes broadcast to (rows, targets, samples, components).

    Attributes:
        location: The components' locations.
        noise_scale: The scales of the observation noise.
        weight: The mixture weights, which sum to one over the samples and components.
        degrees: Student's degrees of freedom; None for Gaussian components.
        added_variance: Epistemic variance that each component has beside its noise, or None.
        covariance: `Outputs.covariance`, which gives the correlation of `added_variance` between
            the targets; None by default.
        noise_correlation: The correlation matrix of the Gaussian copula of the noise; None (the
            default) for independent noise. With `covariance`, it joins the noise of each sample.
            Otherwise it joins the mixtures themselves.
    """

    location: np.ndarray
    noise_scale: np.ndarray
    weight: np.ndarray
    degrees: np.ndarray | None
    added_variance: np.ndarray | None
    covariance: np.ndarray | None = None
    noise_correlation: np.ndarray | None = None

    @classmethod
    def from_outputs(cls, likelihood: ComponentModel, outputs: Outputs) -> Self:
        """Return the mixtures that `likelihood` defines for the numpy `outputs`."""
        # The sample axis is last in memory, and numpy preserves that, so inner loops are long.
        values = outputs.values.transpose(2, 1, 0).astype(float, order="C").transpose(2, 1, 0)
        noise, variance = np.asarray(outputs.noise, float, order="F"), outputs.marginal_variance
        location, scale, log_weight, degrees = likelihood.compute_components(values, noise)
        log_weight = np.zeros((len(values), 1, 1, 1)) if log_weight is None else log_weight
        if variance is not None:
            variance = (variance[None] if variance.ndim == 2 else variance).transpose(1, 2, 0)
            variance = variance.astype(float, order="C")[..., None]
        axes = (1, 2, 0, 3)
        weight = kernels.compute_weights(log_weight, 1 / len(values)).transpose(axes)
        degrees = None if degrees is None else degrees.transpose(axes)
        location, scale = location.transpose(axes), scale.transpose(axes)
        return cls(location, scale, weight, degrees, variance, outputs.covariance)

    @cached_property
    def mean(self) -> np.ndarray:
        """The mean, (rows, targets)."""
        return self.average_components(self.location)

    @cached_property
    def variances(self) -> tuple[np.ndarray, np.ndarray]:
        """The epistemic and the aleatoric variance, each (rows, targets)."""
        between, within = self.decompose_variance(self.location)
        added = 0 if self.added_variance is None else self.added_variance.mean(axis=(2, 3))
        return between + added, within + self.average_components(
            self.noise_scale**2 * self._unit_variance
        )

    @cached_property
    def scale(self) -> np.ndarray:
        """The components' scales, including `added_variance`."""
        if self.added_variance is None:
            return self.noise_scale
        return np.sqrt(self.noise_scale**2 + self.added_variance / self._unit_variance)

    def take_rows(self, rows: slice | np.ndarray) -> Self:
        """Return the marginal distributions of `rows`, a slice or a mask."""
        arrays: Any = (
            self.location,
            self.noise_scale,
            self.weight,
            self.degrees,
            self.added_variance,
        )
        return type(self)(*(a if a is None or len(a) == 1 else a[rows] for a in arrays))

    def average_components(self, values: np.ndarray) -> np.ndarray:
        """Return the mean (rows, targets) of per-component `values`."""
        total = np.einsum("...sc,...sc->...", values, self.weight)
        return total if len(total) == len(self.location) else total.repeat(len(self.location), 0)

    def average_per_sample(self, values: np.ndarray) -> np.ndarray:
        """Return the mean (samples, rows, targets) of `values` over each sample's components."""
        if values.shape[3] == 1:
            return values[..., 0].transpose(2, 0, 1)
        return np.einsum("...c,...c->...", values, self.weight).transpose(2, 0, 1) * values.shape[2]

    def compute_sample_log_probs(self, x: np.ndarray, codes: np.ndarray) -> np.ndarray:
        """Return each sample's log-likelihood (rows, targets, samples) of `x` (rows, targets).

        It is the log-density where the censoring code in `codes` is 0, else that of a tail.
        """
        components = Components(self.location, self.scale, None, self.degrees)
        terms = evaluate_components(
            components, x[..., None], codes[..., None] if codes.any() else None
        )[0]
        if terms.shape[3] > 1:
            with np.errstate(divide="ignore"):
                terms = log_sum_exp(terms + np.log(self.weight * terms.shape[2]))
        return terms[..., 0]

    def compute_log_copula(self, x: np.ndarray) -> np.ndarray | float:
        """Return the joint minus the marginal log-densities (rows, 1, samples or 1) at `x`."""
        if self._correlation is None:
            return 0.0
        if self.covariance is not None:
            z = ((x[..., None, None] - self.location) / self.scale)[..., 0]
        else:
            from scipy.special import ndtri_exp  # Slow to import, and seldom needed.

            below, above = (
                log_mean_exp(self.compute_sample_log_probs(x, np.full(x.shape, code)))[..., None]
                for code in (-1, 1)
            )
            z = np.sign(above - below) * ndtri_exp(np.minimum(below, above))
        return self._correlation.compute_log_copula(z)[:, None]

    def evaluate(self, x: np.ndarray, *, upper: bool = False) -> tuple[np.ndarray, np.ndarray]:
        """Return P(X ≤ x), or P(X > x) if `upper`, and E|X − x|, at `x` (points, rows, targets)."""
        points = np.require(x.reshape(len(x), self.mean.size), float, ["C", "W"])
        out = np.empty((2, *points.shape))
        kernels.write_evaluations(self._get_data(), points, -1.0 if upper else 1.0, out)
        return np.clip(out[0], 0, 1).reshape(x.shape), out[1].reshape(x.shape)

    def compute_quantile(self, probability: float | np.ndarray) -> np.ndarray:
        """Return the quantile (rows, targets) at `probability`, which broadcasts to that shape."""
        out, probabilities = np.empty((2, *self.location.shape[:2]))
        probabilities[...] = probability
        kernels.write_quantiles(self._get_data(), probabilities.ravel(), out.ravel())
        return out

    def compute_half_mean_difference(self) -> np.ndarray:
        """Return ½ E|X − X′|, (rows, targets)."""
        data, out = self._get_data(), np.empty(self.location.shape[:2])
        scratch = np.empty((3, data.location.shape[1]), np.float32)
        kernels.write_half_mean_differences(data, scratch, out.ravel())
        return out

    def sample(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Return outcomes (count, rows, targets). A row's targets share one posterior sample."""
        row_count, target_count, sample_count, component_count = shape = self.location.shape
        samples = rng.integers(sample_count, size=(count, row_count, 1))
        index = (np.arange(row_count)[:, None], np.arange(target_count), samples)
        components = np.zeros((count, row_count, target_count), int)
        if self.joins_mixtures:
            from scipy.special import ndtr  # Slow to import, and seldom needed.

            normals = cast(TargetCorrelation, self._correlation).correlate_normals(
                rng.standard_normal(components.shape), samples
            )
            return np.reshape([self.compute_quantile(p) for p in ndtr(normals)], normals.shape)
        if component_count > 1:
            remainder = rng.random(components.shape) / sample_count
            for component in range(component_count - 1):
                remainder -= self.weight[(*index, component)]
                components += remainder >= 0

        def gather_selected(array: np.ndarray) -> np.ndarray:
            return np.broadcast_to(array, shape)[(*index, components)]

        if self.degrees is None:
            noise = rng.standard_normal(components.shape)
        else:
            noise = rng.standard_t(gather_selected(self.degrees))
        if self._correlation is not None:
            noise = self._correlation.correlate_normals(noise, samples)
        return gather_selected(self.location) + gather_selected(self.scale) * noise

    @property
    def joins_mixtures(self) -> bool:
        """Whether the copula alone, and no shared posterior sample, relates a row's targets."""
        return self.noise_correlation is not None and self.covariance is None

    @cached_property
    def _correlation(self) -> TargetCorrelation | None:
        matrix = self.noise_correlation
        if self.covariance is None:
            return None if matrix is None else TargetCorrelation.from_matrix(matrix)
        noise_fraction = (self.noise_scale / self.scale)[..., 0] ** 2
        matrix = np.eye(self.location.shape[1]) if matrix is None else matrix
        return TargetCorrelation.from_covariance(self.covariance, noise_fraction, matrix)

    def decompose_variance(self, means: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the between-sample and the mean within-sample variance of component `means`."""
        sample_means = self.average_per_sample(means).transpose(1, 2, 0)
        if means.shape[3] == 1:
            return sample_means.var(axis=2), np.zeros(means.shape[:2])
        return sample_means.var(axis=2), self.average_components(
            (means - sample_means[..., None]) ** 2
        )

    @property
    def _unit_variance(self) -> np.ndarray | float:
        """The variance of a component whose scale is 1."""
        return 1.0 if self.degrees is None else self.degrees / (self.degrees - 2)

    def _get_data(self) -> kernels.MixtureData:
        """Return the kernels' input, with a new scratch buffer so that threads share none."""
        return self._packed._replace(scratch=np.empty_like(self._packed.scratch))

    @cached_property
    def _packed(self) -> kernels.MixtureData:
        size = self.location.shape[2] * self.location.shape[3]

        def to_rows(array: np.ndarray) -> np.ndarray:
            shape = (len(array), *self.location.shape[1:])
            array = array if array.shape == shape else np.broadcast_to(array, shape)
            return np.require(array.swapaxes(2, 3), float, ["C", "W"]).reshape(-1, size)

        table = np.empty((0, 0, 0))
        if self.degrees is not None:
            table = np.stack([_build_student_table(row.tobytes()) for row in to_rows(self.degrees)])
        location, scale, weight = map(to_rows, (self.location, self.scale, self.weight))
        return kernels.MixtureData(location, scale, weight, table, np.empty((2, size)))


@lru_cache(maxsize=64)
def _build_student_table(degrees_buffer: bytes) -> np.ndarray:
    """Return one target's `MixtureData.student_table`, given its float64 degrees of freedom."""
    degrees = np.frombuffer(degrees_buffer)
    coefficients = kernels.compute_tail_coefficients(degrees)
    mode_density = 0.5 * kernels.MAPPING_SCALE / coefficients.sum(axis=0)  # Makes the CDF ½ at 0.
    return np.vstack([degrees, mode_density, coefficients])
