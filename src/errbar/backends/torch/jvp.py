"""Jacobian-vector products (JVPs) of a module's outputs with respect to its weights."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from errbar.backends.torch.flat import FlatModule
from errbar.backends.torch.inputs import Inputs, iter_chunks, list_tensors

STEP_FACTOR = 4.0
"""A difference step is this times √(machine epsilon), relative to the norm of the weights."""


def compute_jvps(
    network: FlatModule, weights: Tensor, tangents: Iterable[Tensor], x: Inputs
) -> tuple[Tensor, Tensor]:
    """Return the outputs for `x`, and their derivatives along each of the flat `tangents`.

    A forward difference costs one forward pass, a third of forward-mode differentiation. The latter
    serves modules in half precision, and inputs that require a gradient: the gradient of a
    difference has a spike wherever a ReLU changes sign within the step.
    """
    chunks = list(iter_chunks(x, network.chunk_size))

    def run_network(values: Tensor) -> Tensor:
        parameters = network.to_parameters(values)
        outputs = [network.run(parameters, chunk) for chunk in chunks]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    requires_grad = torch.is_grad_enabled() and any(t.requires_grad for t in list_tensors(x))
    supports_forward_mode = not network.runner.differentiates_inputs
    if supports_forward_mode and (requires_grad or not network.layout.is_full_precision):
        with _enable_forward_mode():
            pairs = [torch.func.jvp(run_network, (weights,), (t,))[:2] for t in tangents]
        return pairs[0][0], torch.stack([jvp for _, jvp in pairs])
    relative_step = STEP_FACTOR * torch.finfo(weights.dtype).eps ** 0.5
    with _disable_tf32(network.device):
        outputs, weight_norm, jvps = run_network(weights), weights.norm(), []
        for tangent in tangents:
            step = (relative_step * weight_norm / tangent.norm()).clamp(relative_step**2, 1)
            jvps.append((run_network(weights.addcmul(tangent, step)) - outputs).div_(step))
    # An output of −∞, which excludes a class, does not depend on the weights.
    return outputs, torch.stack(jvps).masked_fill_(outputs.isinf(), 0)


@contextmanager
def _enable_forward_mode() -> Iterator[None]:
    """Avoid the fused attention and recurrent kernels, which have no forward derivative."""
    was_enabled = torch.backends.mkldnn.enabled
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
    try:
        with sdpa_kernel(SDPBackend.MATH), warnings.catch_warnings():
            # PyTorch loads its own forward derivatives with a function that it has deprecated.
            warnings.filterwarnings("ignore", "`torch.jit.script`")
            yield
    finally:
        torch.backends.mkldnn.enabled = was_enabled


@contextmanager
def _disable_tf32(device: torch.device) -> Iterator[None]:
    """Compute float32 products in full precision: TF32's rounding exceeds a difference step."""
    backends = [torch.backends.cuda.matmul, torch.backends.cudnn] if device.type == "cuda" else []
    enabled: list[Any] = list(filter(_allows_tf32, backends))
    try:
        for backend in enabled:
            backend.allow_tf32 = False
        yield
    finally:
        for backend in enabled:
            backend.allow_tf32 = True


def _allows_tf32(backend: Any) -> bool:
    """Prefer PyTorch 2.9's `fp32_precision`: once that is set, reading `allow_tf32` raises."""
    precision = getattr(getattr(backend, "conv", backend), "fp32_precision", None)
    return backend.allow_tf32 if precision is None else precision == "tf32"
