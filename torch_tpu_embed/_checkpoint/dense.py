"""Reads and writes an ordinary tensor, on any device, a block of an `Array`'s rows at a time."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed._checkpoint.manifest import Array
from torch_tpu_embed._core import transfer
from torch_tpu_embed._runtime import runtime_of
from torch_tpu_embed._tensors import dtensors


def blocks(array: Array) -> list[range]:
    return transfer.in_blocks(range(array.rows), array.row_bytes)


def _index(rows: range, device: torch.device) -> Tensor:
    """As data, rows do not compile anew for each block, as a slice's bounds would."""
    return torch.from_numpy(np.arange(rows.start, rows.stop)).to(device)


def is_read_together(tensor: Tensor) -> bool:
    """Whether every process must take part in `read_blocks`."""
    return dtensors.is_dtensor(tensor) or runtime_of(tensor.device).host_count() > 1


def read_blocks(tensor: Tensor, array: Array) -> Iterator[tuple[int, Tensor]]:
    """The first row and the values, on the host, of each of `blocks`."""
    tensor, runtime = dtensors.whole(tensor), runtime_of(tensor.device)
    if not runtime.static_shapes:
        matrix = tensor.detach().reshape(array.rows, array.width)
        yield from ((rows.start, matrix[rows.start : rows.stop].cpu()) for rows in blocks(array))
        return
    for rows in blocks(array):
        with runtime.tracing():
            is_whole = len(rows) == array.rows
            block = tensor if is_whole else tensor.reshape(-1, array.width).index_select(0, _index(rows, tensor.device))
            values = block.cpu().reshape(len(rows), array.width)
        yield rows.start, values


def write(tensor: Tensor, array: Array, read: Callable[[range], Tensor]) -> None:
    """Fills `tensor` in place, so that it keeps its identity, its dtype and its sharding.

    If it has more rows than `array`, the rest keep their values.
    """
    shape = (tensor.numel() // array.width if array.width else array.rows, array.width)
    if dtensors.is_dtensor(tensor):
        whole = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        if shape[0] > array.rows:
            whole.copy_(dtensors.whole(tensor).detach())
        write(whole, array, read)
        dtensors.local_part(tensor).copy_(dtensors.local_part(dtensors.sharded_like(whole, tensor)))
        return
    runtime = runtime_of(tensor.device)
    if runtime.static_shapes:
        for rows in blocks(array):
            with runtime.tracing():
                tensor.copy_(_with_rows(tensor, shape, rows, read(rows).to(tensor.dtype)))
            if len(rows) < shape[0]:
                runtime.sync()
        return
    matrix = tensor.detach().reshape(shape)
    for rows in blocks(array):
        matrix[rows.start : rows.stop] = read(rows)
    if matrix.data_ptr() != tensor.data_ptr():  # its strides have no such view
        tensor.detach().copy_(matrix.view(tensor.shape))


def _with_rows(tensor: Tensor, shape: tuple[int, int], rows: range, values: Tensor) -> Tensor:
    if len(rows) == shape[0]:
        return values.view(tensor.shape)
    matrix = tensor.reshape(shape)
    return matrix.index_copy(0, _index(rows, tensor.device), values.to(tensor.device)).reshape(tensor.shape)
