"""Finds the saved values that a warm start's cast to a narrower dtype would turn into others."""

from typing import NamedTuple

import torch
from torch import Tensor

from torch_tpu_embed._checkpoint import dense
from torch_tpu_embed._checkpoint.chunks import ChunkReader
from torch_tpu_embed._checkpoint.manifest import Array


class Cast(NamedTuple):
    """Array `number` fills `subject`, which has `dtype`."""

    subject: str
    number: int
    dtype: torch.dtype


def may_overflow(saved: torch.dtype, dtype: torch.dtype) -> bool:
    """bfloat16 has float32's exponents, so that common cast needs no look at the values."""
    if saved in (dtype, torch.bool) or (saved, dtype) == (torch.float32, torch.bfloat16):
        return False
    old, new = (torch.iinfo(one) if _is_integer(one) else torch.finfo(one) for one in (saved, dtype))
    return old.min < new.min or old.max > new.max


def _is_integer(dtype: torch.dtype) -> bool:
    return not (dtype.is_floating_point or dtype.is_complex)


def check(cast: Cast, array: Array, rows: range, reader: ChunkReader) -> None:
    """Reads `rows` a block at a time, and refuses a value that is out of the dtype's range."""
    for block in dense.blocks(array):
        if not (own := rows[block.start : block.stop]):
            return
        values = reader.read(cast.number, own)
        if (lost := _lost(values, cast.dtype)).any():
            value = values.flatten()[int(lost.int().argmax())].item()
            raise ValueError(
                f"The checkpoint holds {value} for {cast.subject}, which {cast.dtype} cannot hold. "
                f"Keep it in {values.dtype}."
            )


def _lost(values: Tensor, dtype: torch.dtype) -> Tensor:
    if _is_integer(dtype):
        array, limits = values.numpy(), torch.iinfo(dtype)  # torch cannot compare most unsigned dtypes.
        return torch.from_numpy((array < limits.min) | (array > limits.max))
    sizes = (values if values.is_complex() else values.double()).abs()  # float8 has few ops of its own.
    return sizes.isfinite() & (sizes > torch.finfo(dtype).max)
