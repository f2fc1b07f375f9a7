"""How a served table stores its rows: as floats, or as bytes with a scale and an offset for each row.

An int8 row is laid out as torch's quantized bag reads it: `dim` uint8 codes, then a float32 scale and a float32
offset. A value is `code * scale + offset`.
"""

from collections.abc import Callable

import torch
from torch import Tensor

DTYPES = (torch.float32, torch.float16, torch.bfloat16, torch.int8)
_SCALE_AND_OFFSET_BYTES = 8
_LARGEST_CODE = 255


def allocate(rows: int, dim: int, dtype: torch.dtype) -> Tensor:
    """Rows of zeros."""
    if dtype == torch.int8:
        return torch.zeros(rows, dim + _SCALE_AND_OFFSET_BYTES, dtype=torch.uint8, device="cpu")
    return torch.zeros(rows, dim, dtype=dtype, device="cpu")


def dtype_of(stored: Tensor) -> torch.dtype:
    """The dtype that `allocate` was given."""
    return torch.int8 if stored.dtype == torch.uint8 else stored.dtype


def encode(values: Tensor, dtype: torch.dtype, table: str, name_row: Callable[[int], str]) -> Tensor:
    """The stored form of `[n, dim]` values. It refuses a row that `dtype` cannot hold."""
    if dtype == torch.int8:
        stored, lost = _quantize(values.float())
    else:
        stored = values.to(dtype)
        if stored is values or not stored.isinf().any():
            return stored
        lost = (stored.isinf() & ~values.isinf()).any(1)
    if lost.any():
        row = int(lost.int().argmax())
        raise ValueError(
            f"{name_row(row)} in table {table!r} spans {float(values[row].min()):g} to "
            f"{float(values[row].max()):g}, which {dtype} cannot hold. Use another dtype, or repair the row."
        )
    return stored


def _quantize(values: Tensor) -> tuple[Tensor, Tensor]:
    """The bytes of each row, and whether it has a value or a range that is not finite."""
    offset, highest = values.amin(1, keepdim=True), values.amax(1, keepdim=True)
    scale = (highest - offset) / _LARGEST_CODE
    codes = (values - offset).div_(scale.masked_fill(scale == 0, 1)).round_().clamp_(0, _LARGEST_CODE)
    tail = torch.cat([scale, offset], 1).view(torch.uint8)
    return torch.cat([codes.to(torch.uint8), tail], 1), ~scale[:, 0].isfinite()


def decode(stored: Tensor) -> Tensor:
    """The `[n, dim]` values of stored rows, in float32 or wider."""
    if stored.dtype != torch.uint8:
        return stored if stored.dtype in (torch.float32, torch.float64) else stored.float()
    dim = stored.shape[1] - _SCALE_AND_OFFSET_BYTES
    tail = stored[:, dim:].clone(memory_format=torch.contiguous_format).view(torch.float32)
    return torch.addcmul(tail[:, 1:], stored[:, :dim].float(), tail[:, :1])


def has_quantized_bag(stored: Tensor) -> bool:
    """Whether `quantized_sum` can read `stored`. torch is retiring its quantization, and the op may go with it."""
    is_known = hasattr(torch.ops.quantized, "embedding_bag_byte_rowwise_offsets")
    return stored.dtype == torch.uint8 and stored.is_cpu and is_known


def quantized_sum(stored: Tensor, rows: Tensor, splits: Tensor, gains: Tensor | None) -> Tensor:
    """The float32 sum of `rows` times `gains` between each two `splits`."""
    contiguous = torch.ops.aten.contiguous  # An export leaves out the method if its example is contiguous.
    gains = None if gains is None else contiguous(gains)
    return torch.ops.quantized.embedding_bag_byte_rowwise_offsets(
        stored, contiguous(rows), contiguous(splits), False, 0, False, gains, None, True
    )
