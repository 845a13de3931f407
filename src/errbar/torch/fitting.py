"""Fitting a posterior over a user's module."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from itertools import islice
from typing import cast

import numpy as np
import torch
from torch import nn
from torch.utils.data import DistributedSampler

from errbar.backends.torch.batch_norm import find_batch_norm_buffers
from errbar.backends.torch.data import DataLike, ModuleData, TensorData, as_data
from errbar.backends.torch.graphs import GraphInputs
from errbar.backends.torch.initialization import reset_running_statistics
from errbar.backends.torch.inputs import list_tensors, map_tensors
from errbar.backends.torch.network import ModuleNetwork
from errbar.backends.torch.runner import (
    ModuleRunner,
    seed_global_generators,
    suspend_autocast,
    wrap_module_errors,
)
from errbar.backends.torch.scaling import ModuleScaling, find_heads, fit_input_scaling
from errbar.backends.torch.tracing.axes import trace_output_format
from errbar.backends.torch.tracing.layout import trace_layout
from errbar.backends.torch.tracing.partition import Subset
from errbar.core.data import Data
from errbar.core.posterior import Posterior
from errbar.errors import ErrbarError
from errbar.likelihoods.base import Likelihood
from errbar.methods.base import Method
from errbar.methods.laplace import Laplace
from errbar.methods.laplace.posterior import LaplacePosterior
from errbar.methods.map_based import MAPBasedMethod
from errbar.methods.registry import resolve_method
from errbar.torch.initial_noise import estimate_initial_noise
from errbar.torch.monitoring import create_monitor, monitor_training
from errbar.torch.posterior import ModulePosterior
from errbar.torch.refreshed import refresh_statistics
from errbar.torch.targets import (
    compute_residuals,
    get_first_batch,
    has_signed_outputs,
    is_trained,
    resolve_targets,
    summarize_targets,
    validate_targets,
)
from errbar.training.monitor import Callback
from errbar.training.noise_correlation import add_noise_correlation
from errbar.utils.random import as_seed

MAX_NUMBA_WEIGHT_COUNT = 100_000
"""Above this, PyTorch's per-step overhead is negligible, and PyTorch uses more cores."""
TRACE_BATCH_SIZE, TRACE_BATCH_COUNT = 13, 8
"""The batches that are checked for routing. They are small: memory per row is not yet known."""
MAX_REFIT_WEIGHT_COUNT, MAX_REFIT_ROW_COUNT = 1_000_000, 20_000
"""Up to these sizes, a fit of all weights sets the noise of a last-layer regression."""

logger = logging.getLogger(__name__)


