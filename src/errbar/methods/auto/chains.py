"""Training of the Langevin members: their features, their cross-fitted chains and their samples."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from errbar.backends.mixed.features import FeatureLayer
from errbar.backends.mixed.network import append_features
from errbar.backends.numba.perceptron import Perceptron
from errbar.core.data import ArrayData
from errbar.likelihoods.base import Likelihood
from errbar.methods.auto.binning import build_quantile_bins
from errbar.methods.auto.centering import center_biases
from errbar.methods.auto.kernel_features import (
    KernelFeatures,
    build_kernel_targets,
    fit_kernel_features,
)
from errbar.methods.auto.recipe import ChainSpec, KernelSpec, compute_chain_effort
from errbar.methods.auto.stacking import HeldOutOutputs, Recalibration
from errbar.methods.auto.warping import fit_warp_layer
from errbar.methods.mcmc.langevin_chain import LangevinChain, LangevinTrace
from errbar.training.priors import HierarchicalPrior
from errbar.training.schedules import plan_training
from errbar.utils.parallel import parallel_map

MIN_FOLD_STEP_COUNT = 500
"""The folds share an architecture's steps, down to this many for each."""


@dataclass(frozen=True, eq=False)
class FeatureSet:
    """The fixed layers that the members share, and their values on the training rows.

    Attributes:
        rows: The training rows.
        folds: The row indices of each validation fold.
        layers: The warp, if any input needs one, and then the kernels.
        warped_columns: The index among the features of each input, or of its warp.
        warped_x: The values of those features, (rows, inputs).
        kernels: For each process, the indices of its features and their training values.
    """

    rows: ArrayData
    folds: Sequence[np.ndarray]
    layers: tuple[FeatureLayer, ...]
    warped_columns: np.ndarray
    warped_x: np.ndarray
    kernels: dict[KernelSpec, tuple[np.ndarray, KernelFeatures]]

    @classmethod
    def fit(
        cls,
        rows: ArrayData,
        likelihood: Likelihood,
        specs: Sequence[ChainSpec],
        folds: Sequence[np.ndarray],
        rng: np.random.Generator,
    ) -> Self:
        """Fit the layers that `specs` use."""
        feature_count, x = rows.x.shape[1], rows.x
        columns, layers = np.arange(feature_count), list[FeatureLayer]()
        if any(spec.use_warp for spec in specs) and (warp := fit_warp_layer(x, rng)):
            columns[warp.columns] = feature_count + np.arange(warp.feature_count)
            x, layers = append_features([warp], x).take(columns, axis=1), [warp]
            feature_count += warp.feature_count

        def fit_kernel(task: tuple[KernelSpec, np.random.Generator]) -> KernelFeatures:
            (smoothness, use_indicators), kernel_rng = task
            targets = build_kernel_targets(rows.y, likelihood, use_indicators)
            kernel_rows = ArrayData(x, targets, rows.weight)
            return fit_kernel_features(kernel_rows, columns, folds, smoothness, kernel_rng)

        kernel_specs, kernels = sorted({spec.kernel for spec in specs if spec.kernel}), {}
        tasks = zip(kernel_specs, rng.spawn(len(kernel_specs)), strict=True)
        for kernel_spec, fitted in zip(kernel_specs, parallel_map(fit_kernel, tasks), strict=True):
            kernels[kernel_spec] = feature_count + np.arange(fitted.layer.feature_count), fitted
            layers.append(fitted.layer)
            feature_count += fitted.layer.feature_count
        return cls(rows, folds, tuple(layers), columns, x, kernels)

    def get_columns(self, spec: ChainSpec) -> np.ndarray:
        """Return the indices of the features that `spec` reads."""
        columns = self.warped_columns if spec.use_warp else np.arange(len(self.warped_columns))
        return np.append(columns, self.kernels[spec.kernel][0]) if spec.kernel else columns

    def build_rows(self, spec: ChainSpec, fold_index: int | None = None) -> ArrayData:
        """Return all rows with the inputs of `spec`, which omit the targets of the given fold."""
        x = self.warped_x if spec.use_warp else self.rows.x
        if spec.kernel:
            _, values, fold_values = self.kernels[spec.kernel][1]
            x = np.hstack([x, values if fold_index is None else fold_values[fold_index]])
        return ArrayData(x, self.rows.y, self.rows.weight)


