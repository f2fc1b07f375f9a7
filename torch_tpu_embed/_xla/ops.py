"""Row gathers, scatters and sorts as XLA ops.

torch's own indexing ops widen indices to int64, wrap negative ones, and cannot say that they are sorted.
Here an index out of range reads some row and writes none, which is what padding needs.
"""

import itertools
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torch_tpu_embed._plan import NO_ROW
from torch_tpu_embed._xla import adapter
from torch_tpu_embed._xla.adapter import Op

Combine = Callable[[Op, Op], Op]


def sizes(op: Op) -> tuple[int, ...]:
    return tuple(op.shape().sizes)


def constant(like: Op, value: float, shape: Sequence[int] = (), dtype: str | None = None) -> Op:
    scalar = adapter.builder().Op.scalar(like.builder(), value, dtype or like.shape().dtype)
    return scalar.broadcast(tuple(shape))


def iota(like: Op, shape: Sequence[int], axis: int) -> Op:
    xb = adapter.builder()
    return xb.Op.iota(like.builder(), xb.mkshape("s32", shape), axis)


def per_row(op: Op, shape: Sequence[int]) -> Op:
    """A vector, repeated along the later axes of `shape`."""
    return op.broadcast_in_dim(tuple(shape), (0,))


def concat(ops: Sequence[Op], axis: int) -> Op:
    return ops[0] if len(ops) == 1 else adapter.builder().Op.concat_in_dim(ops, axis)


def add(a: Op, b: Op) -> Op:
    return a + b


def dot(a: Op, b: Op) -> Op:
    """`a @ b` would multiply at bfloat16 precision on a TPU."""
    return adapter.builder().mkop("Dot", (a.op, b.op), precision_config="highest")


def after(token: Op, read: Op) -> Op:
    """`token`, still zero, but now unknown to XLA until the matrix `read` is."""
    bits = read.slice((0, 0), (1, 1)).reshape((1,)).bitcast("s32")
    return token | (bits & constant(bits, 1)).min(constant(bits, 0))


def gather(source: Op, index: Op) -> Op:
    row = sizes(source)[1:]
    return adapter.builder().mkop(
        "Gather",
        (source.op, index.op),
        offset_dims=tuple(range(1, len(row) + 1)),
        collapsed_slice_dims=(0,),
        start_index_map=(0,),
        index_vector_dim=1,
        slice_sizes=(1, *row),
    )


def scatter(target: Op, index: Op, updates: Op, combine: Combine, *, ascending: bool) -> Op:
    scalar = target.shape().as_scalar()
    computation = adapter.builder().create_computation("combine", combine, (scalar, scalar))
    window = tuple(range(1, len(sizes(target))))
    return target.scatter(index, updates, computation, window, (0,), (0,), 1, indices_are_sorted=ascending)


def sum_runs(values: Op, runs: Op, count: int) -> Op:
    """Row `r` of the result is the sum of the `values` whose entry in the ascending `runs` is `r`."""
    return scatter(constant(values, 0, (count, sizes(values)[1])), runs, values, add, ascending=True)


@adapter.kernel
def row_range(like: Op, *, start: int, stop: int) -> Op:
    """`torch.arange` would put every number into the program as a constant."""
    return iota(like, (stop - start,), 0) + constant(like, start, dtype="s32")


@adapter.kernel
def take(source: Op, index: Op) -> Op:
    return gather(source, index)


@adapter.kernel
def pool(source: Op, index: Op, runs: Op, *gains: Op, count: int) -> Op:
    """Sums runs of `source[index] * gains`. Padding is in no run, so not even an infinity leaks from it."""
    values = gather(source, index)
    for gain in gains:
        values = values * per_row(gain, sizes(values))
    return sum_runs(values, runs, count)


@adapter.kernel
def add_rows(dense: Op, rows: Op, values: Op) -> Op:
    return scatter(dense, rows, values, add, ascending=False)


@adapter.kernel
def put_rows(dense: Op, rows: Op, values: Op) -> Op:
    return scatter(dense, rows, values, lambda old, new: new, ascending=True)


@adapter.kernel
def reduce_rows(start: Op, rows: Op, values: Op, *, largest: bool) -> Op:
    return scatter(start, rows, values, lambda a, b: a.max(b) if largest else a.min(b), ascending=False)


@adapter.kernel
def split(source: Op, *, counts: tuple[int, ...]) -> list[Op]:
    return [source.slice_in_dim(*run, 0) for run in itertools.pairwise([0, *itertools.accumulate(counts)])]


@adapter.kernel
def look_up_by_range(rows: Op, by_range: Op, *, inner_splits: tuple[int, ...]) -> Op:
    """For each row, `by_range[number of splits at or below it]`."""
    shape = (sizes(rows)[0], len(inner_splits))
    if not inner_splits:
        return by_range.reshape(()).broadcast(shape[:1])
    splits = adapter.builder().Op.constant(rows.builder(), torch.tensor(inner_splits, dtype=torch.int32, device="cpu"))
    passed = (per_row(rows, shape) >= splits.broadcast(shape[:1])).cast("s32")
    return gather(by_range, passed.reduce(constant(rows, 0), add, (1,)))


@adapter.kernel
def route_ids(ids: Op, *, shards: int) -> list[Op]:
    """`RowMap.locate` on the device: `[shards * ids]` local rows, and each id's position among them.

    Run `s` has the rows of the ids that shard `s` owns, and `NO_ROW` for all others and for negative ids.
    """
    (count,) = sizes(ids)
    shape, divisor = (shards, count), constant(ids, shards)
    owners, rows = ids % divisor, ids / divisor
    owned = (owners.broadcast(shape[:1]) == iota(ids, shape, 0)) & (ids >= constant(ids, 0)).broadcast(shape[:1])
    requested = owned.select(rows.broadcast(shape[:1]), constant(ids, NO_ROW, shape))
    return [requested.reshape((shards * count,)), owners * constant(ids, count) + iota(ids, (count,), 0)]


def sum_by_row(rows: Tensor, values: Tensor, *, count: int) -> list[Tensor]:
    """At most `count` distinct rows, ascending and padded with `NO_ROW`, and the sum of each one's values."""
    ascending, order, changes = _sort_rows(rows)
    # The builder cannot express the window that the TPU compiler rewrites into a scan, but torch's cumsum does.
    return _sum_sorted(ascending, order, changes.cumsum(0, dtype=torch.int32), values, count=count)


@adapter.kernel
def _sort_rows(rows: Op) -> list[Op]:
    """The rows ascending, where each came from, and a 1 wherever one differs from the one before."""
    xb, (length,) = adapter.builder(), sizes(rows)
    compare = xb.create_computation("compare", lambda a, b, _i, _j: a < b, [rows.shape().as_scalar()] * 4)
    pairs = xb.Op.sort([rows, iota(rows, (length,), 0)], compare, dimension=0, is_stable=True)
    ascending, order = pairs.get_tuple_element(0), pairs.get_tuple_element(1)
    previous = concat([ascending.slice_in_dim(0, 1, 0), ascending.slice_in_dim(0, length - 1, 0)], 0)
    return [ascending, order, (ascending != previous).cast("s32")]


@adapter.kernel
def _sum_sorted(ascending: Op, order: Op, runs: Op, values: Op, *, count: int) -> list[Op]:
    distinct = scatter(constant(runs, NO_ROW, (count,)), runs, ascending, lambda a, b: a.min(b), ascending=True)
    return [distinct, sum_runs(gather(values, order), runs, count)]
