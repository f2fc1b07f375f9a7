"""`Retrieval`: the methods that score queries against all of a table's rows."""

import functools
import numbers
import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.autograd.forward_ad import unpack_dual

from torch_tpu_embed import _checks, _devices, _torch_compat
from torch_tpu_embed._config import Hashed
from torch_tpu_embed._core.capacity import Capacity
from torch_tpu_embed._core.row_stack import RowStack
from torch_tpu_embed._core.search import Candidates, SavedLoss, Search
from torch_tpu_embed._core.table_gradient import TableGradient
from torch_tpu_embed._core.table_rows import TableRows
from torch_tpu_embed._core.vocabulary.key_map import KeyMap
from torch_tpu_embed._inputs import scoring
from torch_tpu_embed._inputs.errors import check_size
from torch_tpu_embed._inputs.ragged import Ragged
from torch_tpu_embed._modules.table_methods import calling_together
from torch_tpu_embed._modules.table_module import TableModule, table_ref
from torch_tpu_embed._runtime import outside_inference_mode, without_gradients
from torch_tpu_embed._tables.autograd import Need, attach
from torch_tpu_embed._tables.collection import TableRef
from torch_tpu_embed._tables.lookup import Lookup
from torch_tpu_embed._tables.table import Table
from torch_tpu_embed._tables.tracers import active_tracer
from torch_tpu_embed._tensors.wrapper import Wrapper
from torch_tpu_embed._torch_compat import never_compiled

# On XLA, each table's lists of the rows that `top_k` may not return are padded to these sizes.
_capacities: "weakref.WeakKeyDictionary[Table, Capacity]" = weakref.WeakKeyDictionary()


class Retrieval(TableModule):
    """With a process group, every rank calls each method, with queries of its own that may be empty."""

    @never_compiled
    @without_gradients
    def top_k(self, queries: Tensor, k: int, *, exclude: Ragged | None = None) -> tuple[Tensor, Tensor]:
        """The exact largest inner products of each query with the table as it is now, and their ids.

        A tie goes to the lower id. An excluded id, `padding_idx`, and a row that scores NaN or -inf are never
        returned. When fewer than `k` rows remain, the rest have a score of -inf and an id of -1.

        In a `Vocabulary`, ids are keys, and ties have an order that repeats. Free rows are never returned, and an
        excluded key need not have a row. A `Hashed` table refuses, since it does not know its keys.

        Args:
            queries: `[n, dim]` vectors, on the table's device.
            k: How many results each query gets.
            exclude: A `Ragged` on the host, with the ids that each query may not get.

        Returns:
            Float32 scores and int64 ids, each `[n, k]` with the best first, on the table's device. Keys are on the
            host. Neither has a gradient.

        Example:
            >>> items = te.Embedding.from_pretrained(torch.tensor([[1.0, 0.0], [2.0, 1.0], [3.0, -1.0]]))
            >>> scores, ids = items.top_k(torch.eye(2), 2, exclude=te.Ragged.from_lists([[2], []]))
            >>> scores.tolist(), ids.tolist()
            ([[2.0, 1.0], [1.0, 0.0]], [[1, 0], [1, 0]])
        """
        return table_ref(self).collection.locked(lambda: self._top_k(queries, k, exclude))

    def _top_k(self, queries: Tensor, k: int, exclude: Ragged | None) -> tuple[Tensor, Tensor]:
        ref = table_ref(self)
        table, subject = ref.table, f"top_k of table {ref.table.name!r}"
        _refuse_tracers(subject)
        with calling_together(self, "searching the rows"):
            stack = _stack_to_score(ref, self.weight, queries, subject)
            count, k = queries.shape[0], _checks.integer("k", k, 1)
            check_size(max(count, 1) * k, "results", subject)
            askers, excluded = scoring.exclusions(subject, exclude, count)
            if isinstance(table.config.keys, Hashed):
                raise ValueError(
                    f"{subject}: with keys={table.config.keys} it does not know which keys a row stands for. Use "
                    "keys=Vocabulary()."
                )
            if table.key_map is None:
                scoring.check_rows(subject, "the excluded id", askers, excluded, table.shape[0])
        padding_idx = getattr(self, "padding_idx", None)
        hidden = np.array([] if padding_idx is None else [padding_idx], np.int64)
        barred = _Barred(hidden, askers, excluded.astype(np.int64))
        if table.key_map is None:
            return _best_rows(ref, stack, queries, k, barred)
        scores, rows = _best_rows(ref, stack, queries, k, barred.as_rows(table.key_map))
        stack.runtime.sync_if_pending([rows])
        keys = rows.cpu().numpy().copy()
        keys[keys >= 0] = table.key_map.keys_in(keys[keys >= 0])
        return scores, torch.from_numpy(keys)

    @never_compiled
    @outside_inference_mode
    def cross_entropy(
        self, queries: Tensor, targets: Any, *, ignore_index: int = -100, reduction: str = "mean"
    ) -> Tensor:
        """`F.cross_entropy(queries @ weight.T, targets)` in float32, without holding all scores or the whole table.

        The table's gradient merges with its lookups', and the next step updates every row, `padding_idx` included.
        A table with `keys` refuses.

        Args:
            queries: `[n, dim]` vectors, on the table's device.
            targets: `[n]` ids. On the host they are checked at once. On an XLA device a later call raises for a bad
                one, which has counted as ignored.
            ignore_index: A target that has no loss, and does not count in the mean.
            reduction: "mean", "sum", or "none" for the `[n]` losses.

        Example:
            >>> items = te.Embedding.from_pretrained(torch.zeros(1000, 16))
            >>> round(items.cross_entropy(torch.randn(2, 16), torch.tensor([3, 14])).exp().item())
            1000
        """
        return table_ref(self).collection.locked(lambda: self._cross_entropy(queries, targets, ignore_index, reduction))

    def _cross_entropy(self, queries: Tensor, targets: Any, ignore_index: int, reduction: str) -> Tensor:
        ref = table_ref(self)
        subject = f"cross_entropy of table {ref.table.name!r}"
        _refuse_tracers(subject)
        with calling_together(self, "taking a softmax over the rows"):
            tensor = self.weight
            stack = _stack_to_score(ref, tensor, queries, subject)
            if ref.table.config.keys:
                raise ValueError(
                    f"{subject}: with keys={ref.table.config.keys} its rows are not a fixed set of classes. Use "
                    "sampled_softmax."
                )
            if any(unpack_dual(one).tangent is not None for one in (queries, tensor)):
                raise RuntimeError(f"{subject} has no forward-mode derivative. Use queries @ table.weight.T.")
            _checks.choice("reduction", reduction, scoring.REDUCTIONS)
            count = queries.shape[0]
            targets = _targets(ref, stack, scoring.integers(subject, "targets", targets, count, "query"), ignore_index)
        trains = torch.is_grad_enabled() and (queries.requires_grad or tensor.requires_grad)
        most_queries, any_trains = stack.exchange.ranks.agree([count, trains], None)
        search = _search(ref, stack, most_queries)
        if any_trains and not trains:  # This rank's shard has a share in the gradient of another rank's queries.
            queries = queries.detach().requires_grad_()
        own = search.padded(queries.to(stack.plan.precision))
        with stack.runtime.tracing():
            losses, saved = search.cross_entropy(own.detach(), search.padded(targets, -1))
        if any_trains:
            writes = _torch_compat.write_count(search.scan.memory)
            backward = functools.partial(
                _backward, ref, tensor, search, saved, writes, ref.collection.lookups.agreements
            )
            (losses,) = attach(
                [losses], [True], [own, tensor], lambda *given: ref.collection.locked(lambda: backward(*given))
            )
        counted = targets.to(stack.device) >= 0
        losses = losses[:count].masked_fill(~counted, 0)
        if reduction == "none":
            return losses
        return losses.sum() / counted.sum() if reduction == "mean" else losses.sum()


