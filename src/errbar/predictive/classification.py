"""The predictive distribution of a class, or of independent binary labels."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from errbar.errors import ErrbarError
from errbar.predictive.base import Predictive, RandomState, Scores, squeeze_targets, validate_level
from errbar.predictive.calibration import TemperatureCalibration, optimize_factors
from errbar.predictive.chunks import OutputChunks, Outputs
from errbar.predictive.metrics import BIN_COUNT, Reliability

VALUES_PER_BLOCK = 2**16
"""Posterior samples are reduced in blocks of this many values, which fit in the CPU cache."""


@dataclass(frozen=True, eq=False, repr=False)
class ClassificationPredictive(Predictive):
    """Class probabilities averaged over posterior samples. `log_probs` lists their adjustments.

    Each independent label is one target with the classes 0 and 1; otherwise there is one target.
    Entropies are in nats, and summed over the targets.

    Attributes:
        raw_log_probs: The log of the samples' mean probability, (rows, targets, classes).
        aleatoric_fraction: The samples' mean entropy over their mean's entropy, (rows, targets).
        classes: The class labels, (classes,).
        is_multilabel: Whether the targets are independent binary labels.
        calibration: The temperature and conformal scores; None (the default) for none.
    """

    raw_log_probs: np.ndarray
    aleatoric_fraction: np.ndarray
    classes: np.ndarray
    is_multilabel: bool
    calibration: TemperatureCalibration | None = field(default=None, kw_only=True)

    @classmethod
    def from_chunks(
        cls, chunks: OutputChunks, is_multilabel: bool, classes: ArrayLike | None = None
    ) -> Self:
        """Average the logits in `chunks`. The labels `classes` default to the class indices."""
        summaries = chunks.map(lambda _, outputs: _summarize_samples(outputs, is_multilabel))
        log_probs, entropy = map(np.concatenate, zip(*summaries, strict=True))
        return cls.from_averages(log_probs, entropy, is_multilabel, classes)

    @classmethod
    def from_averages(
        cls,
        log_probs: np.ndarray,
        entropy: np.ndarray,
        is_multilabel: bool,
        classes: ArrayLike | None = None,
    ) -> Self:
        """Build from `raw_log_probs` and the samples' mean `entropy`, (rows, targets)."""
        fraction = (entropy + 1e-300) / (_compute_entropy(log_probs) + 1e-300)
        classes = np.arange(log_probs.shape[2]) if classes is None else np.asarray(classes)
        return cls(log_probs, np.minimum(fraction, 1), classes, is_multilabel)

    def take_rows(self, mask: np.ndarray) -> Self:
        """Return the distribution of the rows under the boolean `mask`."""
        return replace(
            self,
            raw_log_probs=self.raw_log_probs[mask],
            aleatoric_fraction=self.aleatoric_fraction[mask],
            inflation=self.inflation and self.inflation.take_rows(mask),
        )

    def __len__(self) -> int:
        return len(self.raw_log_probs)

    def __repr__(self) -> str:
        kind = "labels" if self.is_multilabel else "classes"
        return f"<Predictive of {self.probs.shape[1]} {kind} for {len(self):,} row(s)>"

    @cached_property
    def log_probs(self) -> np.ndarray:
        """The log-probabilities (rows, targets, classes), after these adjustments, in order.

        1. Imputation: `raw_log_probs` averages over imputed inputs as further samples.
        2. The temperature of `calibration`.
        3. The OOD `inflation`.
        """
        log_probs = self.raw_log_probs
        if self.calibration is not None:
            log_probs = self.calibration.apply_temperature(log_probs)
        return log_probs if self.inflation is None else self.inflation.inflate_log_probs(log_probs)

    @cached_property
    def probs(self) -> np.ndarray:
        """(rows, classes) in the order of `classes`, or each label's P(1) as (rows, labels)."""
        return np.exp(self.log_probs[:, :, 1] if self.is_multilabel else self.log_probs[:, 0])

    @property
    def mean(self) -> np.ndarray:
        """The mean of the one-hot or binary targets, which is `probs`."""
        return self.probs

    @property
    def label(self) -> np.ndarray:
        """The most probable class, (rows,) or (rows, labels)."""
        return squeeze_targets(self.classes[self.log_probs.argmax(axis=-1)])

    @cached_property
    def entropy(self) -> np.ndarray:
        """The total entropy (rows,): `aleatoric + epistemic`."""
        return _compute_entropy(self.log_probs).sum(axis=1)

    @cached_property
    def aleatoric(self) -> np.ndarray:
        """The expected entropy (rows,) given one posterior sample."""
        if self.inflation is not None:
            return replace(self, inflation=None).aleatoric / (1 + self.inflation.variance)
        return (self.aleatoric_fraction * _compute_entropy(self.log_probs)).sum(axis=1)

    @cached_property
    def epistemic(self) -> np.ndarray:
        """The mutual information (rows,) between the class and the network's weights."""
        return np.maximum(self.entropy - self.aleatoric, 0)

    def encode_labels(self, y: ArrayLike) -> np.ndarray:
        """Return the index (rows, targets) in `classes` of each label in `y`; −1 if unknown."""
        labels, shape = np.asarray(y), self.raw_log_probs.shape[:2]
        if labels.ndim and labels.shape not in {shape, self.label.shape}:
            raise ErrbarError(f"Expected labels shaped {self.label.shape}, not {labels.shape}.")
        index_by_label = {label: index for index, label in enumerate(self.classes.tolist())}
        indices = [index_by_label.get(label, -1) for label in labels.ravel().tolist()]
        return np.resize(np.array(indices, int), shape)

    def is_correct(self, y: ArrayLike) -> np.ndarray:
        """Return whether each label in `y` is the most probable class, (rows, targets)."""
        return self.log_probs.argmax(axis=-1) == self.encode_labels(y)

    def log_prob(self, y: ArrayLike) -> np.ndarray:
        """Return the log-probability of each label in `y`; −∞ if it is not in `classes`."""
        return squeeze_targets(self._gather_log_probs(self.encode_labels(y)))

    def joint_log_prob(self, y: ArrayLike) -> np.ndarray:
        return self._gather_log_probs(self.encode_labels(y)).sum(axis=1)

    def predict_set(self, level: float = 0.9) -> np.ndarray:
        """Return whether each class is in each row's prediction set, (rows, classes).

        After `calibrate` the set is conformal, and can be empty. Before, it is the smallest set of
        classes whose probabilities sum to `level`. Independent labels give (rows, labels, 2).

        Args:
            level: The probability that the set contains the true class; 0.9 by default.
        """
        validate_level(level)
        is_included = self._inclusion_levels < level
        return is_included if self.is_multilabel else is_included[:, 0]

    def level_of(self, y: ArrayLike) -> np.ndarray:
        """Return the level above which `predict_set` contains each of `y`; 1 if it is no class."""
        indices = self.encode_labels(y)
        levels = np.take_along_axis(self._inclusion_levels, indices[..., None], axis=-1)[..., 0]
        return squeeze_targets(np.where(indices < 0, 1.0, levels))

    def sample(self, count: int = 1, random_state: RandomState = None) -> np.ndarray:
        remainder = np.random.default_rng(random_state).random((count, *self.log_probs.shape[:2]))
        indices = np.zeros(remainder.shape, int)
        for index in range(len(self.classes) - 1):
            remainder -= np.exp(self.log_probs[..., index])
            indices += remainder >= 0
        return squeeze_targets(self.classes[indices])

    def compute_scores(self, y: ArrayLike, threshold: ArrayLike | None, level: float) -> Scores:
        return {
            "accuracy": float(self.is_correct(y).mean()),
            "nll": self.compute_nll(y),
            "calibration_error": self.compute_calibration_error(y),
            "coverage": float(self.compute_coverage(y, level)),
            "brier": self.compute_brier_score(y),
        }

    def compute_reliability(self, y: ArrayLike, bin_count: int) -> Reliability:
        """Return the result of `errbar.scores.reliability` for `y` and `bin_count`."""
        confidence = np.exp(self.log_probs.max(axis=-1)).ravel()
        bins = np.searchsorted(np.linspace(0, 1, bin_count + 1)[1:-1], confidence)
        _, bins, counts = np.unique(bins, return_inverse=True, return_counts=True)
        accuracy = np.bincount(bins, self.is_correct(y).ravel()) / counts
        return Reliability(np.bincount(bins, confidence) / counts, accuracy, counts)

    def compute_calibration_error(self, y: ArrayLike) -> float:
        """Return the mean |accuracy − confidence| on `y` over `BIN_COUNT` bins."""
        bins = self.compute_reliability(y, BIN_COUNT)
        return float(np.average(abs(bins.accuracy - bins.confidence), weights=bins.row_count))

    def compute_brier_score(self, y: ArrayLike, threshold: ArrayLike | None = None) -> float:
        one_hot = self.encode_labels(y)[..., None] == np.arange(len(self.classes))
        errors = np.sum((np.exp(self.log_probs) - one_hot) ** 2, axis=-1)
        return float(errors.mean() / (2 if len(self.classes) == 2 else 1))

    @classmethod
    def _fit_calibration(
        cls, folds: Sequence[tuple[Self, ArrayLike]], class_conditional: bool
    ) -> TemperatureCalibration:
        encoded = [(dist.with_calibration(None), dist.encode_labels(y)) for dist, y in folds]
        if all((indices < 0).all() for _, indices in encoded):
            raise ErrbarError("None of the calibration labels is one of the model's classes.")

        def compute_log_likelihood(factors: np.ndarray) -> np.ndarray:
            calibration, total = TemperatureCalibration(factors.item()), np.zeros(1)
            for dist, indices in encoded:
                log_probs = dist.with_calibration(calibration)._gather_log_probs(indices)
                total += log_probs.sum(where=indices >= 0)
            return total

        labels = np.concatenate([indices for _, indices in encoded])
        scores = -np.concatenate([dist._gather_log_probs(indices) for dist, indices in encoded])
        class_indices = range(len(folds[0][0].classes))
        groups = [scores[labels == i] for i in class_indices] if class_conditional else [scores]
        temperature = optimize_factors(compute_log_likelihood, 1).item()
        return TemperatureCalibration(temperature, tuple(np.sort(g, axis=None) for g in groups))

    @cached_property
    def _inclusion_levels(self) -> np.ndarray:
        """The level above which each class is in the prediction set, (rows, targets, classes)."""
        if self.calibration is not None and self.calibration.scores:
            return self.calibration.compute_conformal_levels(self.with_calibration(None).log_probs)
        # The total probability of the strictly more probable classes; tied classes share it.
        order = np.argsort(-self.log_probs, axis=-1)
        descending = np.exp(np.take_along_axis(self.log_probs, order, axis=-1))
        is_tied = np.diff(descending, prepend=np.inf) == 0
        totals = np.where(is_tied, 0, descending.cumsum(axis=-1) - descending)
        return np.take_along_axis(np.maximum.accumulate(totals, -1), order.argsort(axis=-1), -1)

    def _gather_log_probs(self, indices: np.ndarray) -> np.ndarray:
        log_probs = np.take_along_axis(self.log_probs, indices[..., None], axis=-1)[..., 0]
        return np.where(indices < 0, -np.inf, log_probs)


