"""How XLA stores a stack: records of raw bits, packed into lines of 128 lanes.

A TPU updates a table in place only if its rows are a multiple of 128 lanes wide; other widths are laid out
anew, whole, on every step. So a row's fields form a *record* of int32 lanes, and as many records as fit
share a *line*. Fields sit side by side in one record where that costs no memory, which saves a gather and a
scatter for each slot.

An update adds `new - old` to a record's lanes in wrapping integer arithmetic. That is exact for any bits, and
adds zero to the neighbours on the line, which may be updated by the same scatter.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from torch_tpu_embed._plan import Field, ceil_div
from torch_tpu_embed._xla import adapter, ops
from torch_tpu_embed._xla.adapter import Op
from torch_tpu_embed._xla.ops import constant, iota, per_row, sizes

LANES = 128


def _lanes(field: Field) -> int:
    return ceil_div(field.width * field.dtype.itemsize, 4)


@dataclass(frozen=True)
class Packing:
    """The layout of one buffer."""

    fields: tuple[Field, ...]

    @property
    def record_lanes(self) -> int:
        return sum(map(_lanes, self.fields))

    @property
    def line_lanes(self) -> int:
        return ceil_div(self.record_lanes, LANES) * LANES

    @property
    def records_per_line(self) -> int:
        return max(LANES // self.record_lanes, 1)

    @property
    def cost(self) -> float:
        """Lanes of memory per row."""
        return self.line_lanes / self.records_per_line


def plan_packings(fields: Sequence[Field]) -> list[Packing]:
    together, apart = Packing(tuple(fields)), [Packing((field,)) for field in fields]
    cost_apart = sum(packing.cost for packing in apart)
    # Over one line, a lookup would also read slots that it has no use for, so a tie goes to separate buffers.
    shares = together.cost <= cost_apart * 1.05 if together.line_lanes == LANES else together.cost < cost_apart
    return [together] if shares else apart


def _line_of(rows: Op, packing: Packing) -> Op:
    return rows if packing.records_per_line == 1 else rows / constant(rows, packing.records_per_line)


def _own_record(rows: Op, packing: Packing) -> Op:
    """A mask over `[rows, records of a line, lanes]`."""
    shape = (sizes(rows)[0], packing.records_per_line, packing.record_lanes)
    return per_row(rows % constant(rows, packing.records_per_line), shape) == iota(rows, shape, 1)


def _records(lines: Op, rows: Op, packing: Packing) -> Op:
    count, lanes = packing.records_per_line, packing.record_lanes
    lines = lines.slice_in_dim(0, count * lanes, 1)
    if count == 1:
        return lines
    lines = lines.reshape((sizes(rows)[0], count, lanes))
    return _own_record(rows, packing).select(lines, lines.zeros_like()).reduce(constant(lines, 0), ops.add, (1,))


def _lines(records: Op, rows: Op, packing: Packing) -> Op:
    """The inverse of `_records`, with zeros in all other lanes."""
    count, lanes = packing.records_per_line, packing.record_lanes
    if count > 1:
        repeated = records.broadcast_in_dim((sizes(rows)[0], count, lanes), (0, 2))
        records = _own_record(rows, packing).select(repeated, repeated.zeros_like())
        records = records.reshape((sizes(rows)[0], count * lanes))
    return records.pad(constant(records, 0), ((0, 0, 0), (0, packing.line_lanes - count * lanes, 0)))


def _split(records: Op, packing: Packing) -> list[Op]:
    splits = [0, *itertools.accumulate(map(_lanes, packing.fields))]
    return [records.slice_in_dim(start, stop, 1) for start, stop in itertools.pairwise(splits)]


def _decode(bits: Op, field: Field) -> Op:
    """A bfloat16 row keeps its first half in the high bits of its lanes, and its second half in the low."""
    if field.dtype == torch.float32:
        return bits.bitcast("f32")
    halves = ops.concat([bits & constant(bits, -(1 << 16)), bits << constant(bits, 16)], 1)
    return halves.slice_in_dim(0, field.width, 1).bitcast("f32").cast("bf16")


def _encode(values: Op, field: Field) -> Op:
    if field.dtype == torch.float32:
        return values.bitcast("s32")
    lanes = _lanes(field)
    halves = values.cast("bf16").bitcast("u16").cast("s32")
    halves = halves.pad(constant(halves, 0), ((0, 0, 0), (0, 2 * lanes - field.width, 0)))
    return (halves.slice_in_dim(0, lanes, 1) << constant(halves, 16)) | halves.slice_in_dim(lanes, 2 * lanes, 1)


def read_run(buffer: Op, first: Op, length: int, packing: Packing) -> Op:
    """The first field of `length` consecutive rows, which are sliced from the buffer as whole lines."""
    count, lanes, zero = packing.records_per_line, packing.record_lanes, constant(first, 0)
    line_count = min(ceil_div(length + count - 1, count), sizes(buffer)[0])
    line = _line_of(first, packing).min(constant(first, sizes(buffer)[0] - line_count))
    lines = buffer.dynamic_slice((line, zero), (line_count, packing.line_lanes))
    records = lines.slice_in_dim(0, count * lanes, 1).reshape((line_count * count, lanes))
    values = _decode(_split(records, packing)[0], packing.fields[0])
    return values.dynamic_slice((first - line * constant(first, count), zero), (length, sizes(values)[1]))


@adapter.kernel
def read_fields(buffer: Op, rows: Op, token: Op, *, packing: Packing) -> list[Op]:
    """Each field of the rows, and then a token: a zero that XLA cannot know without this read."""
    lines = ops.gather(buffer, _line_of(rows, packing))
    fields = map(_decode, _split(_records(lines, rows, packing), packing), packing.fields)
    return [*fields, ops.after(token, lines)]


@adapter.kernel
def write_fields(
    buffer: Op, rows: Op, token: Op, *operands: Op, packing: Packing, names: tuple[str, ...], masked: bool
) -> Op:
    """The buffer with new values in the named fields of ascending, distinct rows.

    `operands` are the values, and then if `masked` a flag for each row that says whether to write it. The
    scatter's index depends on `token`. Without that, XLA may find an earlier read unordered with the write,
    and copy the whole buffer to keep it.
    """
    lines = _line_of(rows, packing)
    old = _records(ops.gather(buffer, lines), rows, packing)
    values = dict(zip(names, operands))
    changes = [
        _encode(values[field.name], field) - bits if field.name in values else bits.zeros_like()
        for field, bits in zip(packing.fields, _split(old, packing))
    ]
    change = ops.concat(changes, 1)
    if masked:
        change = per_row(operands[-1], sizes(change)).select(change, change.zeros_like())
    # Padding must stay out of range after the division by records per line.
    lines = (rows == constant(rows, ops.NO_ROW)).select(rows, lines) | token.reshape(())
    return ops.scatter(buffer, lines, _lines(change, rows, packing), ops.add, ascending=True)