@torch.inference_mode(False)
@torch.enable_grad()
def fit(
    net: nn.Module,
    data: DataLike,
    method: str | Method = "laplace",
    likelihood: str = "auto",
    *,
    validation_data: DataLike | None = None,
    subset: Subset = "all",
    class_axis: int | None = None,
    ignore_index: int | None = -100,
    distributed: bool | None = None,
    callbacks: Iterable[Callback] = (),
    progress: bool = False,
    early_stopping_epochs: int | None = None,
    random_state: int | np.random.Generator | None = None,
) -> ModulePosterior:
    """Fit a posterior over the weights of `net`.

    Args:
        net: A module that returns a tensor, rows first, or an object with such `logits`. It is not
            modified. `laplace` treats it as trained; other methods train a copy from its weights.
        data: A DataLoader or an (X, y) pair. X is a tensor or array with rows along the first
            axis, or a tuple or dict of them. y has the shape of the outputs, or that shape
            without `class_axis`. NaN marks a missing target.
        method: A name such as `"pvi"` or `"renyi:alpha=0"`, or a settings object; `"laplace"` by
            default.
        likelihood: `"gaussian"`, `"heteroscedastic"`, `"student-t"`, `"mixture"`,
            `"categorical"` or `"bernoulli"`. The default, `"auto"`, infers the first or one of
            the last two from the targets and the number of outputs.
        validation_data: Rows that `net` was not trained on, in any form that `data` accepts.
            Training stops early by their NLL and keeps its best epoch, and `laplace` tunes its
            prior and noise on them. By default no rows are held out.
        subset: `"all"` (the default), `"last-layer"`, or names of layers or parameters. Other
            parameters stay fixed, as do those with `requires_grad=False`.
        class_axis: The axis of the outputs that holds the classes or targets; every other axis
            after the rows indexes positions, such as pixels. By default it is inferred.
        ignore_index: The class label that marks a missing target; -100 by default.
        distributed: Whether each `torch.distributed` rank holds a shard of the rows. By default,
            True if `data` has a `DistributedSampler`.
        callbacks: Functions that receive an `EpochReport` after each epoch; none by default. One
            that returns True ends the current optimization.
        progress: Whether to show a progress bar for each run on stderr; False by default.
        early_stopping_epochs: The epochs without a lower NLL of `validation_data` after which a
            run ends. By default a fifth of the run, and at least 5.
        random_state: A seed or a NumPy generator. The default, None, gives an unpredictable seed.
            The state of the global generators is preserved.

    Returns:
        The posterior, with its own copy of `net`.
    """
    settings, rng = resolve_method(method), np.random.default_rng(as_seed(random_state))
    if not settings.supports_modules:
        raise ErrbarError(f"{settings.name} builds its own network, so it cannot take a module.")
    if validation_data is not None and settings.requires_relu_stack:
        raise ErrbarError(
            f"validation_data does not apply to {settings.name}; pass those rows to the "
            "posterior's calibrate method instead."
        )
    if early_stopping_epochs is not None and validation_data is None:
        raise ErrbarError("early_stopping_epochs must be None without validation_data.")
    monitor = create_monitor(callbacks, early_stopping_epochs)
    is_post_hoc, is_laplace = settings.uses_pretrained_weights, isinstance(settings, Laplace)
    full_subset = None
    if is_post_hoc and settings != settings.with_all_weights():
        settings = settings.with_all_weights()
        full_subset, subset = subset, "last-layer"
    if distributed is None:
        distributed = isinstance(getattr(data, "sampler", None), DistributedSampler)
    if distributed and not (is_post_hoc and is_laplace and torch.distributed.is_initialized()):
        raise ErrbarError(
            "A distributed fit needs a process group, and laplace on a trained module; "
            "pass distributed=False to fit this rank's rows only."
        )

    runner = ModuleRunner(net)
    with (
        seed_global_generators(int(rng.integers(2**63)), runner.device),
        suspend_autocast(runner.device) as runner.autocast_dtype,
    ):
        standardize = not settings.has_explicit_noise
        network, model, rows = prepare_fit(
            runner, data, likelihood, subset, distributed, standardize, class_axis, ignore_index
        )
        if is_post_hoc and not network.pretrained:
            logger.warning(
                f"The module predicts little better than a constant. {settings.name} treats it as "
                f"trained; {settings.name}:epochs=N trains it first."
            )
        network = replace(network, pretrained=is_post_hoc or network.pretrained)
        if not settings.has_explicit_prior:
            if not is_post_hoc:
                network = _standardize_inputs(network, rows)
                rows = replace(rows, input_transform=network.scaling.input_scaling)
            if model.standardizes_targets:
                network = _standardize_heads(network, model, rows)
        if settings.reinitializes_weights:
            parameters = network.to_parameters(network.initialize_weights(rng, reinitialize=True))
            reset_running_statistics(runner, parameters, get_first_batch(network, rows)[0])
        # Batch statistics add noise, which a trained regression would mistake for that of its rows.
        is_trained_regression = network.pretrained and model.task == "regression"
        if not is_post_hoc and (settings.reinitializes_weights or not is_trained_regression):
            buffer_names = find_batch_norm_buffers(network, next(rows.iter_batches(8))[0])
            network = replace(network, batch_norm_buffers=buffer_names)
        is_relu_mlp = network.is_mlp and network.layout.mlp_activation == "relu"
        if settings.requires_relu_stack and not is_relu_mlp:
            raise ErrbarError(
                f"{settings.name} needs a sequence of Linear layers with biases and ReLUs between "
                "them, all trainable; for any other module use laplace or pvi."
            )
        # `pbp` and the MAP-based methods estimate the noise without gradient steps.
        if not (isinstance(settings, MAPBasedMethod) or settings.requires_relu_stack):
            scales = estimate_initial_noise(network, model, rows, rng)
            network = replace(network, initial_noise_scales=scales)
        use_numba = not settings.uses_module_dropout and _can_use_numba(network, model, rows)
        network = replace(network, use_numba=use_numba)
        if validation_data is not None:
            monitor.validation = _prepare_validation(validation_data, network, model, rows)
            full_subset = None
        with monitor_training(monitor, settings.name if progress else None):
            posterior = _fit_network(settings, network, model, rows, monitor.validation, rng)
        posterior = add_noise_correlation(posterior, rows, rng)
    if full_subset and full_subset != "last-layer" and isinstance(posterior, LaplacePosterior):
        posterior = _refit_noise(posterior, net, data, cast(Laplace, settings), full_subset, rng)
    seed = None if random_state is None else int(rng.integers(2**32))
    return ModulePosterior(posterior, settings, seed)


