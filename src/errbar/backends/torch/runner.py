"""Copying a user's module, and calling the copy with substituted parameters."""

import copy
import inspect
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.func import functional_call

from errbar.backends.torch.graphs import GraphInputs
from errbar.backends.torch.inputs import Inputs, list_tensors, map_tensors
from errbar.backends.torch.interception import (
    DropoutSampler,
    InputGradientError,
    LayerHook,
    LayerInterceptor,
)
from errbar.backends.torch.output_format import OutputFormat
from errbar.errors import ErrbarError
from errbar.utils.batching import count_rows

Parameters = Mapping[str, Tensor]

# `functional_call` mutates the module's parameters while it runs.
_functional_call_lock = threading.RLock()


class ModuleRunner:
    """A private copy of `module`, in evaluation mode, as a function of its parameters.

    Attributes:
        module: The copy, with gradients disabled.
        parameters: Its parameters by name.
        trainable_names: The names of the parameters that required a gradient in the original.
        tensors: Its parameters and buffers by name.
        shapes: The shape of each of `tensors`.
        aliases: All qualified names of each of `tensors`; a tied tensor has several.
        autocast_dtype: The dtype of an autocast context around training passes; None by default.
        differentiates_inputs: Whether a call so far has used `torch.autograd.grad`.
        output_format: The mapping of the outputs to observations; initially one for each row.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module = copy_module(module).eval()
        self.parameters = dict(self.module.named_parameters())
        if not self.parameters:
            raise ErrbarError("The module has no parameters.")
        if any(map(nn.parameter.is_lazy, self.parameters.values())):
            raise ErrbarError("The module has lazy parameters; call it on one batch first.")
        self.trainable_names = [name for name, p in self.parameters.items() if p.requires_grad]
        self.module.requires_grad_(False)
        first = max(self.parameters.values(), key=Tensor.is_floating_point)
        self.dtype, self.device = first.dtype, first.device

        self._index_tensors()
        self.output_format = OutputFormat()
        self.autocast_dtype: torch.dtype | None = None
        self.differentiates_inputs = False
        self._signature = inspect.signature(self.module.forward)
        # cuDNN's recurrent layers have no gradient in evaluation mode, and they move their weights
        # out of the flat vector.
        self._disables_cudnn = first.is_cuda and bool(_list_recurrent_layers(self.module))

    def _index_tensors(self) -> None:
        self.parameters = dict(self.module.named_parameters())
        self.tensors = get_named_tensors(self.module)
        self.shapes = {name: list(tensor.shape) for name, tensor in self.tensors.items()}
        names = {id(tensor): name for name, tensor in self.tensors.items()}
        self.aliases: dict[str, list[str]] = {name: [] for name in self.tensors}
        for prefix, submodule in self.module.named_modules():
            for iter_members in (submodule.named_parameters, submodule.named_buffers):
                for alias, tensor in iter_members(prefix, recurse=False, remove_duplicate=False):
                    self.aliases[names[id(tensor)]].append(alias)
            if isinstance(submodule, nn.Embedding | nn.EmbeddingBag):
                submodule.sparse = False

    def untie_parameters(self, aliases: Iterable[str]) -> None:
        """Give each of `aliases` its own trainable copy of the parameter that it shares."""
        for alias in aliases:
            path, _, name = alias.rpartition(".")
            layer = self.module.get_submodule(path)
            setattr(layer, name, nn.Parameter(getattr(layer, name).clone(), requires_grad=False))
            trainable = {other for key in self.trainable_names for other in self.aliases[key]}
            self._index_tensors()
            self.trainable_names = [key for key in self.parameters if key in trainable | {alias}]

    def __call__(
        self,
        parameters: Parameters,
        x: Inputs,
        hook: LayerHook | None = None,
        dropout: DropoutSampler | None = None,
        *,
        autocast: bool = False,
    ) -> Tensor:
        """Return the outputs of `call_module` as (observations, outputs)."""
        outputs = self.call_module(parameters, x, hook, dropout, autocast=autocast)
        return self.arrange_outputs(outputs, x).flatten(0, -2)

    def arrange_outputs(self, outputs: Tensor, x: Inputs) -> Tensor:
        """Return the `outputs` of `call_module` for `x` as (rows, *positions, outputs)."""
        row_count = len(torch.atleast_1d(outputs)) if isinstance(x, GraphInputs) else count_rows(x)
        return self.output_format.arrange_outputs(outputs, row_count)

    def call_module(
        self,
        parameters: Parameters,
        x: Inputs,
        hook: LayerHook | None = None,
        dropout: DropoutSampler | None = None,
        *,
        autocast: bool = False,
    ) -> Tensor:
        """Return the module's outputs for `x`, in its own shape.

        `parameters` replace the module's own. `hook` and `dropout` go to `LayerInterceptor`. Unless
        `autocast`, regions that the module runs under autocast use at least float32.
        """
        full_precision = self.device.type, torch.promote_types(self.dtype, torch.float32)
        interceptor = LayerInterceptor(
            hook, dropout, None if autocast else full_precision, self.differentiates_inputs
        )
        dtype = self.autocast_dtype if autocast else None
        with torch.autocast(self.device.type, dtype) if dtype else nullcontext():
            if self.differentiates_inputs:
                return self._run_with_input_gradients(parameters, x, interceptor)
            with suppress(InputGradientError):
                return self._run_module(parameters, x, interceptor)
        self.differentiates_inputs = True
        return self.call_module(parameters, x, hook, dropout, autocast=autocast)

    def _run_with_input_gradients(
        self, parameters: Parameters, x: Inputs, interceptor: LayerInterceptor
    ) -> Tensor:
        """Run a module that calls `torch.autograd.grad`, whatever the caller's grad mode."""
        has_leaf = any(t.requires_grad for t in (*parameters.values(), *list_tensors(x)))
        needs_graph = torch.is_grad_enabled() and (has_leaf or interceptor.hook is not None)
        with torch.enable_grad():
            x = map_tensors(_require_gradient, x)
            outputs = self._run_module(parameters, x, interceptor)
        return outputs if needs_graph else outputs.detach()

    def _run_module(
        self, parameters: Parameters, x: Inputs, interceptor: LayerInterceptor
    ) -> Tensor:
        tensors = {alias: p for name, p in parameters.items() for alias in self.aliases[name]}
        args, kwargs = self._bind_arguments(x)
        cudnn = torch.backends.cudnn.flags(enabled=False) if self._disables_cudnn else nullcontext()
        with _functional_call_lock, cudnn, interceptor:
            result = functional_call(self.module, tensors, args, kwargs, tie_weights=False)
        return extract_outputs(result)

    def assign_tensors(self, values: Parameters) -> None:
        """Copy `values` into the parameters and buffers of the same names."""
        for name, value in values.items():
            self.tensors[name].copy_(value)

    def create_leaves(self, names: Iterable[str]) -> dict[str, Tensor]:
        """Return autograd leaves that share memory with the parameters in `names`."""
        return {name: self.parameters[name].detach().requires_grad_() for name in names}

    def _bind_arguments(self, x: Inputs) -> tuple[tuple[Any, ...], dict[str, Any]]:
        """Unpack a dict or tuple `x` into the arguments of `forward`, if its signature allows."""
        x = x.unwrap_values() if isinstance(x, GraphInputs) else x
        if not isinstance(x, tuple | dict):
            return (x,), {}
        args, kwargs = ((), x) if isinstance(x, dict) else (x, {})
        try:
            self._signature.bind(*args, **kwargs)
        except TypeError:
            return (x,), {}
        return args, kwargs


