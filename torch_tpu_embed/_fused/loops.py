"""The two compiled loops of a step: one sums runs of rows, and one also steps a table's row by each sum.

They check that each row is in its matrix, and trust the rest: `Entries` are valid by construction.
"""

from collections.abc import Sequence
from typing import Annotated, Any, cast

import numpy as np
import torch
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from torch import Tensor

from torch_tpu_embed._compiled import jit
from torch_tpu_embed._compiled.jit import Floats, Int32s, Int64s
from torch_tpu_embed._compiled.memory import CACHE_LINE
from torch_tpu_embed._compiled.parallel import in_task, parallel, signed, task_count, unsigned
from torch_tpu_embed._fused import vectors
from torch_tpu_embed._fused.rule_cache import CompiledRule
from torch_tpu_embed._fused.runs import Runs
from torch_tpu_embed._fused.vectors import INT32, INT64, LANES, Mask
from torch_tpu_embed._plan import NO_ROW

_LEAST_ELEMENTS = 1 << 15  # that are worth a thread
_ENTRIES_AHEAD, _ROWS_AHEAD, _PREFETCHED_BYTES = 16, 8, 1024
_NO_INT32S, _NO_FLOATS = np.empty(0, np.int32), np.empty(0, np.float32)

# A matrix lies in pieces, one for each tensor. Row `r` of `START:STOP` is at the address `ORIGIN + r * STRIDE`.
_START, _STOP, _ORIGIN, _STRIDE = range(4)
# Numba would compile a function again for each literal that it is passed, so these are NumPy's numbers.
_NO_PIECE, _FLOAT32 = (signed(0),) * 4, cast(bool, np.False_)
_SUM_COST, _STEP_COST = signed(1), signed(4)  # of a run, in entries
_Matrix = Annotated[np.ndarray, jit.array(np.int64, 2)]
_Scratch = Annotated[np.ndarray, jit.array(np.float32, 2, written=True)]


def sum_runs(runs: Runs, targets: Sequence[Tensor]) -> None:
    """Writes the sums to the rows of `targets`, which have the dtype of the source."""
    if not (count := runs.run_count):
        return
    dim, half = targets[0].shape[1], targets[0].dtype == torch.bfloat16
    tasks = task_count((runs.entry_count + count) * max(dim, LANES), 2 * _LEAST_ELEMENTS)
    _sum_runs(tasks, _matrix(runs.source), *_arrays(runs), count, _matrix(targets), half, dim, _scratch(tasks, dim))


def step_rows(
    runs: Runs, rows: np.ndarray, fields: Sequence[Sequence[Tensor]], rates: np.ndarray, rule: CompiledRule
) -> None:
    """Steps each of the distinct `rows` by the float32 sum of its run. `fields` have a tensor for each table."""
    if not len(rows):
        return
    dim = fields[0][0].shape[1]
    tasks = task_count((runs.entry_count + 4 * len(rows)) * max(dim, LANES), 2 * _LEAST_ELEMENTS)
    # A tensor's memory moves when it is shared, so no address is kept from one call to the next.
    tables = np.array([[tensor.data_ptr() for tensor in table] for table in zip(*fields)], np.int64)
    row_bytes = np.array([field[0].shape[1] * field[0].itemsize for field in fields], np.int64)
    operands = (rows, _matrix(fields[0]), tables, row_bytes, rates, *rule, dim, _scratch(tasks, dim))
    _step_rows(tasks, _matrix(runs.source), *_arrays(runs), *operands)


def _matrix(tensors: Sequence[Tensor]) -> np.ndarray:
    pieces, start = [], 0
    for tensor in tensors:
        stop, stride = start + tensor.shape[0], tensor.stride(0) * tensor.itemsize
        pieces.append((start, stop, tensor.data_ptr() - start * stride, stride))
        start = stop
    return np.array(pieces, np.int64)