def _compute_entropy(log_probs: np.ndarray) -> np.ndarray:
    return abs(np.einsum("...c,...c->...", np.exp(log_probs), log_probs))


def _summarize_samples(outputs: Outputs, is_multilabel: bool) -> tuple[np.ndarray, np.ndarray]:
    """Return `raw_log_probs` and the samples' mean entropy for the logits in `outputs`."""
    # With rows on the last axis, numpy's inner loops are long however few the classes are.
    values, sample_count = outputs.values.transpose(0, 2, 1), len(outputs.values)
    block_size = max(VALUES_PER_BLOCK // max(values[0].size, 1), 1)
    total, max_log_probs, entropy = np.zeros(()), np.array(-np.inf), np.zeros(())
    for start in range(0, sample_count, block_size):
        logits = values[start : start + block_size].astype(float, order="C")
        logits = np.stack([np.zeros(logits.shape), logits], 2) if is_multilabel else logits[:, None]
        logits -= logits.max(axis=2, keepdims=True)
        logits.clip(-1e30, 0, out=logits)  # A network may exclude a class with a logit of −∞.
        probs = np.exp(logits)
        normalizer = probs.sum(axis=2, keepdims=True)
        probs *= 1 / normalizer
        logits -= np.log(normalizer)
        total, max_log_probs = total + probs.sum(axis=0), np.maximum(max_log_probs, logits.max(0))
        entropy = entropy - np.einsum("stcr,stcr->tr", probs, logits)
    with np.errstate(divide="ignore"):
        # Where the sum underflows, its maximum term approximates its logarithm.
        log_total = np.maximum(np.log(total), max_log_probs).transpose(2, 0, 1)
    return log_total - math.log(sample_count), entropy.T / sample_count
