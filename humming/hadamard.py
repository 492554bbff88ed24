"""The block Hadamard rotation, in plain torch."""

import torch


def rotate(values: torch.Tensor, block_size: int) -> torch.Tensor:
    """Multiplies each `block_size` columns by the orthonormal Sylvester matrix, in float32. It is its own inverse."""
    result = values.float() * block_size**-0.5
    for power in range(block_size.bit_length() - 1):
        a, b = result.unflatten(-1, (-1, 2, 2**power)).unbind(-2)
        result = torch.stack([a + b, a - b], -2).flatten(-3)
    return result
