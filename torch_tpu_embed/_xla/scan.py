"""`XlaScan`: a scan as one `while` loop, so that its program does not grow with the table.

The loop passes the table along unchanged, and only slices whole lines from it. In that form the TPU compiler
copies no table.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from torch_tpu_embed._core.scan import Eligible, Scan, Softmax
from torch_tpu_embed._core.stack import Stack
from torch_tpu_embed._rules import WEIGHT
from torch_tpu_embed._xla import adapter, ops
from torch_tpu_embed._xla.adapter import Op
from torch_tpu_embed._xla.ops import constant, iota, per_row, sizes
from torch_tpu_embed._xla.packing import Packing, read_run
from torch_tpu_embed._xla.store import PackedStore

LOWEST = float("-inf")

# A block has about this many scores, and between these numbers of rows.
_SCORES, _FEWEST_ROWS, _MOST_ROWS = 1 << 23, 128, 8192


class _Layout(NamedTuple):
    """Where a table's rows are in its memory."""

    packing: Packing | None  # None for an ordinary `[rows, dim]` tensor
    start: int
    rows: int
    block_rows: int


class _Block(NamedTuple):
    """One turn of the loop. The last block is moved back until it fits, so it repeats rows."""

    first: Op  # the number of its first row
    weights: Op  # [rows, dim]
    scores: Op  # [queries, rows]
    rows: Op  # [rows]
    exists: Op  # [rows] False for a row that holds nothing
    counts: Op  # [rows] False for a repeated row too

    def per_column(self, op: Op) -> Op:
        return op.broadcast(sizes(self.scores)[:1])

    def per_query(self, op: Op) -> Op:
        return per_row(op, sizes(self.scores))

    def is_target(self, targets: Op) -> Op:
        return self.per_column(self.rows) == self.per_query(targets)


