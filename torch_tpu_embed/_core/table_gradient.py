"""One table's share of a stack's merged gradient, as pieces that together hold the values of its dense gradient."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torch_tpu_embed._core.kernels import RowGradient
from torch_tpu_embed._core.table_rows import TableRows


class Piece(NamedTuple):
    """Some rows of a dense matrix, in no order."""

    values: Tensor  # [n, dim]
    counts: Tensor | None = None  # [n] int32: how often the matrix holds each row, if not once


def read_pieces(table: TableRows, merged: Sequence[RowGradient]) -> list[Piece]:
    """A piece for each merged gradient, and a last one for the zeros of all rows that have none.

    The pieces may share the gradients' memory. This process must drive every shard.
    """
    pieces, device = [], table.stack.device
    absent = torch.full((1,), table.size, dtype=torch.int32, device=device)
    for gradient in merged:
        run, own = _locate(table, gradient)
        pieces.append(Piece(_take(gradient.values, run), None if own is None else own.int()))
        absent = absent - (len(pieces[-1].values) if own is None else own.sum(dtype=torch.int32))
    return [*pieces, Piece(torch.zeros(1, table.stack.plan.dim, dtype=torch.float32, device=device), absent)]


def write_pieces(table: TableRows, merged: Sequence[RowGradient], pieces: Sequence[Piece]) -> list[RowGradient]:
    """`merged` with the values of pieces that line up with those of `read_pieces`. The last piece is not written."""
    written = []
    for gradient, piece in zip(merged, pieces):
        (run, own), values = _locate(table, gradient), piece.values.to(gradient.values)
        if run is not None:
            gradient.values[run] = values
        else:
            assert own is not None
            gradient = gradient._replace(values=torch.where(own[:, None], values, gradient.values))
        written.append(gradient)
    return written


def _locate(table: TableRows, gradient: RowGradient) -> tuple[slice | None, Tensor | None]:
    """The run of a gradient that holds the table's rows, and which rows of the run count, if not all.

    Where shapes are static, the run is the whole gradient.
    """
    start, stop = table.stack.plan.row_map.member_rows(table.member)
    rows, live = gradient.rows, gradient.live
    if table.stack.runtime.static_shapes:
        own = (rows >= start) & (rows < stop)
        return None, own if live is None else own & live
    run = slice(*torch.searchsorted(rows, rows.new_tensor([start, stop])).tolist())
    return run, None if live is None else live[run]


def _take(values: Tensor, run: slice | None) -> Tensor:
    return values if run is None else values[run]