def _refuse_tracers(subject: str) -> None:
    if tracer := active_tracer():
        raise RuntimeError(
            f"{tracer} cannot follow {subject}, and would treat its results as constants. Give it only the towers."
        )


def _lookup(ref: TableRef, weight: Tensor) -> Lookup:
    return Lookup(ref.collection, {ref.number: weight}, ref.collection.lookups)


def _stack_to_score(ref: TableRef, tensor: Tensor, queries: Any, subject: str) -> RowStack:
    """The table's stack, if it can score `queries`. `tensor` is what the module holds as the table's Parameter."""
    if type(tensor) not in (Tensor, nn.Parameter) and not isinstance(tensor, Wrapper):
        raise TypeError(
            f"{subject}: the weight is a {type(tensor).__name__}, whose rows this library cannot reach. Give the "
            "table a rule, and shard it with process_group."
        )
    (stack,) = _lookup(ref, tensor).stacks()
    if not isinstance(stack, RowStack):
        raise ValueError(f"{subject}: backend='sparsecore' reads only rows that are looked up. Use backend='auto'.")
    scoring.check_vectors(subject, "queries", queries, stack.plan.dim, stack.device)
    return stack


def _search(ref: TableRef, stack: RowStack, most_queries: int) -> Search:
    member = stack.plan.tables.index(ref.number)
    return Search(stack, member, _devices.make_scan(stack, member), most_queries)


class _Barred(NamedTuple):
    """The int64 ids that a search may not return."""

    hidden: np.ndarray  # from every query
    askers: np.ndarray  # the query that each of `excluded` belongs to
    excluded: np.ndarray

    def as_rows(self, key_map: KeyMap) -> "_Barred":
        """The rows of those keys that have one. Every rank must call."""
        hidden, excluded = np.split(key_map.rows_of(np.concatenate([self.hidden, self.excluded])), [len(self.hidden)])
        return _Barred(hidden[hidden >= 0], self.askers[excluded >= 0], excluded[excluded >= 0])