def _arrays(runs: Runs) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A kernel has one type for each argument, so an empty array stands for None."""
    _, index, splits, gains = runs
    return index, _NO_INT32S if splits is None else splits, _NO_FLOATS if gains is None else gains


def _scratch(tasks: int, dim: int) -> np.ndarray:
    """A row for each task's sum, with room to start on a cache line and end on a whole vector."""
    return np.empty((tasks, dim + 3 * LANES), np.float32)


@intrinsic
def _add_row(typing: Any, total: Any, row: Any, gain: Any, is_first: Any, half: Any, dim: Any) -> Any:
    """`total += gain * row`, or for the first of a run `total = gain * row`."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        total, row, gain, is_first, half, dim = arguments
        gain = vectors.splat(builder, gain)

        def add(is_half: bool, column: ir.Value, mask: Mask) -> None:
            # Negative zero leaves every number as it is.
            before = builder.select(is_first, vectors.floats(-0.0), vectors.load(builder, total, column, None))
            term = builder.fmul(vectors.load(builder, row, column, mask, is_half), gain)
            vectors.store(builder, builder.fadd(before, term), total, column, None)

        _for_columns_of(builder, half, dim, add)

    return types.void(types.int64, types.int64, types.float32, types.boolean, types.boolean, types.int64), emit


@intrinsic
def _store_row(typing: Any, row: Any, total: Any, half: Any, dim: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        row, total, half, dim = arguments

        def store(is_half: bool, column: ir.Value, mask: Mask) -> None:
            vectors.store(builder, vectors.load(builder, total, column, None), row, column, mask, is_half)

        _for_columns_of(builder, half, dim, store)

    return types.void(types.int64, types.int64, types.boolean, types.int64), emit


def _for_columns_of(builder: ir.IRBuilder, half: ir.Value, dim: ir.Value, body: Any) -> None:
    with builder.if_else(half) as branches:
        for is_half, branch in zip((True, False), branches):
            with branch:
                vectors.for_columns(builder, dim, lambda *where, is_half=is_half: body(is_half, *where))  # type: ignore[misc]


@intrinsic
def _prefetch_line(typing: Any, address: Any) -> Any:
    """Any address will do, since a prefetch never faults."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        pointer = builder.inttoptr(arguments[0], ir.IntType(8).as_pointer())
        vectors.call(builder, "llvm.prefetch.p0", ir.VoidType(), pointer, INT32(0), INT32(3), INT32(1))

    return types.void(types.int64), emit


