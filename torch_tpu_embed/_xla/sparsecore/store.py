"""`CoreStore`: a stack as the SparseCore ops want it stored.

Each field is a buffer of its own, which holds `[cores, rows, width]` float32 values. Local row `r` is row
`r // cores` of core `r % cores`. The buffer's shape is `[lines, 128]`, since the TPU compiler would copy a table
of any other shape into plain row-major order on every step. So a row may start within a line, and span several.
"""

import math
from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from torch_tpu_embed._core.store import Fields, Store
from torch_tpu_embed._exchange.base import Exchange
from torch_tpu_embed._plan import NO_ROW, StackPlan, ceil_div
from torch_tpu_embed._rules import WEIGHT
from torch_tpu_embed._xla import adapter, ops
from torch_tpu_embed._xla.adapter import Op
from torch_tpu_embed._xla.buffers import Buffer
from torch_tpu_embed._xla.ops import constant, iota, per_row, sizes
from torch_tpu_embed._xla.packing import LANES
from torch_tpu_embed._xla.sparsecore.csr import ALIGNMENT, round_up

_TILE = 8 * LANES
_WHOLE_LINES = LANES // ALIGNMENT  # So many rows of any padded width end at the end of a line.

# In the lines that a write scatters, these bits mark a lane that keeps its value. They are one of the NaNs.
_KEEP = 0x7FFFFFFF


class CoreStore(Store):
    """It has no memory until `allocate`."""

    def __init__(self, plan: StackPlan, exchange: Exchange, cores: int) -> None:
        self._plan, self._exchange, self._cores = plan, exchange, cores
        self.width = round_up(plan.dim, ALIGNMENT)
        self.field_bytes = 4 * self.width * round_up(plan.row_map.rows, _WHOLE_LINES * cores)
        self.buffers: dict[str, Buffer] = {}

    def allocate(self) -> None:
        unit = math.lcm(_WHOLE_LINES * self._cores * self.width, _TILE) // _TILE
        lines = self.field_bytes // (4 * LANES)
        for name in self._plan.fields:
            like = self.buffers.get(WEIGHT)
            self.buffers[name] = Buffer(lines, LANES, torch.float32, self._exchange, unit=unit, like=like)

    def tensors(self) -> list[Tensor]:
        return [buffer.tensor for buffer in self.buffers.values()]

    def local_rows(self, chip_rows: Tensor) -> Tensor:
        """The local rows that lie at `chip_rows` of a buffer, which counts them core after core."""
        core_rows = self.buffers[WEIGHT].tensor.numel() // (self._exchange.parts * self._cores * self.width)
        return _local_rows(chip_rows, cores=self._cores, core_rows=core_rows)[0]

    def read(self, rows: Tensor, names: Sequence[str]) -> Fields:
        layout = {"cores": self._cores, "width": self.width, "dim": self._plan.dim}
        fields = {}
        for name in names:
            buffer = self.buffers[name]
            fields[name], token = _read(buffer.local(), rows, buffer.blank_token(), **layout)
            buffer.note_read(token)
        return fields

    def write(self, rows: Tensor, values: Mapping[str, Tensor]) -> None:
        for name, new in values.items():
            buffer = self.buffers[name]
            # The ops step the lanes beyond `dim` too, and would divide by an accumulator of 0 there.
            layout = {"cores": self._cores, "width": self.width, "spare": self._plan.fields[name].initial}
            buffer.replace(*_write(buffer.local(), rows, buffer.take_token(), new, **layout))


@adapter.kernel
def _local_rows(chip_rows: Op, *, cores: int, core_rows: int) -> Op:
    divisor = constant(chip_rows, core_rows)
    rows = chip_rows % divisor * constant(chip_rows, cores) + chip_rows / divisor
    return (chip_rows == constant(chip_rows, NO_ROW)).select(chip_rows, rows)


def _first_lanes(width: int) -> range:
    """The lanes at which a row can start."""
    return range(0, LANES, math.gcd(width, LANES))


def _locate(buffer: Op, rows: Op, cores: int, width: int) -> tuple[Op, Op]:
    """The lines that each row may span, flattened, and the lane at which it starts."""

    def number(value: int) -> Op:
        return constant(rows, value)

    # Counted in runs of 8 lanes, the positions in a buffer of the largest size fit an int32.
    start = rows / number(cores) * number(width // ALIGNMENT)
    first_line = rows % number(cores) * number(sizes(buffer)[0] // cores) + start / number(_WHOLE_LINES)
    shape = (sizes(rows)[0], ceil_div(_first_lanes(width)[-1] + width, LANES))
    lines = per_row(first_line, shape) + iota(rows, shape, 1)
    lines = per_row(rows == number(NO_ROW), shape).select(constant(rows, NO_ROW, shape), lines)
    return lines.reshape((math.prod(shape),)), start % number(_WHOLE_LINES) * number(ALIGNMENT)


@adapter.kernel
def _read(buffer: Op, rows: Op, token: Op, *, cores: int, width: int, dim: int) -> list[Op]:
    """The rows' values, and then a token."""
    lines, first_lane = _locate(buffer, rows, cores, width)
    gathered, count = ops.gather(buffer, lines), sizes(rows)[0]
    spans = gathered.reshape((count, sizes(lines)[0] // count * LANES))
    values = spans.slice_in_dim(0, dim, 1)
    for lane in _first_lanes(width)[1:]:
        starts_here = per_row(first_lane == constant(rows, lane), (count, dim))
        values = starts_here.select(spans.slice_in_dim(lane, lane + dim, 1), values)
    return [values, ops.after(token, gathered)]


@adapter.kernel
def _write(buffer: Op, rows: Op, token: Op, values: Op, *, cores: int, width: int, spare: float) -> Op:
    """The buffer with new rows. Neighbours on a line may be written by the same scatter."""
    lines, first_lane = _locate(buffer, rows, cores, width)
    count, dim = sizes(values)
    bits = values.pad(constant(values, spare), ((0, 0, 0), (0, width - dim, 0))).bitcast("s32")
    keep, shape = constant(bits, _KEEP), (count, sizes(lines)[0] // count * LANES)
    bits = (bits == keep).select(bits - constant(bits, 1), bits)  # That NaN becomes another.
    spans = keep.broadcast(shape)
    for lane in _first_lanes(width):
        shifted = bits.pad(keep, ((0, 0, 0), (lane, shape[1] - lane - width, 0)))
        spans = per_row(first_lane == constant(rows, lane), shape).select(shifted, spans)

    def combine(old: Op, new: Op) -> Op:
        return (new.bitcast("s32") == constant(new, _KEEP, dtype="s32")).select(old, new)

    updates = spans.reshape((sizes(lines)[0], LANES)).bitcast("f32")
    return ops.scatter(buffer, lines | token.reshape(()), updates, combine, ascending=False)