def _best_rows(ref: TableRef, stack: RowStack, queries: Tensor, k: int, barred: _Barred) -> tuple[Tensor, Tensor]:
    count = queries.shape[0]
    most_queries, most_k = stack.exchange.ranks.agree([count, k], None)
    search = _search(ref, stack, most_queries)
    candidates = _candidates(search, barred, ref.table.key_map)
    with stack.runtime.tracing():
        own = search.padded(queries.to(stack.plan.precision))
        scores, rows = search.top_k(own, most_k, candidates, _capacities.setdefault(ref.table, Capacity()))
        return _fitted(scores, count, k, -torch.inf), _fitted(rows, count, k, -1)


def _candidates(search: Search, barred: _Barred, key_map: KeyMap | None) -> list[Candidates]:
    """What each of this process's shards may return."""
    shards, candidates = search.stack.exchange.shards, []
    received = search.send_exclusions(barred.askers, barred.excluded % shards, barred.excluded // shards)
    for part, (shard, pairs) in enumerate(zip(search.own_shards, received)):
        size, hidden = search.rows_on(shard), barred.hidden[barred.hidden % shards == shard] // shards
        if key_map is not None:
            size, free = key_map.shards[part].free_rows()
            hidden = np.concatenate([hidden, free])
        candidates.append(Candidates(size, hidden, pairs))
    return candidates


def _fitted(results: Tensor, count: int, k: int, fill: float) -> Tensor:
    """A new `[count, k]` tensor. Other ranks may have asked for more, and a short table gives less."""
    return F.pad(results[:count, :k], (0, max(k - results.shape[1], 0)), value=fill)


def _targets(ref: TableRef, stack: RowStack, targets: Tensor, ignore_index: Any) -> Tensor:
    """Int32 ids, with -1 for those to ignore. They stay on a lazy device, and are otherwise on the host."""
    subject, size = f"cross_entropy of table {ref.table.name!r}", ref.table.shape[0]
    if isinstance(ignore_index, bool) or not isinstance(ignore_index, numbers.Integral) or abs(int(ignore_index)) >> 63:
        raise ValueError(f"{subject}: ignore_index must be a 64-bit int. Received: {_checks.show(ignore_index)}")
    if stack.runtime.is_lazy and targets.device == stack.device:
        ids = targets.long()
        counted = ids != ignore_index
        valid = (ids >= 0) & (ids < size)
        queries = stack.runtime.row_range(0, ids.shape[0])
        error = functools.partial(scoring.not_a_row, subject, "the target", size=size)
        outcome = "This was an earlier call with targets on the device; the target was ignored."
        ref.collection.lookups.device_checks.add(counted & ~valid, error, queries, ids, outcome=outcome)
        return ids.masked_fill(~(counted & valid), -1).int()
    array = targets.cpu().numpy()
    kept = np.flatnonzero(array != ignore_index)
    scoring.check_rows(subject, "the target", kept, array[kept], size)
    narrow = np.full(len(array), -1, np.int32)
    narrow[kept] = array[kept]
    return torch.from_numpy(narrow)


def _backward(
    ref: TableRef,
    weight: Tensor,
    search: Search,
    saved: SavedLoss,
    writes: int,
    forward: int,
    gradients: Sequence[Tensor | None],
    needs_gradient: Sequence[Need],
) -> list[Tensor | None]:
    """The gradients of the padded queries and of the table's Parameter. It scores the table a second time."""
    table, stack, (for_queries, for_table) = ref.table, search.stack, needs_gradient
    rows, error = TableRows(stack, stack.plan.tables.index(ref.number)), None
    try:
        if torch.is_grad_enabled():
            raise RuntimeError("cross_entropy does not support create_graph=True. Use queries @ table.weight.T.")
        if _torch_compat.write_count(search.scan.memory) != writes:
            raise RuntimeError(
                f"Table {table.name!r} has been modified in place since cross_entropy read it, or a table stacked with "
                "it has, so the gradient may be wrong. Call backward() before step() and before any write."
            )
        if ref.is_stored and weight is table.parameter and ref.stored_table.rows.stack.store is not stack.store:
            raise RuntimeError(f"Table {table.name!r} was moved or assigned after cross_entropy read it. Repeat that.")
    except RuntimeError as refusal:
        error = refusal
    ref.collection.lookups.agree_before(
        f"running backward through the softmax of {table.name!r} in", error, forward=forward
    )
    for_any_queries, for_any_table = stack.exchange.ranks.agree([for_queries, for_table], None)
    if not for_any_queries and not for_any_table:  # The table was frozen after the forward.
        return [None, None]
    with stack.runtime.tracing():
        upstream = torch.zeros_like(saved.softmax.total) if gradients[0] is None else gradients[0]
        of_queries, of_rows = search.gradients(
            saved, upstream, for_queries=bool(for_any_queries), for_table=bool(for_table)
        )
    gradient = None if of_rows is None else TableGradient.of_local_rows(rows, of_rows)
    of_weight = None if gradient is None else _lookup(ref, weight).for_autograd(ref.number, gradient, for_table)
    return [of_queries if for_queries else None, of_weight]
