"""The `Likelihood` interface.

Outputs have the shape (..., rows, outputs), targets (rows, targets) and noise parameters
(..., noise parameters), as numpy arrays or tensors. Training targets may have further columns: one
censoring code per target, or the log exposure.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, Literal, NamedTuple, Self, TypedDict, Unpack

import numpy as np

from errbar.errors import ErrbarError
from errbar.jit.indirect import get_kernel_address
from errbar.predictive.base import Predictive
from errbar.predictive.chunks import OutputChunks
from errbar.predictive.inflation import OodInflation
from errbar.predictive.transform import TargetTransform
from errbar.utils.arrays import Array, ArrayT, get_namespace

Task = Literal["regression", "classification"]


class Support(NamedTuple):
    """The values that a target can take.

    Attributes:
        low: The inclusive lower bound; −∞ by default.
        high: The inclusive upper bound; ∞ by default.
        is_integer: Whether only integers are allowed; False by default.
    """

    low: float = -math.inf
    high: float = math.inf
    is_integer: bool = False


POSITIVE = Support(math.ulp(0.0))


class BatchBuffers(NamedTuple):
    """The arrays of one minibatch on the numba backend. Rows lie along the last axis.

    Attributes:
        outputs: The network's outputs, (outputs, rows).
        grad_outputs: Receives the gradient with respect to `outputs`.
        noise: The noise parameters, (noise parameters,).
        grad_noise: Receives the gradient with respect to `noise`.
        y: The targets, (targets, rows).
        weight: The row weights, (rows,). Padding rows have the weight 0.
        scratch: Temporary storage, (`Likelihood.scratch_count`, rows).
        constants: The values of `Likelihood.kernel_constants`, as float64.
    """

    outputs: np.ndarray
    grad_outputs: np.ndarray
    noise: np.ndarray
    grad_noise: np.ndarray
    y: np.ndarray
    weight: np.ndarray
    scratch: np.ndarray
    constants: np.ndarray


class PredictiveOptions(TypedDict, total=False):
    """The optional arguments of `Likelihood.build_predictive`.

    Attributes:
        transform: The transform that was applied to the targets; None for the identity.
        classes: The class labels, (classes,); None for their indices.
        inflation: The uncertainty to add to out-of-distribution rows; None for none.
        exposure: Each row's exposure, (rows,); None for 1.
    """

    transform: TargetTransform | None
    classes: np.ndarray | None
    inflation: OodInflation | None
    exposure: np.ndarray | None


@dataclass(frozen=True)
class Likelihood(ABC):
    """The distribution of the targets, given a network's outputs and the noise parameters.

    A likelihood owns its task. Other packages read the attributes below and never test its class.

    Attributes:
        target_count: The number of target columns; 1 by default.
        name: The key in the registry.
        task: "regression" for numeric targets, "classification" for labels.
        standardizes_targets: Whether training uses targets with mean 0 and variance 1.
        supports_censoring: Whether the targets may be followed by their censoring codes.
        supports_exposure: Whether the targets may be followed by the log exposure.
        has_identity_link: Whether the first `target_count` outputs are the means of the
            training targets.
        has_logit_outputs: Whether the outputs are logits.
        has_softmax_link: Whether a softmax couples the outputs.
        has_input_dependent_noise: Whether the second `target_count` outputs are raw noise scales.
        is_homoscedastic_gaussian: Whether the noise is Gaussian with a constant scale, so that
            Gaussian outputs give a closed-form predictive distribution.
        gate_count: The number of last outputs that are logits of a point mass.
        scratch_count: The number of temporary vectors that `evaluate_batch` needs.
        min_noise_std: The lower bound of `to_scale`.
    """

    name: ClassVar[str]
    task: ClassVar[Task]
    standardizes_targets: ClassVar[bool] = False
    supports_censoring: ClassVar[bool] = False
    supports_exposure: ClassVar[bool] = False
    has_identity_link: ClassVar[bool] = False
    has_logit_outputs: ClassVar[bool] = False
    has_softmax_link: ClassVar[bool] = False
    has_input_dependent_noise: ClassVar[bool] = False
    is_homoscedastic_gaussian: ClassVar[bool] = False
    gate_count: ClassVar[int] = 0
    scratch_count: ClassVar[int] = 0
    min_noise_std = 0.0

    target_count: int = 1

    @classmethod
    def from_targets(cls, y: np.ndarray, class_count: int | None = None) -> Self:
        """Configure for a table's transformed targets `y`, with `class_count` classes if labels."""
        return cls(y.shape[1])

    @classmethod
    def from_output_count(cls, target_count: int, output_count: int) -> Self:
        """Configure for a given network. The caller checks the result's `output_count`."""
        return cls(target_count)

    def with_target_range(self, low: float, high: float) -> Self:
        """Adapt the result of `from_output_count` to targets from `low` to `high`."""
        return self

    @property
    def output_count(self) -> int:
        """The number of network outputs that the likelihood needs."""
        return self.target_count

    @property
    def support(self) -> Support:
        """The values that each target can take."""
        return Support()

    @property
    def initial_noise(self) -> np.ndarray:
        """The noise parameters before training, (noise parameters,)."""
        return np.zeros(0)

    @property
    def noise_parameter_count(self) -> int:
        return len(self.initial_noise)

    @property
    def noise_scale_count(self) -> int:
        """The number of leading noise parameters that are raw scales: `target_count` or 0."""
        return 0

    @property
    def kernel_constants(self) -> tuple[float, ...]:
        """The settings that `evaluate_batch` reads from `BatchBuffers.constants`."""
        return (self.min_noise_std,)

    def validate_targets(self, y: np.ndarray) -> None:
        """Raise `ErrbarError` unless `y` (rows, targets) lies in the `support`."""
        low, high, is_integer = self.support
        is_invalid = (y < low) | (y > high) | (is_integer and y % 1 != 0)
        if y.shape[1] != self.target_count or is_invalid.any():
            values = f"{'integers' if is_integer else 'numbers'} from {low:g} to {high:g}"
            raise ErrbarError(
                f"The {self.name} likelihood needs {self.target_count} target column(s) of "
                f"{'positive numbers' if self.support == POSITIVE else values}, but y has "
                f"{y.shape[1]} column(s) from {y.min():g} to {y.max():g}"
                + (f", including {y[is_invalid][0]:g}." if is_invalid.any() else ".")
            )

    def split_censoring(self, y: ArrayT) -> tuple[ArrayT, ArrayT | None]:
        """Return the targets in `y`, and their censoring codes or None."""
        count = self.target_count
        return y[..., :count], y[..., count:] if y.shape[-1] > count else None

    def compile_kernel(self, batch: BatchBuffers) -> int:
        """Compile `evaluate_batch` for `batch`, or load it, and return its address."""
        return get_kernel_address(self.evaluate_batch, batch)

    @abstractmethod
    def log_prob(self, outputs: ArrayT, y: ArrayT, noise: ArrayT) -> ArrayT:
        """Return the log-likelihood (..., rows), summed over targets. PyTorch differentiates it."""

    @staticmethod
    @abstractmethod
    def evaluate_batch(batch: BatchBuffers) -> float:
        """Return the weighted sum of `log_prob` over `batch`, and write its gradients there.

        The numba backend compiles this function as a kernel: it can call `fused` rules and
        `jitable` functions, and cannot allocate.
        """

    @abstractmethod
    def compute_mean(self, outputs: ArrayT) -> ArrayT:
        """Return the expected targets, or the probability of each class or label."""

    @abstractmethod
    def backpropagate_mean(self, outputs: ArrayT, cotangents: ArrayT) -> ArrayT:
        """Return the gradient with respect to `outputs` of Σ compute_mean(outputs) · cotangents."""

    @abstractmethod
    def multiply_fisher_root(self, outputs: ArrayT, noise: ArrayT, directions: ArrayT) -> ArrayT:
        """Return L·v for each v in `directions`, where L·Lᵀ is a row's Fisher information."""

    @abstractmethod
    def build_predictive(
        self, chunks: OutputChunks, **options: Unpack[PredictiveOptions]
    ) -> Predictive:
        """Return the predictive distribution, given posterior samples of the outputs, `chunks`."""

    def offset_outputs(self, outputs: ArrayT, y: ArrayT) -> ArrayT:
        """Return the outputs at which the Fisher information includes the exposure in `y`."""
        return outputs

    def compute_squared_residuals(self, outputs: ArrayT, y: ArrayT, noise: ArrayT) -> ArrayT:
        """Return the statistics (rows, targets) that noise tuning averages; (rows, 0) if none."""
        return y[:, :0]

    def split_outputs_by_target(self, outputs: ArrayT) -> ArrayT:
        """Return (..., rows, targets, outputs of the same likelihood with one target)."""
        return outputs.reshape((*outputs.shape[:-1], -1, self.target_count)).mT

    def compute_log_normalizer(self, outputs: ArrayT) -> ArrayT:
        """Return the log-partition function's terms (..., rows, terms), if `has_logit_outputs`."""
        raise NotImplementedError

    def with_min_noise_std(self, min_noise_std: float) -> Self:
        """Return a likelihood whose input-dependent noise, if any, is at least `min_noise_std`."""
        return self

    def to_scale(self, raw: ArrayT) -> ArrayT:
        """Convert unconstrained parameters to noise scales above `min_noise_std`."""
        return apply_lower_bound(raw, self.min_noise_std)[0]

    def to_raw_scale(self, scale: np.ndarray) -> np.ndarray:
        """Invert `to_scale`."""
        excess = np.maximum(scale - self.min_noise_std, 1e-3 * self.min_noise_std)
        return np.where(excess < math.e, np.log(excess), excess / math.e)


def compute_log_target(y: ArrayT) -> ArrayT:
    """Return log y; 0 for the zeros that pad a batch."""
    xp = get_namespace(y)
    return xp.log(xp.where(y > 0, y, 1.0))


def apply_lower_bound(raw: ArrayT, minimum: Array | float) -> tuple[ArrayT, ArrayT]:
    """Return minimum + exp(raw) and its derivative, continued linearly above raw = 1.

    The linear continuation prevents overflow when a network extrapolates.
    """
    xp = get_namespace(raw)
    derivative = xp.exp(xp.where(raw < 1, raw, 1.0))
    return minimum + xp.where(raw < 1, derivative, math.e * raw), derivative