def _require_gradient(tensor: Tensor) -> Tensor:
    if tensor.requires_grad or not tensor.is_floating_point():
        return tensor
    return tensor.detach().requires_grad_()


def extract_outputs(result: Any) -> Tensor:
    """Return the tensor or the logits in a module's `result`."""
    if isinstance(result, Mapping):
        result = result.get("logits", result.get("out"))  # torchvision's segmenters use "out".
    elif isinstance(result, tuple) and not hasattr(result, "logits"):
        if len(result) > 1:
            raise ErrbarError("The module returns a tuple; wrap it to return one tensor.")
        result = result[0]
    outputs = getattr(result, "logits", result)
    if not isinstance(outputs, Tensor):
        raise ErrbarError("The module must return a tensor, or an object with `logits`.")
    return outputs


def get_named_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and buffers of `module` by name."""
    return dict([*module.named_parameters(), *module.named_buffers()])


def copy_module(module: nn.Module, shared: Iterable[Tensor] = ()) -> nn.Module:
    """Return a deep copy of `module` without its `torch.compile` or data-parallel wrappers.

    The copies of the frozen parameters in `shared` use the same memory as the originals.
    """
    if not isinstance(module, nn.Module):
        raise ErrbarError(f"Expected a torch.nn.Module, not {type(module).__name__}.")
    if isinstance(module, torch.jit.ScriptModule):
        raise ErrbarError("A TorchScript module cannot be traced; pass the original module.")
    if isinstance(module, nn.parallel.DistributedDataParallel | nn.DataParallel):
        return copy_module(module.module, shared)
    if "_orig_mod" in module._modules:
        return copy_module(module.get_submodule("_orig_mod"), shared)
    # deepcopy raises on the non-leaf tensors of weight norm, pruning and cached activations.
    tensors = list_tensors(tuple(map(vars, module.modules())))
    detached = {id(tensor): tensor.detach().clone() for tensor in tensors if not tensor.is_leaf}
    with wrap_module_errors("The module cannot be copied with copy.deepcopy"):
        return copy_with_replacements(module, detached | alias_parameters(shared))


def alias_parameters(parameters: Iterable[Tensor]) -> dict[int, Any]:
    """Return, by the id of each of `parameters`, a new frozen parameter with the same memory."""
    return {id(parameter): nn.Parameter(parameter.detach(), False) for parameter in parameters}


def copy_with_replacements(module: nn.Module, replacements: dict[int, Any]) -> nn.Module:
    """Return a deep copy of `module`, substituting `replacements[id(obj)]` for each listed obj."""
    module = copy.deepcopy(module, replacements)
    for layer in _list_recurrent_layers(module):
        layer.flatten_parameters()  # Copying loses the contiguous memory that cuDNN requires.
    return module


def _list_recurrent_layers(module: nn.Module) -> list[nn.RNNBase]:
    return [layer for layer in module.modules() if isinstance(layer, nn.RNNBase)]


@contextmanager
def seed_global_generators(seed: int, device: torch.device) -> Iterator[None]:
    """Seed the CPU and `device` generators, which loaders and initializers use; restore on exit."""
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"):
        torch.default_generator.manual_seed(seed)
        if accelerators:
            torch.get_device_module(device).manual_seed(seed)
        yield


@contextmanager
def suspend_autocast(device: torch.device) -> Iterator[torch.dtype | None]:
    """Disable the caller's autocast on `device` in the block; yield its dtype, or None if off."""
    is_enabled = torch.is_autocast_enabled(device.type)
    dtype = torch.get_autocast_dtype(device.type) if is_enabled else None
    with torch.autocast(device.type, enabled=False) if is_enabled else nullcontext():
        yield dtype


@contextmanager
def wrap_module_errors(prefix: str = "The module failed on these inputs") -> Iterator[None]:
    """Re-raise an error from the user's module as a one-line `ErrbarError` after `prefix`."""
    try:
        yield
    except (RuntimeError, TypeError, IndexError, KeyError) as error:
        cause = str(error).partition("\n")[0]
        raise ErrbarError(f"{prefix}: {cause}") from error