def _fit_network(
    settings: Method,
    network: ModuleNetwork,
    likelihood: Likelihood,
    data: ModuleData,
    validation: Data | None,
    rng: np.random.Generator,
) -> Posterior:
    """Run `settings.fit`, and refresh the batch norm statistics of its samples."""
    if isinstance(settings, Laplace):
        return settings.fit(network, likelihood, data, rng, validation)
    posterior = settings.fit(network, likelihood, data, rng)
    epoch_count = max(posterior.history.get("epoch", [0])) * posterior.diagnostics.get("chains", 1)
    learns_noise = not (isinstance(settings, MAPBasedMethod) or settings.has_explicit_noise)
    return refresh_statistics(posterior, data, rng, epoch_count, learns_noise)


def _prepare_validation(
    data: DataLike, network: ModuleNetwork, likelihood: Likelihood, training: ModuleData
) -> ModuleData:
    """Check the validation rows `data`, and standardize them as `training` is standardized."""
    try:
        rows = as_data(data, training.dtype, training.device)
        if not rows.row_count:
            raise ErrbarError("It must have at least two rows, not 0.")
        rows = replace(
            rows,
            target_offset=training.target_offset,
            target_scale=training.target_scale,
            input_transform=training.input_transform,
            output_format=training.output_format,
            position_count=training.position_count,
        )
        with wrap_module_errors():
            summary = summarize_targets(network, rows)
            validate_targets(likelihood, summary)
            rows = replace(rows, has_missing_targets=summary.has_missing)
            network.run({}, get_first_batch(network, rows)[0])
    except ErrbarError as error:
        raise ErrbarError(f"validation_data is invalid: {error}") from error
    return rows


def _refit_noise(
    posterior: LaplacePosterior,
    net: nn.Module,
    data: DataLike,
    settings: Laplace,
    subset: Subset,
    rng: np.random.Generator,
) -> LaplacePosterior:
    """Widen a last-layer `posterior` to match a fit of `subset`, which detects overfitting."""
    weight_count = sum(p.numel() for p in net.parameters() if p.requires_grad)
    is_small = weight_count <= MAX_REFIT_WEIGHT_COUNT and posterior.row_count <= MAX_REFIT_ROW_COUNT
    if not (
        posterior.likelihood.is_homoscedastic_gaussian
        and settings.tunes_all_hyperparameters
        and settings.resolve_preset().last_layer_widening
        and is_small
    ):
        return posterior
    method = Laplace(max_memory=settings.max_memory)
    network = cast(ModuleNetwork, posterior.network)
    output_format = network.layout.output_format
    try:
        refitted = fit(
            net,
            data,
            method,
            "gaussian",
            subset=subset,
            class_axis=output_format.output_axis if output_format.position_ndim else None,
            distributed=network.distributed,
            random_state=rng,
        )
    except ErrbarError as error:  # Last-layer Laplace must still work for such a module.
        logger.warning("The noise estimate ignores overfitting before the last layer. %s", error)
        return posterior
    return posterior.match_expected_error(cast(LaplacePosterior, refitted.posterior))


