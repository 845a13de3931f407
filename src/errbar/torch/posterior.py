"""A posterior over a module: prediction, sampling, calibration, saving and loading."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from importlib.metadata import version
from typing import Any, Self, cast

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor, nn
from torch.utils.data import DataLoader

from errbar.backends.torch.data import DataLike, as_data
from errbar.backends.torch.inputs import Inputs, InputsLike, as_inputs, map_tensors, split_batch
from errbar.backends.torch.network import ModuleNetwork
from errbar.backends.torch.runner import ModuleRunner, seed_global_generators
from errbar.core.posterior import Posterior
from errbar.errors import ErrbarError
from errbar.methods.base import Method
from errbar.methods.registry import METHODS, format_method_label, load_method_class
from errbar.predictive.base import Predictive, fit_calibration, squeeze_targets
from errbar.predictive.calibration import Calibration
from errbar.predictive.components import ComponentModel
from errbar.predictive.transform import TargetTransform
from errbar.serialization.model_file import read_model_file, wrap_load_errors, write_model_file
from errbar.serialization.registry import stored
from errbar.torch.distributions import (
    ObservationAxes,
    to_class_distribution,
    to_regression_distribution,
)
from errbar.torch.frozen import compute_fingerprint, list_frozen_names, verify_fingerprints
from errbar.torch.prediction import Predictor
from errbar.torch.samples import to_modules
from errbar.utils.arrays import get_widest_float
from errbar.utils.batching import count_rows
from errbar.utils.files import PathLike
from errbar.utils.limits import check_limit
from errbar.utils.random import as_seed
from errbar.utils.validation import validate_integer


@stored("module-posterior")
@dataclass(frozen=True, eq=False, repr=False)
class ModulePosterior:
    """The result of `fit`, `ensemble` or `load`. It has its own copy of the module.

    Attributes:
        posterior: The distribution over the flat weight vector, in standardized units.
        method: The settings of the method that was fitted.
        seed: The default seed of `sample_networks`, also used to iterate loaders. By default None,
            for a posterior that was fitted without `random_state`.
        calibration: The correction that `calibrate` fitted; None by default.
    """

    posterior: Posterior
    method: Method
    seed: int | None = None
    calibration: Calibration | None = None

    def __repr__(self) -> str:
        method, count = format_method_label(self.method), self.network.weight_count
        likelihood = self.posterior.likelihood.name
        return f"<{method} posterior over {count:,} weights, {likelihood} likelihood>"

    @property
    def network(self) -> ModuleNetwork:
        """The module as a function of the flat weight vector."""
        return cast(ModuleNetwork, self.posterior.network)

    @property
    def diagnostics(self) -> dict[str, Any]:
        """The method's diagnostics of the fit, as JSON values."""
        return self.posterior.diagnostics

    @property
    def history(self) -> dict[str, np.ndarray]:
        """The training objective by epoch; empty if the module was not trained."""
        return self.posterior.history

    @property
    def fixed_parameters(self) -> list[str]:
        """The names of the parameters without uncertainty: frozen, outside `subset`, or unused."""
        return self.network.fixed_parameters

    @property
    def target_transform(self) -> TargetTransform | None:
        """The standardization of regression targets; None if the likelihood has none."""
        likelihood, scaling = self.posterior.likelihood, self.network.scaling
        if not likelihood.standardizes_targets:
            return None
        means, identity = (
            slice(likelihood.target_count),
            TargetTransform.create_identity(likelihood.target_count),
        )
        return replace(identity, offset=scaling.offset[means], scale=scaling.scale[means])

    def moments(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Compute the marginal moments of the parameters that are not fixed.

        Returns:
            The mean and standard deviation of each parameter by name, in its shape and units.
        """
        network, (mean, std) = self.network, self.posterior.compute_moments()
        restore = network.scaling.restore_parameters
        means = restore(network.to_parameters(mean.clone()))
        stds = restore(network.unflatten_weights(std.clone()), is_std=True)
        for group in network.layout.groups:
            if group.padding_index is not None:
                stds[group.weight_name][group.padding_index] = 0
        return {name: (means[name], stds[name]) for name in means}

    @torch.inference_mode(False)
    def predict_dist(self, x: InputsLike | DataLoader[Any]) -> Predictive:
        """Predict a distribution for each row, or for each of its pixels, tokens or time steps.

        Args:
            x: Inputs in any form that `fit` accepts, or a DataLoader. A DataLoader is read once,
                in its own order, and targets in its batches are ignored.

        Returns:
            The predictive distribution, whose statistics are NumPy arrays.
        """
        if isinstance(x, DataLoader):
            with seed_global_generators(self.seed or 0, self.network.device):
                batches = (self._prepare_inputs(split_batch(batch)[0]) for batch in x)
                dist = self._predictor.predict_batches(batches)
        else:
            dist = self._predictor.predict_inputs(self._prepare_inputs(x))
        return dist.with_calibration(self.calibration)

    @property
    def _predictor(self) -> Predictor:
        return Predictor(self.posterior, self.target_transform)

    def __call__(self, x: InputsLike) -> torch.distributions.Distribution:
        """Predict the distribution of `predict_dist` as a PyTorch object.

        Args:
            x: Inputs in any form that `fit` accepts.

        Returns:
            A distribution that is differentiable in `x`. Its batch shape is (rows,) for one target
            and (rows, targets) for several; position axes are where the module has them.
        """
        likelihood, is_grad_enabled = self.posterior.likelihood, torch.is_grad_enabled()
        with torch.inference_mode(False), torch.set_grad_enabled(is_grad_enabled):
            inputs = self._prepare_inputs(x)
            outputs = self._predictor.compute_outputs(inputs)
            positions = self._predictor.measure_positions(inputs)
        axes = ObservationAxes(positions, self.network.layout.output_format.output_axis or -1)
        if likelihood.has_logit_outputs:
            return to_class_distribution(likelihood, outputs.values, self.calibration, axes)
        if not likelihood.has_identity_link:
            raise ErrbarError(
                f"The {likelihood.name} likelihood has no torch distribution; use predict_dist."
            )
        model, transform = (
            cast(ComponentModel, likelihood),
            cast(TargetTransform, self.target_transform),
        )
        return to_regression_distribution(model, outputs, transform, self.calibration, axes)

    def compute_mean_gradient(self, x: Tensor | np.ndarray, cotangents: np.ndarray) -> np.ndarray:
        """Differentiate the predictive mean with less memory than autograd through `self(x)`.

        Args:
            x: Floating-point inputs, with rows along the first axis.
            cotangents: (rows, targets), or (rows, classes) to weight the class probabilities.

        Returns:
            The gradient of `sum(cotangents * mean)` with respect to `x`, in the shape of `x`.
        """
        network, transform = self.network, self.target_transform
        grad_mean = network.asarray(cotangents * (transform.scale if transform else 1))
        inputs, scaling = self._prepare_inputs(x), network.scaling.input_scaling
        gradient = network.to_numpy(self.posterior.compute_mean_gradient(inputs, grad_mean))
        return gradient if scaling is None else gradient / scaling.scale.astype(gradient.dtype)

    def _prepare_inputs(self, x: InputsLike) -> Inputs:
        """Convert the user's `x` to standardized tensors on the module's device."""
        runner, scaling = self.network.runner, self.network.scaling.input_scaling
        inputs = map_tensors(lambda t: t.to(runner.device), as_inputs(x, runner.dtype))
        if count_rows(inputs) == 0:
            raise ErrbarError("There are no rows to predict.")
        return inputs if scaling is None else scaling(inputs)

    @torch.inference_mode(False)
    def sample_networks(
        self, count: int, random_state: int | np.random.Generator | None = None
    ) -> list[nn.Module]:
        """Sample deterministic networks from the posterior.

        Args:
            count: The number of networks.
            random_state: A seed or a NumPy generator. The default, None, returns the same networks
                at every call if `fit` had a `random_state`, and otherwise new ones.

        Returns:
            `count` copies of the module with sampled weights, in evaluation mode. They share one
            copy of the parameters with `requires_grad=False`.
        """
        validate_integer("count", count)
        tensors, shared_names = self.network.runner.tensors, list_frozen_names(self.network)
        byte_count = sum(tensors[name].nbytes for name in tensors.keys() - shared_names)
        check_limit("model bytes", count * byte_count, "the ensemble")
        rng = np.random.default_rng(self.seed if random_state is None else as_seed(random_state))
        samples = self.posterior.draw_samples(int(count), rng)
        return to_modules(cast(ModuleNetwork, samples.network), samples.thetas)

    @torch.inference_mode(False)
    def calibrate(
        self,
        data: DataLike,
        y: Tensor | ArrayLike | None = None,
        *,
        class_conditional: bool = False,
    ) -> Self:
        """Fit a temperature and conformal sets, or a scale factor and conformal intervals.

        Args:
            data: Held-out rows: a DataLoader, an (X, y) pair, or X if `y` is passed.
            y: The targets, as for `fit`. By default they are read from `data`.
            class_conditional: Whether prediction sets cover each class; False by default.

        Returns:
            A calibrated copy of this posterior.
        """
        runner, targets = self.network.runner, []
        rows = as_data(data if y is None else (data, y), runner.dtype, runner.device)
        rows = replace(rows, output_format=self.network.layout.output_format)

        def iter_inputs() -> Iterator[Inputs]:
            for x, raw in rows.iter_raw_batches(2048):
                targets.append(rows.flatten_targets(x, raw).cpu())
                yield self._prepare_inputs(x)

        with seed_global_generators(self.seed or 0, runner.device):
            build_flat = self._predictor.evaluate_batches(iter_inputs())[0]
        values = torch.cat(targets).numpy()
        is_observed = ~np.isnan(values).any(axis=1)
        values = values[is_observed]
        if self.posterior.likelihood.has_softmax_link and values.shape[1] > 1:
            # A class that is sampled from each soft label has the same expected log-likelihood.
            uniforms = np.random.default_rng(0).random((len(values), 1))
            values = (values.cumsum(axis=1)[:, :-1] <= uniforms).sum(axis=1, keepdims=True)
        if not len(values):
            raise ErrbarError("There are no rows to calibrate on.")
        dist = build_flat(is_observed)
        calibration = fit_calibration(dist, squeeze_targets(values), class_conditional)
        return replace(self, calibration=calibration)

    def save(self, path: PathLike, *, include_frozen: bool = False) -> None:
        """Write a safetensors file with the weights and buffers, but none of the module's code.

        Args:
            path: The output file. An existing file is replaced atomically.
            include_frozen: Whether to store the parameters with `requires_grad=False`. By default
                the file has only their fingerprints, and `load` takes them from its `net`.
        """
        network, runner = self.network, self.network.runner
        groups = [group for group in network.layout.groups if group.padding_index is None]
        frozen_names = [] if include_frozen else list_frozen_names(network)
        omitted = {*frozen_names, *(name for group in groups for name in group.names)}
        fixed = {name: value for name, value in runner.tensors.items() if name not in omitted}
        about = {
            "kind": "module",
            "method": self.method.name,
            "errbar": version("errbar"),
            "shapes": runner.shapes,
            "dtype": str(network.dtype),
            "trainable": runner.trainable_names,
            "fingerprints": {
                name: compute_fingerprint(runner.tensors[name]) for name in frozen_names
            },
        }
        supplied = {"module": runner}
        write_model_file(path, (self, fixed), about, supplied=supplied, to_numpy=network.to_numpy)


@torch.inference_mode(False)
def load(path: PathLike, net: nn.Module) -> ModulePosterior:
    """Read a posterior that `ModulePosterior.save` wrote.

    Args:
        path: The safetensors file.
        net: A module of the saved architecture. It supplies the code, device and dtype, and any
            frozen parameters that the file omits. It is not modified.

    Returns:
        The posterior, with its own copy of `net`.
    """
    file, runner = read_model_file(path), ModuleRunner(net)
    if file.about.get("kind") != "module":
        raise ErrbarError(f"{path} is not a PyTorch posterior; read it with errbar.load")
    with wrap_load_errors(path):
        saved_shapes = dict(file.about["shapes"])
        for aliases in list(runner.aliases.values()):  # The fit may have untied a head.
            runner.untie_parameters([alias for alias in aliases[1:] if alias in saved_shapes])
        fingerprints = dict(file.about.get("fingerprints", {}))
        runner.trainable_names = list(file.about.get("trainable", runner.trainable_names))
        if unknown := {*fingerprints, *runner.trainable_names} - {*saved_shapes, *runner.shapes}:
            raise KeyError(min(unknown))
    for name in sorted(saved_shapes.keys() | runner.shapes.keys()):
        if (expected := saved_shapes.get(name)) != (actual := runner.shapes.get(name)):
            raise ErrbarError(
                f"{path} was saved from another architecture: {name} has shape {expected} "
                f"in the file and {actual} in net"
            )
    verify_fingerprints(runner, fingerprints, path)
    if (method := str(file.about.get("method"))) in METHODS:
        load_method_class(method)  # Importing a method registers its stored types.

    def from_numpy(array: np.ndarray) -> Tensor:
        tensor = torch.from_numpy(array)
        if str(tensor.dtype) == file.about.get("dtype"):
            tensor = tensor.to(torch.promote_types(runner.dtype, torch.float32))
        elif tensor.dtype == torch.float64:
            tensor = tensor.to(get_widest_float(torch.empty(0, device=runner.device)))
        return tensor.to(runner.device)

    contents = file.deserialize_model(supplied={"module": runner}, from_numpy=from_numpy)
    with wrap_load_errors(path):
        posterior, fixed = contents
        runner.assign_tensors(fixed)
        runner.output_format = posterior.network.layout.output_format
        posterior.moments()  # Raises now if the stored shapes are inconsistent.
    return posterior
