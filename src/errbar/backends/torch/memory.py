"""Chunk sizes from a device's free memory."""

import torch

BYTES_PER_CHUNK_MULTIPLE = 2**29
"""The memory reserved for one CPU-sized chunk: its activations, gradients and temporaries."""


def get_free_bytes(device: torch.device) -> int:
    """Return the bytes that tensors can still take on the accelerator `device`; 0 if unknown."""
    backend = torch.get_device_module(device)
    if hasattr(backend, "mem_get_info"):
        cached_bytes = backend.memory_reserved(device) - backend.memory_allocated(device)
        return backend.mem_get_info(device)[0] + cached_bytes
    if hasattr(backend, "recommended_max_memory"):
        return backend.recommended_max_memory() - backend.current_allocated_memory()
    return 0


def compute_chunk_multiplier(device: torch.device) -> int:
    """Return the factor by which a chunk on `device` may exceed one that is sized for a CPU.

    It is a power of two, so that small changes of the free memory do not change any rounding.
    """
    if device.type == "cpu":
        return 1
    return 1 << (max(get_free_bytes(device) // BYTES_PER_CHUNK_MULTIPLE, 1).bit_length() - 1)
