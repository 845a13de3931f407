"""Inferring which axes of a module's outputs are positions, and which holds classes or targets."""

import torch
from torch import Tensor, nn

from errbar.backends.torch.graphs import GraphInputs
from errbar.backends.torch.inputs import Inputs
from errbar.backends.torch.interception import LayerCall
from errbar.backends.torch.output_format import OutputFormat
from errbar.backends.torch.runner import ModuleRunner
from errbar.backends.torch.tracing.probe import take_probe_rows
from errbar.errors import ErrbarError
from errbar.utils.validation import is_integer


@torch.no_grad()
def trace_output_format(
    runner: ModuleRunner, x: Inputs, y: Tensor, class_axis: int | None
) -> OutputFormat:
    """Match the outputs for `x` with the raw targets `y`. `class_axis` of None is inferred."""
    layers = [(False, 0, 0)]  # Whether it is a convolution, its units, and its result's size.

    def record_layer(call: LayerCall) -> Tensor:
        result = call.run()
        if call.operation in ("linear", "convolution"):
            is_convolution = call.operation == "convolution"
            layers.append(
                (is_convolution, result.shape[1 if is_convolution else -1], result.numel())
            )
        return result

    outputs = runner.call_module({}, take_probe_rows(x), record_layer)
    y = y[0] if isinstance(x, GraphInputs) else y
    shape, target_shape, ndim = tuple(outputs.shape[1:]), tuple(y.shape[1:]), outputs.ndim
    is_valid = isinstance(class_axis, int) and is_integer(class_axis % max(ndim, 2))
    if class_axis is not None and not (is_valid and abs(class_axis) < max(ndim, 2)):
        raise ErrbarError(
            f"class_axis={class_axis!r} must be an axis of the module's outputs, "
            f"{_format_shape(shape)}, other than the rows."
        )
    is_vector = sum(size > 1 for size in shape) <= 1 and len(target_shape) == 1
    if is_vector and (class_axis is None or ndim <= 2):
        return OutputFormat()

    is_convolution, unit_count, size = layers[-1]
    unit_count = unit_count if size == outputs.numel() else 0
    if class_axis is None and unit_count == 1 and shape == target_shape and 1 not in shape:
        return OutputFormat(ndim - 1, None)
    axes = list(range(1 - ndim, 0)) if class_axis is None else [class_axis % ndim - ndim]
    # If several axes match, the last layer's units decide; a convolution has its channels first.
    axes.sort(key=lambda axis: (shape[axis] != unit_count, axis if is_convolution else -axis))
    for axis in axes:
        positions = _drop_axis(shape, axis)
        has_same_ndim = len(target_shape) == len(shape)
        if positions == (_drop_axis(target_shape, axis) if has_same_ndim else target_shape):
            shifts_labels = (ndim, axis) == (3, -1) and _is_causal_language_model(runner.module)
            return OutputFormat(ndim - 2, axis, shifts_labels=shifts_labels)
    advice = f", class_axis={class_axis}." if class_axis is not None else "."
    if target_shape == (1,):
        advice += " Pool or flatten the outputs to predict once for each row."
    raise ErrbarError(
        f"The module returns shape {_format_shape(shape)}, but the targets have shape "
        f"{_format_shape(target_shape)}; they must agree on every axis but the classes' axis"
        f"{advice}"
    )


def _drop_axis(shape: tuple[int, ...], axis: int) -> tuple[int, ...]:
    return tuple(size for index, size in enumerate(shape, -len(shape)) if index != axis)


def _format_shape(shape: tuple[int, ...]) -> str:
    return f"({', '.join(['rows', *map(str, shape)])})"


def _is_causal_language_model(module: nn.Module) -> bool:
    """Return whether `module` is a decoder-only Hugging Face model, whose loss shifts labels."""
    can_generate, config = getattr(module, "can_generate", None), getattr(module, "config", None)
    is_generative = callable(can_generate) and can_generate()
    return bool(is_generative) and not getattr(config, "is_encoder_decoder", False)
