"""Prediction in chunks, with each chunk reduced on the module's device."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
from torch import Tensor

from errbar.backends.torch.graphs import GraphInputs
from errbar.backends.torch.inputs import Inputs, iter_chunks, map_tensors
from errbar.backends.torch.network import ModuleNetwork
from errbar.backends.torch.runner import suspend_autocast, wrap_module_errors
from errbar.core.posterior import Posterior
from errbar.errors import ErrbarError
from errbar.predictive.base import Predictive
from errbar.predictive.chunks import OutputChunks, Outputs, take_output_rows
from errbar.predictive.classification import ClassificationPredictive
from errbar.predictive.transform import TargetTransform
from errbar.torch.predictive import PositionPredictive
from errbar.utils.arrays import log_sum_exp
from errbar.utils.batching import count_rows, take_rows

MAX_CHUNK_OUTPUTS = 2**16
"""The number of outputs in one chunk on a CPU, for each posterior sample."""
MAX_BLOCK_VALUES = 2**20
"""The number of sampled logits that are normalized together on a CPU."""

FlatBuilder = Callable[[np.ndarray | None], Predictive]
"""Returns the distribution of the observations under a boolean mask, or of all for None."""


@dataclass(frozen=True)
class Predictor:
    """Computes the predictive distributions of `posterior` for standardized inputs on its device.

    Attributes:
        posterior: The posterior over a `ModuleNetwork`.
        transform: The standardization of regression targets, or None.
    """

    posterior: Posterior
    transform: TargetTransform | None

    @property
    def network(self) -> ModuleNetwork:
        return cast(ModuleNetwork, self.posterior.network)

    def compute_outputs(self, x: Inputs) -> Outputs:
        """Return the posterior's outputs for `x`; raise if they are not finite."""
        with wrap_module_errors(), suspend_autocast(self.network.device):
            outputs = self.posterior.compute_outputs(x)
        if not outputs.values.amax() < math.inf:  # A logit of −∞ excludes a class, and is valid.
            raise ErrbarError("The module's outputs are not finite; check the inputs for NaN.")
        return outputs

    @torch.no_grad()
    def measure_positions(self, x: Inputs) -> tuple[int, ...]:
        """Return the shape (rows, *positions) of the observations of `x`."""
        if not (self.network.layout.output_format.position_ndim or isinstance(x, GraphInputs)):
            return (count_rows(x),)
        with wrap_module_errors():
            runner, row = self.network.runner, take_rows(x, slice(1))
            shape = runner.arrange_outputs(runner.call_module({}, row), row).shape
        return (shape[0] * count_rows(x), *shape[1:-1])

    def predict_inputs(self, x: Inputs) -> Predictive:
        """Return the distribution at `x`. A regression of rows is computed on demand."""
        is_plain, likelihood = self.network.layout.output_format.is_plain, self.posterior.likelihood
        if not is_plain or isinstance(x, GraphInputs) or likelihood.has_logit_outputs:
            return self.predict_batches([x])
        inputs = map_tensors(lambda t: t.detach().clone(), x)  # The caller may modify `x` later.

        @torch.inference_mode(False)
        @torch.no_grad()
        def compute_chunk(rows: slice) -> Outputs:
            outputs = self.compute_outputs(take_rows(inputs, rows))
            return map_tensors(self.network.to_numpy, outputs)

        chunks = OutputChunks(count_rows(inputs), compute_chunk)
        return likelihood.build_predictive(chunks, transform=self.transform)

    def predict_batches(self, batches: Iterable[Inputs]) -> Predictive:
        """Return the distribution of the rows of all `batches`, whose positions may differ."""
        build_flat, shapes = self.evaluate_batches(batches)
        output_format = self.network.layout.output_format
        if output_format.is_plain:
            return build_flat(None)
        extent = np.max(shapes, axis=0)[1:]
        masks = [
            np.pad(np.ones(shape, bool), [(0, 0), *((0, n) for n in extent - shape[1:])])
            for shape in shapes
        ]
        return PositionPredictive(build_flat, np.concatenate(masks), output_format)

    @torch.no_grad()
    def evaluate_batches(
        self, batches: Iterable[Inputs]
    ) -> tuple[FlatBuilder, list[tuple[int, ...]]]:
        """Run the posterior on `batches`; also return the `measure_positions` of each."""
        shapes, network, likelihood = [], self.network, self.posterior.likelihood

        def iter_outputs() -> Iterator[Outputs]:
            for x in batches:
                shapes.append(self.measure_positions(x))
                row_size = math.prod(shapes[-1][1:]) * network.output_count
                size = max(MAX_CHUNK_OUTPUTS * network.chunk_multiplier // row_size, 1)
                yield from map(self.compute_outputs, iter_chunks(x, size))
            if not shapes:
                raise ErrbarError("There are no rows to predict.")

        if likelihood.has_logit_outputs:
            return self._summarize_classes(iter_outputs()), shapes
        chunks = [map_tensors(network.to_numpy, outputs) for outputs in iter_outputs()]
        values, noises, variances = zip(*chunks, strict=True)
        variance = None if variances[0] is None else np.concatenate(variances, -2)
        outputs = Outputs(np.concatenate(values, 1), noises[0], variance)

        def build_flat(mask: np.ndarray | None) -> Predictive:
            selected = outputs if mask is None else take_output_rows(outputs, mask)
            chunks = OutputChunks.from_outputs(selected)
            return likelihood.build_predictive(chunks, transform=self.transform)

        return build_flat, shapes

    def _summarize_classes(self, chunks: Iterable[Outputs]) -> FlatBuilder:
        is_multilabel, summaries = not self.posterior.likelihood.has_softmax_link, []
        for logits, _, _ in chunks:
            block_values = MAX_BLOCK_VALUES * self.network.chunk_multiplier
            blocks = logits.split(max(block_values // logits[:, 0].numel(), 1), 1)
            results = zip(*(_average_logits(block, is_multilabel) for block in blocks), strict=True)
            summaries.append([self.network.to_numpy(torch.cat(result)) for result in results])
        log_probs, entropy = (np.concatenate(s, dtype=float) for s in zip(*summaries, strict=True))
        # The device may have normalized the probabilities in single precision.
        log_probs -= log_sum_exp(log_probs)
        dist = ClassificationPredictive.from_averages(log_probs, entropy, is_multilabel)
        return lambda mask: dist if mask is None else dist.take_rows(mask)


def _average_logits(logits: Tensor, is_multilabel: bool) -> tuple[Tensor, Tensor]:
    """Return the log of the mean probabilities and the mean entropy of (samples, rows, outputs).

    Their shapes are (rows, targets, classes) and (rows, targets).
    """
    by_row = logits.permute(1, 2, 0)
    if is_multilabel:
        by_row = torch.stack([torch.zeros_like(by_row), by_row], 2)
    else:
        by_row = by_row[:, None]
    # Kernels vectorize over the last axis, so that is the longer of the classes and the samples.
    class_axis, sample_axis = (3, 2) if by_row.shape[2] > len(logits) else (2, 3)
    log_probs = by_row.movedim(2, class_axis).log_softmax(class_axis).clamp_(min=-1e30)
    probs = log_probs.exp()
    entropy = -(probs * log_probs).sum(class_axis).mean(-1)
    # Where the sum underflows, its maximum term approximates its logarithm.
    log_total = probs.sum(sample_axis).log().maximum(log_probs.amax(sample_axis))
    return log_total - math.log(len(logits)), entropy