def prepare_fit(
    runner: ModuleRunner,
    data: DataLike,
    likelihood: str,
    subset: Subset = "all",
    distributed: bool = False,
    standardize: bool = True,
    class_axis: int | None = None,
    ignore_index: int | None = -100,
) -> tuple[ModuleNetwork, Likelihood, ModuleData]:
    """Trace `runner` on `data`, and return the network, likelihood and data for `Method.fit`.

    Regression targets are standardized if `standardize`. See `fit` for the other arguments.
    """
    rows = as_data(data, runner.dtype, runner.device)
    if not rows.row_count:
        raise ErrbarError("data must have at least two rows, not 0.")
    with wrap_module_errors():
        x, y = next(rows.iter_raw_batches(TRACE_BATCH_SIZE))
    problem = "The module failed on these inputs"
    if len(tensors := list_tensors(x)) > 1 and any(
        t.shape[1:] == (rows.row_count,) for t in tensors
    ):
        problem += " (if one is an adjacency matrix, wrap them in GraphInputs)"
    with wrap_module_errors(problem):
        x = map_tensors(rows.move_to_device, x)
        runner.output_format = trace_output_format(runner, x, y, class_axis)
        rows = replace(rows, output_format=runner.output_format)
        if not isinstance(x, GraphInputs):  # A graph batch holds an unknown number of rows.
            rows = replace(rows, position_count=len(rows.flatten_targets(x, y)) // len(y))
        batches = [x for x, _, _ in islice(rows.iter_batches(TRACE_BATCH_SIZE), TRACE_BATCH_COUNT)]
        layout = trace_layout(runner, batches, subset)
    identity = ModuleScaling(np.zeros(layout.output_count), np.ones(layout.output_count))
    network = ModuleNetwork(runner, layout, identity, distributed=distributed)
    model, rows, summary = resolve_targets(likelihood, network, rows, ignore_index)
    network = replace(network, layout=replace(layout, output_format=rows.output_format))
    if model.standardizes_targets and standardize:
        mean, std = summary.mean, summary.std
        network = replace(network, scaling=ModuleScaling.from_targets(model, mean, std))
        rows = replace(rows, target_offset=torch.tensor(mean), target_scale=torch.tensor(std))
    if fixed_names := network.fixed_parameters:
        logger.info("%d parameter(s) stay fixed; `fixed_parameters` lists them.", len(fixed_names))
    return replace(network, pretrained=is_trained(network, model, rows)), model, rows


def _standardize_heads(
    network: ModuleNetwork, model: Likelihood, data: ModuleData
) -> ModuleNetwork:
    runner, batch = network.runner, get_first_batch(network, data)
    scaling = replace(network.scaling, heads=find_heads(runner, network.layout.groups, batch[0]))
    has_positions = network.layout.output_format.position_ndim > 0
    if has_positions and not (scaling.heads or network.pretrained):
        # No layer has a unit for each target, as after a reshape or an upsampling.
        scaling = replace(scaling, is_appended=has_signed_outputs(network, batch[0]))
    folded = replace(network, scaling=scaling)
    # An untrained head is left unchanged if its outputs fit better when read as standardized.
    error, folded_error = (
        compute_residuals(model, n.run({}, batch[0]), batch).norm() for n in (network, folded)
    )
    if scaling.is_appended and folded_error > 2 * error:  # The outputs have the targets' scale.
        return network
    if network.pretrained or error <= folded_error:
        runner.assign_tensors(scaling.standardize_heads(runner.parameters))
    return folded


def _standardize_inputs(network: ModuleNetwork, data: ModuleData) -> ModuleNetwork:
    scaling = fit_input_scaling(network.runner, network.layout.groups, data)
    if scaling is not None and network.pretrained:
        network.runner.assign_tensors(scaling.standardize_layer(network.runner.parameters))
    return replace(network, scaling=replace(network.scaling, input_scaling=scaling))


def _can_use_numba(network: ModuleNetwork, likelihood: Likelihood, data: ModuleData) -> bool:
    is_small_mlp = network.is_mlp and network.weight_count <= MAX_NUMBA_WEIGHT_COUNT
    is_supported = network.device.type == "cpu" and network.dtype == network.runner.dtype
    if not (is_small_mlp and is_supported and isinstance(data, TensorData)):
        return False
    y = next(data.iter_batches(data.row_count))[1]  # The kernels take no soft labels and no NaN.
    return y.shape[1] == likelihood.target_count and not y.isnan().any()
