"""Draws the weights of new rows. A value depends only on the seed, the key and the column.

It takes only integer arithmetic and correctly rounded float32 operations, so every machine draws the same bits.
"""

from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from torch_tpu_embed._compiled.jit import Floats, Int64s, array
from torch_tpu_embed._compiled.parallel import in_task, parallel, stack_int32s, task_count
from torch_tpu_embed._compiled.prefetch import prefetch
from torch_tpu_embed._keys.distributions import Distribution
from torch_tpu_embed._keys.hashing import splitmix64

Matrix = Annotated[np.ndarray, array(np.float32, 2, written=True)]
Slot = tuple[np.ndarray, float]  # contiguous float32 rows, and their initial value

_LEAST_VALUES = 1 << 16  # that are worth a thread
_ROWS_AHEAD, _LINE = 4, 16
_RUN = 256  # columns that are drawn at a time
_mix = in_task(splitmix64)
f32, u32 = np.float32, np.uint32

# M. Giles, "Approximating the erfinv function": polynomials in w = -log(1 - x * x), for w under 5 and for the rest.
_CENTRE = tuple(
    map(f32, [2.81022636e-08, 3.43273939e-07, -3.5233877e-06, -4.39150654e-06, 0.00021858087, -0.00125372503,
              -0.00417768164, 0.246640727, 1.50140941])
)  # fmt: skip
_TAIL = tuple(
    map(f32, [-0.000200214257, 0.000100950558, 0.00134934322, -0.00367342844, 0.00573950773, -0.0076224613,
              0.00943887047, 1.00167406, 2.83297682])
)  # fmt: skip
_TAIL_STARTS = f32(5)
_ALMOST_ONE = f32(1 - 2**-24)


def draw_rows(
    distribution: Distribution,
    seed: int,
    keys: np.ndarray,
    table: np.ndarray,
    rows: np.ndarray,
    slots: Sequence[Slot] = (),
) -> None:
    """Sets distinct `rows` of a contiguous float32 `table` to the first weights of `keys`, and resets their slots.

    One slot is filled along with the draw, whose arithmetic then hides the wait for its memory.
    """
    tasks, numbers = task_count(len(rows) * table.shape[1], _LEAST_VALUES), np.array(distribution[1:], np.float32)
    first, *others = slots or [(np.empty((len(table), 0), np.float32), 0.0)]
    _draw(tasks, distribution.is_normal, numbers, seed, keys, table, rows, *first)
    for slot in others:
        _fill(tasks, rows, *slot)


@intrinsic
def _odd_number(typing: Any, low: Any, high: Any, column: Any) -> Any:
    """Hashes three words to an odd number in (-2**24, 2**24). Numba would take 64 bits, at a third of the speed."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> Any:
        (low, high, column), word = values, ir.IntType(32)

        def folded(bits: Any, shift: int) -> Any:
            return builder.xor(bits, builder.lshr(bits, word(shift)))

        bits = builder.add(low, builder.mul(column, word(0x9E3779B9)))
        bits = builder.xor(builder.mul(folded(bits, 16), word(0x21F0AAAD)), high)
        bits = builder.mul(folded(bits, 15), word(0x735A2D97))
        bits = builder.mul(folded(bits, 15), word(0x9E3779B9))
        return builder.or_(builder.ashr(bits, word(7)), word(1))

    return types.int32(types.uint32, types.uint32, types.uint32), emit


@in_task
def _uniform(state: np.uint64, column: int) -> np.float32:
    """One of 2**24 evenly spaced numbers in (-1, 1)."""
    return f32(_odd_number(u32(state), u32(state >> np.uint64(32)), u32(column))) * f32(2**-24)


@in_task
def _minus_log(x: np.float32) -> np.float32:
    """By the series of atanh, on a mantissa between the square roots of a half and of two."""
    bits = f32(x).view(np.int32)
    exponent = np.int32(np.int32(bits - np.int32(0x3F3504F3)) >> np.int32(23))
    mantissa = np.int32(bits - np.int32(exponent << np.int32(23))).view(np.float32)
    ratio = (mantissa - f32(1)) / (mantissa + f32(1))
    square = ratio * ratio
    series = f32(2) + square * (f32(2 / 3) + square * (f32(2 / 5) + square * f32(2 / 7)))
    return f32(exponent) * f32(-0.6931471805599453) - ratio * series


@in_task
def _polynomial(c: tuple, x: np.float32) -> np.float32:
    """By Estrin's scheme, whose terms do not wait for each other."""
    x2 = x * x
    x4 = x2 * x2
    low = (c[8] + c[7] * x) + (c[6] + c[5] * x) * x2
    high = (c[4] + c[3] * x) + (c[2] + c[1] * x) * x2
    return low + (high + c[0] * x4) * x4


