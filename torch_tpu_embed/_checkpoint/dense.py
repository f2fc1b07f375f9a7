"""Reads and writes an ordinary tensor, on any device, a block of an `Array`'s rows at a time."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed import _xla
from torch_tpu_embed._backends import base
from torch_tpu_embed._checkpoint.manifest import Array
from torch_tpu_embed._engine.autograd import device_work


def blocks(array: Array) -> list[range]:
    step = max(base.BLOCK_BYTES // max(array.row_bytes, 1), 1)
    return [range(start, min(start + step, array.rows)) for start in range(0, array.rows, step)]


def _index(rows: range, device: torch.device) -> Tensor:
    """As data, rows do not compile anew for each block, as a slice's bounds would."""
    return torch.from_numpy(np.arange(rows.start, rows.stop)).to(device)


def read_blocks(tensor: Tensor, array: Array) -> Iterator[tuple[int, Tensor]]:
    """The first row and the values, on the host, of each of `blocks`."""
    if tensor.device.type != "xla":
        matrix = tensor.detach().reshape(array.rows, array.width)
        yield from ((rows.start, matrix[rows.start : rows.stop].cpu()) for rows in blocks(array))
        return
    for rows in blocks(array):
        with device_work(tensor.device):
            is_whole = len(rows) == array.rows
            block = tensor if is_whole else tensor.reshape(-1, array.width).index_select(0, _index(rows, tensor.device))
            values = block.cpu().reshape(len(rows), array.width)
        yield rows.start, values


def write(tensor: Tensor, array: Array, read: Callable[[range], Tensor]) -> None:
    """Fills `tensor` in place, so that it keeps its identity and its sharding."""
    if tensor.device.type == "xla":
        for rows in blocks(array):
            with device_work(tensor.device):
                tensor.copy_(_with_rows(tensor, array, rows, read(rows)))
            if len(rows) < array.rows:
                _xla.sync()
        return
    matrix = tensor.detach().reshape(array.rows, array.width)
    for rows in blocks(array):
        matrix[rows.start : rows.stop] = read(rows)
    if matrix.data_ptr() != tensor.data_ptr():  # its strides have no such view
        tensor.detach().copy_(matrix.view(tensor.shape))


def _with_rows(tensor: Tensor, array: Array, rows: range, values: Tensor) -> Tensor:
    if len(rows) == array.rows:
        return values.view(tensor.shape)
    matrix = tensor.reshape(array.rows, array.width)
    return matrix.index_copy(0, _index(rows, tensor.device), values.to(tensor.device)).reshape(tensor.shape)