class ChainMember(NamedTuple):
    """One architecture and the results of its chains.

    Attributes:
        name: The name of its `ChainSpec`.
        network: The architecture.
        columns: The indices of the features that `network` reads.
        likelihood: The likelihood.
        epochs: The length of each chain.
        traces: The chains, which cycle through the folds.
        held_out: The outputs on each fold.
    """

    name: str
    network: Perceptron
    columns: np.ndarray
    likelihood: Likelihood
    epochs: int
    traces: list[LangevinTrace]
    held_out: list[HeldOutOutputs]

    def select_thetas(self, count: int, recalibration: Recalibration) -> np.ndarray:
        """Return at most `count` evenly spaced samples, with `recalibration` in the last layer."""
        thetas = np.concatenate([trace.thetas for trace in self.traces])
        thetas = thetas[np.unique(np.linspace(len(thetas) - 1, 0, count).round().astype(int))]
        matrices = self.network.blocks[-1].get_matrix(thetas)
        matrices[..., :-1] *= recalibration.logit_factor
        matrices[..., -1] = recalibration.adjust_outputs(matrices[..., -1], self.likelihood)
        return thetas


def run_chain_members(
    specs: Sequence[ChainSpec],
    features: FeatureSet,
    likelihood: Likelihood,
    effort: float,
    epochs: int | None,
    sample_count: int,
    rng: np.random.Generator,
) -> list[ChainMember]:
    """Run chains for each of `specs`, each of which holds out one fold during its burn-in.

    Args:
        specs: The architectures.
        features: The training rows, the folds and the shared features.
        likelihood: The likelihood.
        effort: Multiplies the time budget. Above 2, it also increases the number of chains.
        epochs: The epochs of each chain, or None to derive them from `effort`.
        sample_count: The samples that each member must be able to supply.
        rng: The source of the chains' generators.
    """
    folds, row_count = features.folds, features.rows.row_count
    fold_count, repeat_count = max(len(folds), 1), max(round(math.sqrt(effort / 2)), 1)
    chain_count = fold_count * repeat_count
    effort *= compute_chain_effort(row_count) / repeat_count
    networks, plans = [], []
    for spec in specs:
        x = features.build_rows(spec).x
        bins = build_quantile_bins(x, rng) if spec.use_bins else None
        shape = x.shape[1], spec.hidden_sizes, likelihood.output_count
        networks.append(Perceptron(*shape, spec.activation, bins))
        plan = plan_training(networks[-1], row_count, epochs, spec.batch_size, effort * spec.effort)
        min_epochs = min(plan.epochs, MIN_FOLD_STEP_COUNT / math.ceil(row_count / spec.batch_size))
        plans.append(plan._replace(epochs=math.ceil(max(plan.epochs / fold_count, min_epochs))))

    def run_chain(
        task: tuple[tuple[int, int], np.random.Generator],
    ) -> tuple[LangevinTrace, HeldOutOutputs | None]:
        (spec_index, chain_index), chain_rng = task
        spec, network, holdout = specs[spec_index], networks[spec_index], None
        if folds:
            fold_index = chain_index % len(folds)
            rows, fold = features.build_rows(spec, fold_index), folds[fold_index]
            holdout = rows.take_rows(np.delete(np.arange(row_count), fold)), rows.take_rows(fold)
        trace = LangevinChain(
            network,
            likelihood,
            features.build_rows(spec),
            HierarchicalPrior.from_network(network, spec.signal_variance, spec.output_gain),
            plans[spec_index],
            math.ceil(sample_count / chain_count),
            early_stopping=False,
            holdout=holdout,
        ).run_sampling(chain_rng)
        if likelihood.has_identity_link:
            center_biases(network, trace.thetas, features.build_rows(spec))
        if holdout is None:
            return trace, None
        if likelihood.has_identity_link:
            center_biases(network, trace.holdout_thetas, holdout[0])
        values = network.compute_outputs(trace.holdout_thetas, holdout[1].x)
        noise = trace.holdout_thetas[:, network.weight_count :]
        return trace, HeldOutOutputs(values, noise, holdout[1].y)

    indices = list(np.ndindex(len(specs), chain_count))
    results = parallel_map(run_chain, zip(indices, rng.spawn(len(indices)), strict=True))
    members = []
    for index, (spec, network, plan) in enumerate(zip(specs, networks, plans, strict=True)):
        traces, outputs = zip(*results[index * chain_count :][:chain_count], strict=True)
        held_out = [_merge_outputs(outputs[fold :: len(folds)]) for fold in range(len(folds))]
        arguments = network, features.get_columns(spec), likelihood, plan.epochs
        members.append(ChainMember(spec.name, *arguments, list(traces), held_out))
    return members


def _merge_outputs(outputs: Sequence[HeldOutOutputs]) -> HeldOutOutputs:
    """Concatenate the samples of several chains that hold out the same fold."""
    values, noise, y = zip(*outputs, strict=True)
    return HeldOutOutputs(np.concatenate(values), np.concatenate(noise), y[0])