@intrinsic
def _call_rule(typing: Any, address: Any, arguments: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        function = builder.inttoptr(values[0], ir.FunctionType(ir.VoidType(), [INT64] * 6).as_pointer())
        builder.call(function, [builder.extract_value(values[1], index) for index in range(6)])

    return types.void(types.int64, types.UniTuple(types.int64, 6)), emit


@in_task
def _prefetch(address: int, size: int) -> None:
    stop = address + min(size, _PREFETCHED_BYTES)
    line = address & -CACHE_LINE
    while line < stop:
        _prefetch_line(line)
        line += CACHE_LINE


@in_task
def _piece_of(matrix: np.ndarray, row: int) -> tuple[int, tuple[int, int, int, int]]:
    """The number of the piece that holds a row, and its four entries."""
    low, high = 0, len(matrix) - 1
    while low < high:
        middle = (low + high) >> 1
        if row < matrix[middle, _STOP]:
            high = middle
        else:
            low = middle + 1
    if not matrix[low, _START] <= row < matrix[low, _STOP]:
        raise IndexError
    return low, (matrix[low, _START], matrix[low, _STOP], matrix[low, _ORIGIN], matrix[low, _STRIDE])


@in_task
def _first_run(splits: np.ndarray, run_count: int, run_cost: int, number: int, count: int) -> int:
    """Where task `number` starts, so that all get equal work. A run costs its entries, and `run_cost` more."""
    if not len(splits):
        return run_count * number // count
    work = (splits[run_count] + run_cost * run_count) * number // count
    low, high = 0, run_count
    while low < high:
        middle = (low + high) >> 1
        if splits[middle] + run_cost * middle < work:
            low = middle + 1
        else:
            high = middle
    return low


@in_task
def _sum_run(
    source: np.ndarray,
    index: np.ndarray,
    splits: np.ndarray,
    gains: np.ndarray,
    run: int,
    piece: tuple[int, int, int, int],
    total: int,
    half: bool,
    dim: int,
) -> tuple[int, int, int, int]:
    """Sums a run at the address `total`. It starts from, and returns, the piece of the source that was last read."""
    start, stop = signed(run), signed(run + 1)
    if len(splits):
        start, stop = signed(splits[unsigned(run)]), signed(splits[unsigned(run + 1)])
    for entry in range(start, stop):
        row = signed(index[unsigned(entry)])
        if not piece[_START] <= row < piece[_STOP]:
            _, piece = _piece_of(source, row)
        ahead = index[unsigned(min(entry + _ENTRIES_AHEAD, len(index) - 1))]
        _prefetch(piece[_ORIGIN] + ahead * piece[_STRIDE], dim * (2 if half else 4))
        gain = gains[unsigned(entry)] if len(gains) else np.float32(1)
        _add_row(total, piece[_ORIGIN] + row * piece[_STRIDE], gain, entry == start, half, dim)
    if start == stop:
        _clear_row(total, dim)
    return piece


@intrinsic
def _clear_row(typing: Any, total: Any, dim: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        total, dim = arguments
        vectors.for_columns(builder, dim, lambda at, _: vectors.store(builder, vectors.floats(0), total, at, None))

    return types.void(types.int64, types.int64), emit


@in_task
def _address_of_total(scratch: np.ndarray, number: int) -> int:
    return (signed(scratch[number].ctypes.data) + CACHE_LINE - 1) & -CACHE_LINE


@parallel
def _sum_runs(
    number: int,
    count: int,
    source: _Matrix,
    index: Int32s,
    splits: Int32s,
    gains: Floats,
    run_count: int,
    target: _Matrix,
    half: bool,
    dim: int,
    scratch: _Scratch,
) -> None:
    total, piece, place = _address_of_total(scratch, number), _NO_PIECE, _NO_PIECE
    for run in range(
        _first_run(splits, run_count, _SUM_COST, number, count),
        _first_run(splits, run_count, _SUM_COST, number + 1, count),
    ):
        piece = _sum_run(source, index, splits, gains, run, piece, total, half, dim)
        if run >= place[_STOP]:
            _, place = _piece_of(target, run)
        _store_row(place[_ORIGIN] + run * place[_STRIDE], total, half, dim)


@parallel
def _step_rows(
    number: int,
    count: int,
    source: _Matrix,
    index: Int32s,
    splits: Int32s,
    gains: Floats,
    rows: Int32s,
    weights: _Matrix,
    tables: _Matrix,
    row_bytes: Int64s,
    rates: Floats,
    rule: int,
    constants: Floats,
    dim: int,
    scratch: _Scratch,
) -> None:
    total, piece, table, member = _address_of_total(scratch, number), _NO_PIECE, _NO_PIECE, signed(0)
    for run in range(
        _first_run(splits, len(rows), _STEP_COST, number, count),
        _first_run(splits, len(rows), _STEP_COST, number + 1, count),
    ):
        row = signed(rows[unsigned(run)])
        if row == NO_ROW:
            continue
        if not table[_START] <= row < table[_STOP]:
            member, table = _piece_of(weights, row)
        ahead = rows[unsigned(min(run + _ROWS_AHEAD, len(rows) - 1))] - table[_START]
        for field in range(len(row_bytes)):
            _prefetch(tables[unsigned(member), field] + ahead * row_bytes[field], row_bytes[field])
        piece = _sum_run(source, index, splits, gains, run, piece, total, _FLOAT32, dim)
        fields = signed(tables.ctypes.data) + 8 * member * len(row_bytes)
        rate = signed(rates.ctypes.data) + 4 * member
        _call_rule(rule, (fields, row - table[_START], total, rate, signed(constants.ctypes.data), dim))