class XlaScan(Scan):
    def __init__(self, stack: Stack, member: int) -> None:
        self._store, self._span = stack.store, stack.plan.row_map.member_rows(member)
        self._buffer = stack.store.buffer_of(WEIGHT) if isinstance(stack.store, PackedStore) else None

    @property
    def memory(self) -> Tensor:
        return self._buffer.tensor if self._buffer else next(iter(self._store.tensors()))

    def _run(
        self, kernel: Callable[..., list[Tensor]], queries: Tensor, *operands: Tensor, **constants: object
    ) -> list:
        """Calls a kernel that loops over the table, and orders the table's next write after it."""
        buffer, (start, stop) = self._buffer, self._span
        block_rows = _SCORES // max(queries.shape) // _FEWEST_ROWS * _FEWEST_ROWS
        block_rows = min(max(block_rows, _FEWEST_ROWS), _MOST_ROWS, stop - start)
        layout = _Layout(buffer.packing if buffer else None, start, stop - start, block_rows)
        *results, token = kernel(
            buffer.local() if buffer else self.memory, queries, *operands, layout=layout, **constants
        )
        if buffer:
            buffer.note_read(token)
        return results

    def top_k(self, queries: Tensor, k: int, eligible: Eligible) -> tuple[Tensor, Tensor]:
        scores, rows = self._run(_top_k, queries, *eligible, k=k)
        return scores, rows

    def merge(self, scores: Tensor, rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
        scores, ids = _merge_shards(scores, rows, k=k)
        return scores, ids

    def softmax(self, queries: Tensor, targets: Tensor, count: Tensor) -> tuple[Softmax, Tensor]:
        peak, total, picked = self._run(_softmax, queries, count, targets)
        return Softmax(peak, total), picked

    def gradients(
        self,
        queries: Tensor,
        targets: Tensor,
        count: Tensor,
        softmax: Softmax,
        upstream: Tensor,
        *,
        for_queries: bool,
        row_scale: float | None,
    ) -> tuple[Tensor | None, Tensor | None]:
        operands = count, targets, *softmax, upstream
        results = self._run(_gradients, queries, *operands, for_queries=for_queries, row_scale=row_scale)
        return results[0] if for_queries else None, None if row_scale is None else results[-1]


def _loop(layout: _Layout, inputs: Sequence[Op], state: Sequence[Op], step: Callable[..., Sequence[Op]]) -> list[Op]:
    """The state after `step(block, queries, *rest, *state)` on every block, and then a read token.

    `inputs` are the table's memory, the queries, the count of rows, and the rest.
    """

    def more(row: Op, *_: Op) -> Op:
        return row < constant(row, layout.rows)

    def turn(row: Op, *carried: Op) -> list[Op]:
        memory, queries, count, *rest = carried
        state = step(_read_block(layout, memory, queries, count, row), queries, *rest)
        return [row + constant(row, layout.block_rows), *carried[: len(inputs)], *state]

    final = adapter.builder().Op.mkwhile([constant(inputs[2], 0), *inputs, *state], more, turn)
    results = [final.get_tuple_element(1 + len(inputs) + index) for index in range(len(state))]
    first = results[0] if len(sizes(results[0])) == 2 else results[0].reshape((*sizes(results[0]), 1))
    return [*results, ops.after(constant(inputs[2], 0, (1,)), first.slice((0, 0), (1, 1)).cast("f32"))]


def _read_block(layout: _Layout, memory: Op, queries: Op, count: Op, row: Op) -> _Block:
    length = layout.block_rows
    first = row.min(constant(row, layout.rows - length))
    if layout.packing:
        weights = read_run(memory, first + constant(row, layout.start), length, layout.packing)
    else:
        weights = memory.dynamic_slice((first, constant(row, 0)), (length, sizes(memory)[1]))
    weights, rows = weights.cast(queries.shape().dtype), iota(row, (length,), 0) + first
    exists = rows < count.reshape(())
    return _Block(first, weights, ops.dot(queries, weights.transpose((1, 0))), rows, exists, exists & (rows >= row))


def _where(condition: Op, op: Op, otherwise: float) -> Op:
    return condition.select(op, constant(op, otherwise, sizes(op)))


# The best rows


@adapter.kernel
def _top_k(memory: Op, queries: Op, count: Op, hidden: Op, excluded: Op, *, layout: _Layout, k: int) -> list[Op]:
    def step(block: _Block, queries: Op, hidden: Op, excluded: Op, best: Op, best_rows: Op) -> list[Op]:
        # A scatter skips the indices that are out of range, as those of other blocks are.
        zeros = constant(hidden, 0, sizes(hidden))
        counts = ops.scatter(block.counts.cast("s32"), hidden - block.first, zeros, _least, ascending=True)
        scores = block.scores
        scores = _where(block.per_column(counts > constant(counts, 0)) & (scores == scores), scores, LOWEST)
        scores = _where(scores != constant(scores, 0), scores, 0)  # TopK would put -0.0 after 0.0, and NaN first.
        scores = _exclude(scores, excluded - iota(excluded, sizes(excluded), 1) * block.first)
        columns = iota(scores, sizes(scores), 1)
        # XLA makes a TopK of just this form: a stable sort by `>` with an iota, and then slices.
        scores, columns = _first_columns(scores, columns, min(k, layout.block_rows), lambda a, b, _i, _j: a > b)
        return _best(ops.concat([best, scores], 1), ops.concat([best_rows, columns + block.first], 1), k)

    shape = (sizes(queries)[0], k)
    nothing = [constant(queries, LOWEST, shape), constant(count, -1, shape)]
    return _loop(layout, [memory, queries, count, hidden, excluded], nothing, step)


@adapter.kernel
def _merge_shards(scores: Op, rows: Op, *, k: int) -> list[Op]:
    shards, queries, each = sizes(rows)
    ids = _where(rows >= constant(rows, 0), rows * constant(rows, shards) + iota(rows, sizes(rows), 0), -1)
    scores, ids = (one.transpose((1, 0, 2)).reshape((queries, shards * each)) for one in (scores, ids))
    return _best(scores, ids, k)


def _least(a: Op, b: Op) -> Op:
    return a.min(b)


def _exclude(scores: Op, pairs: Op) -> Op:
    scalar = scores.shape().as_scalar()
    least = adapter.builder().create_computation("least", _least, (scalar, scalar))
    return scores.scatter(pairs, constant(scores, LOWEST, sizes(pairs)[:1]), least, (), (0, 1), (0, 1), 1)


def _best(scores: Op, ids: Op, k: int) -> list[Op]:
    """The best of a few candidates, the lower id first in a tie. On whole blocks this sort is 20 times slower."""
    return _first_columns(scores, ids, k, lambda a, b, i, j: (a > b) | ((a == b) & (i < j)))


def _first_columns(scores: Op, ids: Op, k: int, precedes: Callable[[Op, Op, Op, Op], Op]) -> list[Op]:
    xb = adapter.builder()
    shapes = [scores.shape().as_scalar()] * 2 + [ids.shape().as_scalar()] * 2
    pair = xb.Op.sort([scores, ids], xb.create_computation("precedes", precedes, shapes), dimension=1, is_stable=True)
    return [pair.get_tuple_element(index).slice_in_dim(0, k, 1) for index in range(2)]


# The full softmax


@adapter.kernel
def _softmax(memory: Op, queries: Op, count: Op, targets: Op, *, layout: _Layout) -> list[Op]:
    def step(block: _Block, queries: Op, targets: Op, earlier: Op, total: Op, picked: Op) -> list[Op]:
        counts, zero = block.per_column(block.counts), constant(queries, 0)
        scores = _where(counts, block.scores, LOWEST)
        peak = earlier.max(scores.reduce(constant(scores, LOWEST), lambda a, b: a.max(b), (1,)))
        shift = _where(peak != constant(peak, LOWEST), peak, 0)
        added = (scores - block.per_query(shift)).exp().reduce(zero, ops.add, (1,))
        found = _where(counts & block.is_target(targets), scores, 0).reduce(zero, ops.add, (1,))
        return [peak, total * (earlier - shift).exp() + added, picked + found]

    state = [constant(queries, value, sizes(targets)) for value in (LOWEST, 0, 0)]
    return _loop(layout, [memory, queries, count, targets], state, step)


@adapter.kernel
def _gradients(*inputs: Op, layout: _Layout, for_queries: bool, row_scale: float | None) -> list[Op]:
    def step(block: _Block, queries: Op, targets: Op, peak: Op, total: Op, upstream: Op, *state: Op) -> list[Op]:
        upstreams = block.per_query(upstream)
        of_scores = (block.scores - block.per_query(peak)).exp() * block.per_query(upstream / total)
        of_scores = of_scores - _where(block.is_target(targets), upstreams, 0)
        # An infinite weight would give padded queries a softmax of NaN.
        of_scores = _where(block.per_column(block.exists) & (upstreams != constant(upstream, 0)), of_scores, 0)
        results = []
        if for_queries:
            weights = _where(per_row(block.counts, sizes(block.weights)), block.weights, 0)
            results.append(state[0] + ops.dot(of_scores, weights))
        if row_scale is not None:  # A repeated row is written again, with the same values.
            of_rows = ops.dot(of_scores.transpose((1, 0)), queries * constant(queries, row_scale))
            results.append(state[-1].dynamic_update_slice(of_rows, (block.first, constant(block.first, 0))))
        return results

    queries = inputs[1]
    shapes = [sizes(queries)] * for_queries + [(layout.rows, sizes(queries)[1])] * (row_scale is not None)
    return _loop(layout, inputs, [constant(queries, 0, shape) for shape in shapes], step)
