"""Validating the targets, and choosing a likelihood for them and the module's outputs."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from errbar.backends.torch.data import ModuleData
from errbar.backends.torch.inputs import Inputs, list_tensors
from errbar.backends.torch.network import ModuleNetwork
from errbar.backends.torch.output_format import OutputFormat
from errbar.core.data import Batch
from errbar.errors import ErrbarError
from errbar.likelihoods.base import Likelihood
from errbar.likelihoods.missing import compute_observed_log_prob, zero_missing
from errbar.likelihoods.registry import LIKELIHOODS, get_likelihood_class

MAX_FIRST_BATCH_SIZE = 256
ROUNDING_PER_CLASS, MAX_SIMPLEX_TOLERANCE = 0.006, 0.1
"""Soft labels in half precision, or rounded to two decimals, do not sum exactly to 1."""


class TargetSummary(NamedTuple):
    """Statistics of the targets that are not missing.

    Attributes:
        mean: (targets,).
        std: (targets,). A constant target gets a small positive value.
        extremes: (3, targets): each target's minimum, its maximum, and a non-integer value if any.
        observation_count: The number of observations with at least one target.
        is_integer: Whether all values are integers.
        is_simplex: Whether each observation is non-negative and sums to 1, like soft labels.
        has_missing: Whether any target is missing.
    """

    mean: np.ndarray
    std: np.ndarray
    extremes: np.ndarray
    observation_count: int
    is_integer: bool
    is_simplex: bool
    has_missing: bool


def summarize_targets(network: ModuleNetwork, data: ModuleData) -> TargetSummary:
    """Summarize the targets of `data` over all ranks, and raise on non-finite rows."""
    statistics = []
    for x, raw in data.iter_raw_batches(8192):
        # Some modules accept NaN as a missing value, so only non-finite outputs are an error.
        if not all(t.layout != torch.strided or t.sum().isfinite() for t in list_tensors(x)):
            outputs = network.runner({}, data.prepare_batch(x, raw)[0])
            if not outputs.isfinite().all():
                raise ErrbarError("The inputs contain NaN or infinite values.")
        statistics.append(_summarize_batch(data.flatten_targets(x, raw)).cpu())
    if len({batch.shape[1] for batch in statistics}) > 1:
        raise ErrbarError(
            "The batches of data have different numbers of targets; for sequences, return "
            "(rows, positions, outputs) and pass class_axis=-1."
        )
    columns = network.gather_over_ranks(torch.stack(statistics)).unbind(1)
    counts, means, squares, low, high, fractional, observed, off_simplex, missing = columns
    if not (count := counts.sum(0)).all():
        raise ErrbarError("A target has no values: all are NaN or equal to ignore_index.")
    mean = (counts * means).sum(0) / count
    std = ((squares + counts * (means - mean).square()).sum(0) / count).sqrt()
    std = torch.where(std <= 1e-12 * mean.abs(), 1e-3 * mean.abs() + (mean == 0), std)
    extremes = torch.stack([low.amin(0), high.amax(0), fractional.amax(0).maximum(low.amin(0))])
    flags = not fractional.isfinite().any(), not off_simplex.any(), bool(missing.any())
    arrays = mean.numpy(), std.numpy(), extremes.numpy()
    return TargetSummary(*arrays, int(observed[:, 0].sum()), *flags)


def _summarize_batch(y: Tensor) -> Tensor:
    """Return the statistics (9, targets) of `y` that `summarize_targets` combines."""
    if y.isinf().any():
        raise ErrbarError("The targets contain infinite values; mark a missing one with NaN.")
    is_missing = y.isnan()
    is_observed, count = ~is_missing.all(1), (~is_missing).sum(0)
    mean = y.nansum(0) / count.clamp(min=1)
    tolerance = min(ROUNDING_PER_CLASS * y.shape[1], MAX_SIMPLEX_TOLERANCE)
    is_off_simplex = is_observed & ~(((y.sum(1) - 1).abs() <= tolerance) & (y >= 0).all(1))
    statistics = [
        count,
        mean,
        (y - mean).square().nansum(0),
        y.masked_fill(is_missing, torch.inf).amin(0),
        y.masked_fill(is_missing, -torch.inf).amax(0),
        y.masked_fill(is_missing | (y % 1 == 0), -torch.inf).amax(0),
        is_observed.sum(),
        is_off_simplex.sum(),
        is_missing.sum(),
    ]
    return torch.stack([values.to(y.dtype).expand(y.shape[1]) for values in statistics])


def resolve_targets(
    name: str, network: ModuleNetwork, data: ModuleData, ignore_index: int | None
) -> tuple[Likelihood, ModuleData, TargetSummary]:
    """Build the likelihood `name`, or infer "auto", and set the conventions of `data` for it.

    `ignore_index` applies only to labels, because it is a valid value of a regression target.
    """
    if not (ignore_index is None or isinstance(ignore_index, int | np.integer)):
        raise ErrbarError(f"ignore_index must be an integer or None, not {ignore_index!r}.")
    index, output_count = None if ignore_index is None else int(ignore_index), network.output_count

    def summarize_with(output_format: OutputFormat) -> tuple[ModuleData, TargetSummary]:
        formatted = replace(data, output_format=output_format)
        summary = summarize_targets(network, formatted)
        return replace(formatted, has_missing_targets=summary.has_missing), summary

    rows, summary = summarize_with(data.output_format)
    is_regression = name != "auto" and get_likelihood_class(name).task == "regression"
    low, high = summary.extremes.min(), summary.extremes.max()
    if index is not None and not is_regression and low <= index <= high:
        masked = summarize_with(replace(data.output_format, ignore_index=index))
        if name != "auto" or _has_labels(masked[1], output_count):
            rows, summary = masked
    elif not is_regression and (name != "auto" or _has_labels(summary, output_count)):
        rows = replace(rows, output_format=replace(rows.output_format, ignore_index=index))
    name = _infer_likelihood(summary, output_count) if name == "auto" else name
    target_count = len(summary.mean)
    likelihood = get_likelihood_class(name).from_output_count(target_count, output_count)
    likelihood = likelihood.with_target_range(summary.extremes.min(), summary.extremes.max())
    validate_targets(likelihood, summary)
    if likelihood.output_count != output_count:
        raise ErrbarError(
            f"The {name} likelihood needs {likelihood.output_count} output(s) for {target_count} "
            f"target(s), but the module has {output_count}."
        )
    output_format = replace(
        rows.output_format,
        decodes_one_hot=likelihood.has_softmax_link and target_count > 1 and summary.is_integer,
        has_missing_targets=summary.has_missing,
    )
    return likelihood, replace(rows, output_format=output_format), summary


def validate_targets(likelihood: Likelihood, summary: TargetSummary) -> None:
    """Raise unless the targets in `summary` suit `likelihood`."""
    if summary.observation_count < 2:
        raise ErrbarError(
            f"There must be at least two rows with targets, not {summary.observation_count}."
        )
    if not (likelihood.has_softmax_link and len(summary.mean) == likelihood.output_count):
        try:
            likelihood.validate_targets(summary.extremes)
        except ErrbarError as error:
            if not (likelihood.task == "classification" and summary.is_integer):
                raise
            raise ErrbarError(
                f"{error} If that value marks a missing label, pass it as ignore_index."
            ) from None
    elif not summary.is_simplex:
        raise ErrbarError("One-hot or soft labels must be non-negative and sum to 1 over classes.")


def _has_labels(summary: TargetSummary, output_count: int) -> bool:
    return get_likelihood_class(_infer_likelihood(summary, output_count)).task == "classification"


def _infer_likelihood(summary: TargetSummary, output_count: int) -> str:
    target_count = len(summary.mean)
    if output_count == target_count:
        if target_count > 1 and summary.is_simplex:
            return "categorical"
        is_binary = summary.is_integer and np.isin(summary.extremes, (0, 1)).all()
        return "bernoulli" if is_binary else "gaussian"
    if summary.is_integer and target_count == 1:
        return "categorical"
    raise ErrbarError(
        f"The module has {output_count} outputs for {target_count} target(s); "
        f"set likelihood to one of {', '.join(LIKELIHOODS)}."
    )


def get_first_batch(network: ModuleNetwork, data: ModuleData) -> Batch:
    """Return the first batch of `data` that has a target. It fits in one chunk of `network`."""
    batches = data.iter_batches(min(MAX_FIRST_BATCH_SIZE, network.chunk_size))
    return next(batch for batch in batches if not data.has_missing_targets or batch[2].any())


def compute_residuals(likelihood: Likelihood, outputs: Tensor, batch: Batch) -> Tensor:
    """Return the residuals of `outputs` for `batch`, scaled so that missing ones do not count.

    Each column's mean square is the mean squared error over its targets that are not missing.
    """
    _, y, weight = batch
    is_observed = weight[:, None] * ~y.isnan()
    residuals = zero_missing(likelihood.compute_mean(outputs) - y, y) * is_observed
    return residuals / is_observed.mean(0).clamp(min=1e-12).sqrt()


def is_trained(network: ModuleNetwork, likelihood: Likelihood, data: ModuleData) -> bool:
    """Return whether the module's loss on the first batch is well below a constant predictor's.

    Raises:
        ErrbarError: If a classifier returns probabilities, which would be misread as logits.
    """
    x, y, weight = get_first_batch(network, data)
    outputs, y = network.run({}, x)[weight > 0], y[weight > 0]
    if not likelihood.has_logit_outputs:
        baseline = y if likelihood.standardizes_targets else y - y.nanmean(0)
        error = likelihood.compute_mean(outputs) - y
        return bool(zero_missing(error.square() - 0.8 * baseline.square(), y).sum() < 0)
    if _is_in_unit_interval(outputs) and _has_bounded_outputs(network, x):
        raise ErrbarError("The module must return logits; remove its final softmax or sigmoid.")
    loss, uniform_loss = (
        -compute_observed_log_prob(likelihood, logits, y, y.new_zeros(0)).mean()
        for logits in (outputs, torch.zeros_like(outputs))
    )
    return bool(loss < 0.9 * uniform_loss)


def _is_in_unit_interval(values: Tensor) -> bool:
    return bool(((values >= 0) & (values <= 1)).all())


def _has_bounded_outputs(network: ModuleNetwork, x: Inputs) -> bool:
    """Return whether outputs stay in [0, 1] under extreme weights, which logits do not."""
    return all(map(_is_in_unit_interval, _iter_extreme_outputs(network, x)))


def has_signed_outputs(network: ModuleNetwork, x: Inputs) -> bool:
    """Return whether the module can return negative values, unlike one that ends in a ReLU."""
    candidates = chain([network.runner({}, x)], _iter_extreme_outputs(network, x))
    return any((outputs < 0).any() for outputs in candidates)


def _iter_extreme_outputs(network: ModuleNetwork, x: Inputs) -> Iterator[Tensor]:
    runner = network.runner
    for gain in (-9, 9):
        yield runner({name: gain * p + gain for name, p in runner.parameters.items()}, x)
