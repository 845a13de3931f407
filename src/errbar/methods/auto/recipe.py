"""The architectures, priors and run lengths of the Langevin members."""

from typing import Any, NamedTuple

import numpy as np

from errbar.likelihoods.base import Likelihood
from errbar.methods.base import ModelConfig
from errbar.methods.mcmc.langevin import BATCH_SIZE

MAX_KERNEL_ROW_COUNT = 20_000
"""With more rows, a process on a subset of them adds little to a network on all of them."""
MIN_KERNEL_ROW_COUNT = 100
MIN_DEEP_LINK_ROW_COUNT = 400
MIN_PROCESS_EFFORT = 0.1
"""A lower effort omits the Gaussian processes, whose cost does not fall with it."""
MIN_VALIDATION_ROW_COUNT, MAX_VALIDATION_ROW_COUNT = 300, 2000
FOLD_COUNT = 5
MAX_FOLD_CHAIN_COUNT = 15
"""Limits the architectures times the folds, or the chains would be too short."""


class KernelSpec(NamedTuple):
    """A Gaussian process whose predictions are features.

    Attributes:
        smoothness: The parameter ν of its Matérn kernel.
        use_indicators: Whether it also predicts indicators of exceeding quantiles of the target.
    """

    smoothness: float
    use_indicators: bool


SMOOTH_KERNEL, ROUGH_KERNEL = KernelSpec(1.5, False), KernelSpec(0.5, True)


class ChainSpec(NamedTuple):
    """One architecture with its inputs and its prior.

    Attributes:
        name: The key in the diagnostics.
        hidden_sizes: The widths of the hidden layers.
        signal_variance: As in `HierarchicalPrior.from_network`.
        output_gain: As in `HierarchicalPrior.from_network`. Default 1.
        effort: The relative time budget. Default 1.
        activation: The activation function. Default "silu".
        batch_size: The rows per step. Default 128.
        use_bins: Whether piecewise-linear bins are added to the inputs. Default False.
        use_warp: Whether skewed inputs are warped. Default False.
        kernel: The process whose predictions are added to the inputs. Default None.
    """

    name: str
    hidden_sizes: tuple[int, ...]
    signal_variance: float
    output_gain: float = 1.0
    effort: float = 1.0
    activation: str = "silu"
    batch_size: int = BATCH_SIZE
    use_bins: bool = False
    use_warp: bool = False
    kernel: KernelSpec | None = None


def plan_chains(
    row_count: int, input_count: int, effort: float, likelihood: Likelihood, config: ModelConfig
) -> list[ChainSpec]:
    """Return the architectures for `row_count` rows."""
    width = 47 if row_count < 3000 else 63 if row_count < 100_000 else 95
    wide, deep = (width, width), (width - 16,) * 3
    if likelihood.has_logit_outputs:
        # A label carries far less information than a number, and logits are far larger than
        # standardized targets. The priors differ tenfold, so stacking infers the scale.
        shallow = (width,) if row_count < 1000 else wide
        specs = [
            ChainSpec("smooth", shallow, 0.3, 1000),
            ChainSpec("binned", shallow, 3, 1000, use_bins=True),
            ChainSpec("relu", wide, 3, 10, activation="relu"),
            ChainSpec("smooth-kernel", shallow, 0.3, 1000, 0.5, kernel=SMOOTH_KERNEL),
            ChainSpec("rough-kernel", deep, 3, 10, 0.5, use_bins=True, kernel=ROUGH_KERNEL),
        ]
        specs = [spec._replace(use_warp=True) for spec in specs]
    elif row_count < MIN_DEEP_LINK_ROW_COUNT and not likelihood.standardizes_targets:
        # Few counts or ratings cannot hold up the weights between two SiLU layers: the Gibbs step
        # shrinks them to zero, and the network to a constant.
        specs = [
            ChainSpec("smooth", (width,), 1, 20),
            ChainSpec("binned", (width,), 3, 5, use_bins=True),
            ChainSpec("relu", wide, 6, 5, activation="relu"),
        ]
    else:
        # Below 200 rows the prior is narrowed, or its variance would dominate the predictions.
        variance = 6 * float(np.clip(row_count / 200, 1 / 3, 1))
        specs = [
            ChainSpec("smooth", wide, variance),
            ChainSpec("binned", wide, variance, use_bins=True),
            ChainSpec("deep", deep, variance, effort=0.8, batch_size=48, use_bins=True),
            ChainSpec("smooth-kernel", deep, variance, 1, 0.5, use_bins=True, kernel=SMOOTH_KERNEL),
            ChainSpec(
                "rough-kernel",
                deep,
                variance,
                1,
                0.6,
                use_bins=True,
                use_warp=True,
                kernel=ROUGH_KERNEL,
            ),
        ]
    if row_count < max(MIN_KERNEL_ROW_COUNT, input_count / 2) or effort < MIN_PROCESS_EFFORT:
        specs = specs[:3]
    elif row_count > MAX_KERNEL_ROW_COUNT:
        specs = [*specs[:3], specs[4]._replace(name="warped", effort=1, kernel=None)]
    if not (likelihood.has_logit_outputs or likelihood.standardizes_targets):
        # No closed-form member applies, and effects on a link's scale can be far below 1.
        specs.append(ChainSpec("linear", (), 0.05, effort=0.15))
    if likelihood.gate_count or likelihood.supports_exposure:
        # An exponential mean would turn the long tail of an input into extreme predictions.
        specs = [spec._replace(use_warp=True) for spec in specs]
    if has_explicit_architecture(config):
        overrides = {"hidden_sizes": config.hidden_layer_sizes, "activation": config.activation}
        given: dict[str, Any] = {
            name: value for name, value in overrides.items() if value is not None
        }
        specs = [spec._replace(**given, use_warp=False) for spec in specs[:2] * 2]
    return specs


def has_explicit_architecture(config: ModelConfig) -> bool:
    """Return whether `config` fixes the layers or the activation of every member."""
    return config.hidden_layer_sizes is not None or config.activation is not None


def split_folds(
    row_count: int, specs: list[ChainSpec], effort: float, rng: np.random.Generator
) -> list[np.ndarray]:
    """Return the row indices of as many fifths as give `MIN_VALIDATION_ROW_COUNT` rows.

    Each fold needs its own chains, so an `effort` below 1 allows fewer folds.
    """
    folds = np.array_split(rng.permutation(row_count), min(FOLD_COUNT, row_count))
    max_count = MAX_FOLD_CHAIN_COUNT * effort / sum(1 for spec in specs if spec.name != "linear")
    count = max(round(min(MIN_VALIDATION_ROW_COUNT / len(folds[0]), max_count)), 1)
    return [np.sort(fold[:MAX_VALIDATION_ROW_COUNT]) for fold in folds[:count]]


def compute_chain_effort(row_count: int) -> float:
    """Return the step-count multiplier: 1.25 from 3,600 rows, up to 1.875 as `row_count` falls."""
    return 1.25 * float(np.clip((3600 / row_count) ** 0.3, 1, 1.5))


def choose_state_count(effort: float) -> int:
    """Return the number of hyperparameter samples of a closed-form member: 40 at `effort` 1."""
    return int(np.clip(40 * effort, 8, 120))


def choose_sample_count(row_count: int) -> int:
    """Return 120 up to 100 rows, falling to 32: a concentrated posterior needs fewer samples."""
    return int(np.clip(120 * (100 / row_count) ** 0.17, 32, 120))
