"""Sizes, devices and tables, as the commands print them."""

from collections.abc import Sequence

import torch


def format_size(size: int) -> str:
    power = min((max(size, 1).bit_length() - 1) // 10, 3)
    return f"{size / 1024**power:.1f} {' KMG'[power]}iB" if power else f"{size} B"


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"


def align_columns(rows: Sequence[Sequence[str]], sides: str) -> str:
    """`sides` has a "<" or ">" for each column."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = (
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, sides, widths, strict=True)) for row in rows
    )
    return "\n".join(line.rstrip() for line in lines)