@in_task
def _clamp(x: np.float32, lower: np.float32, upper: np.float32) -> np.float32:
    x = lower if x < lower else x
    return upper if x > upper else x


@in_task
def _prefetch_row(table: np.ndarray, rows: np.ndarray, turn: int) -> None:
    row = table[rows[min(turn + _ROWS_AHEAD, len(rows) - 1)]]
    for column in range(0, len(row), _LINE):
        prefetch(row, column)


@in_task
def _fill_row(rows: np.ndarray, turn: int, slot: np.ndarray, initial: float) -> None:
    _prefetch_row(slot, rows, turn)
    row = slot[rows[turn]]
    for column in range(len(row)):
        row[column] = initial


@in_task
def _draw_uniform(numbers: np.ndarray, state: np.uint64, row: np.ndarray) -> None:
    mean, scale, lower, upper = numbers[0], numbers[1], numbers[4], numbers[5]
    for column in range(len(row)):
        row[column] = _clamp(mean + scale * _uniform(state, column), lower, upper)


@in_task
def _draw_normal(
    numbers: np.ndarray, state: np.uint64, first: int, run: np.ndarray, x: np.ndarray, w: np.ndarray
) -> None:
    """Draws the columns from `first` on. In one loop, the stages would each wait for the one before."""
    mean, scale, centre, radius, lower, upper = numbers[0], numbers[1], numbers[2], numbers[3], numbers[4], numbers[5]
    for at in range(len(run)):
        x[at] = _clamp(centre + radius * _uniform(state, first + at), -_ALMOST_ONE, _ALMOST_ONE)
    tails = np.int32(0)
    for at in range(len(run)):
        w[at] = _minus_log((f32(1) - x[at]) * (f32(1) + x[at]))
        tails = np.int32(tails + (w[at] >= _TAIL_STARTS))
    for at in range(len(run)):
        run[at] = _clamp(mean + scale * (x[at] * _polynomial(_CENTRE, w[at] - f32(2.5))), lower, upper)
    for at in range(len(run)):
        if not tails:
            break
        if w[at] >= _TAIL_STARTS:
            run[at] = _clamp(mean + scale * (x[at] * _polynomial(_TAIL, np.sqrt(w[at]) - f32(3))), lower, upper)
            tails = np.int32(tails - 1)


@parallel
def _draw(
    task: int,
    tasks: int,
    is_normal: bool,
    numbers: Floats,
    seed: int,
    keys: Int64s,
    table: Matrix,
    rows: Int64s,
    slot: Matrix,
    initial: float,
) -> None:
    salt, x, w = _mix(np.uint64(seed)), stack_int32s(_RUN).view(f32), stack_int32s(_RUN).view(f32)
    for turn in range(len(keys) * task // tasks, len(keys) * (task + 1) // tasks):
        _prefetch_row(table, rows, turn)
        _fill_row(rows, turn, slot, initial)
        state, row = _mix(_mix(np.uint64(keys[turn])) ^ salt), table[rows[turn]]
        if is_normal:
            for first in range(0, len(row), _RUN):
                _draw_normal(numbers, state, first, row[first : first + _RUN], x, w)
        else:
            _draw_uniform(numbers, state, row)


@parallel
def _fill(task: int, tasks: int, rows: Int64s, slot: Matrix, initial: float) -> None:
    for turn in range(len(rows) * task // tasks, len(rows) * (task + 1) // tasks):
        _fill_row(rows, turn, slot, initial)
