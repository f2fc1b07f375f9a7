"""Moves local rows between the host and any store, a block at a time."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed._core.stack import Stack
from torch_tpu_embed._core.store import Fields
from torch_tpu_embed._plan import NO_ROW, ceil_div
from torch_tpu_embed._rules import WEIGHT

# Tables are created, read and written in blocks of about this many bytes.
BLOCK_BYTES = 16 << 20


def in_blocks(rows: range, row_bytes: int) -> list[range]:
    """Divides rows of `row_bytes` each into blocks."""
    step = max(BLOCK_BYTES // max(row_bytes, 1), 1)
    return [rows[start : start + step] for start in range(0, len(rows), step)]


def block_rows(stack: Stack) -> int:
    """The most rows of each part that one transfer takes."""
    row_bytes = 4 * sum(field.width for field in stack.plan.fields.values()) * stack.exchange.parts
    # In multiples of 16, torch draws the same random numbers block by block as all at once.
    return min(max(BLOCK_BYTES // max(row_bytes, 512) // 16, 1) * 16, stack.plan.row_map.rows)


def static_length(count: int) -> int:
    """What to pad `count` rows to. The lengths are powers of 4, so that few programs serve all counts."""
    return 4 ** max(ceil_div((count - 1).bit_length(), 2), 4)


def row_block(stack: Stack, start: int, stop: int) -> np.ndarray:
    """The same run of local rows in every part."""
    return np.tile(np.arange(start, stop, dtype=np.int32), (stack.exchange.parts, 1))


def read_rows(stack: Stack, rows: np.ndarray, names: Sequence[str], length: int | None = None) -> Fields:
    """The named fields of `[parts, n]` local rows, as host tensors of shape `[parts, n, width]`.

    Where shapes are static, the rows are padded to `length`, which is by default a whole block's.
    """
    with stack.runtime.tracing():
        stack.runtime.sync_if_pending(stack.store.tensors())
        fields = _trace_read(stack, rows, names, length)
        stack.runtime.sync()
        parts, count = rows.shape
        return {name: one.cpu().view(parts, -1, one.shape[-1])[:, :count] for name, one in fields.items()}


def write_rows(stack: Stack, rows: np.ndarray, values: Mapping[str, Tensor], length: int | None = None) -> None:
    """The inverse of `read_rows`, for rows that ascend in each part. Fields that are not named keep their values."""
    with stack.runtime.tracing():
        stack.runtime.sync_if_pending(stack.store.tensors())
        with stack.changes.writing(stack.plan.row_map.members_of(rows), lambda: [rows] if WEIGHT in values else []):
            _trace_write(stack, rows, values, length)
        stack.runtime.sync()


def copy_rows(source: Stack, target: Stack, names: Sequence[str]) -> None:
    """Copies fields between two stacks of the same tables and shards, or as many rows as two lone tables share."""
    count = min(source.plan.row_map.rows, target.plan.row_map.rows) if names else 0
    step = min(block_rows(source), block_rows(target))
    for start in range(0, count, step):
        rows = row_block(source, start, min(start + step, count))
        write_rows(target, rows, read_rows(source, rows, names))


# A local tensor on a mesh must be gone by the sync, so each of these keeps its own inside a function.


def _trace_read(stack: Stack, rows: np.ndarray, names: Sequence[str], length: int | None) -> Fields:
    (local_rows,) = stack.exchange.upload([padded(stack, rows, NO_ROW, length)])
    fields = stack.store.read(local_rows, names)
    return {name: stack.exchange.replicate(fields[name]) for name in names}


def _trace_write(stack: Stack, rows: np.ndarray, values: Mapping[str, Tensor], length: int | None) -> None:
    arrays = [padded(stack, block.detach().to(torch.float32).numpy(), 0, length) for block in values.values()]
    local_rows, *fields = stack.exchange.upload([padded(stack, rows, NO_ROW, length), *arrays])
    stack.store.write(local_rows, dict(zip(values, fields)))


def padded(stack: Stack, array: np.ndarray, fill: int, length: int | None) -> np.ndarray:
    """Where shapes are static, every block has the same length, so that all share one compiled program."""
    if not stack.runtime.static_shapes:
        return array
    parts, count, *width = array.shape
    longer = np.empty((parts, length or block_rows(stack), *width), array.dtype)
    longer[:, :count], longer[:, count:] = array, fill
    return longer
