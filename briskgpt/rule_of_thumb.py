"""Training memory on the back of an envelope. `briskgpt estimate` knows the real model."""

from typing import Any


def estimate_gpu_memory_gb(
    P: int,
    bytes_per_activation_per_sample: float,
    batch_size: int,
    optimizer_multiplier: float = 2.0,
    bytes_per_param: float = 4,
    scratch_multiplier: float = 0.1,
) -> dict[str, Any]:
    """Memory for training P parameters: `total_gb`, `breakdown_bytes` and `breakdown_gb`.

    A GB is 1024**3 bytes. Raises ValueError for a negative input.
    """
    for name, value in dict(locals()).items():
        if not 0 <= value < float("inf"):
            raise ValueError(f"{name} must be a finite number of 0 or more, not {value}")
    weights = int(P * bytes_per_param)
    activations = int(bytes_per_activation_per_sample * batch_size)
    parts = {
        "weights": weights,
        "gradients": weights,
        "optimizer": int(optimizer_multiplier * weights),
        "activations": activations,
        "scratch": int(scratch_multiplier * (weights + activations)),
    }
    return {
        "total_gb": sum(parts.values()) / 1024**3,
        "breakdown_bytes": parts,
        "breakdown_gb": {name: size / 1024**3 for name, size in parts.items()},
    }
