"""`TorchScan`: a scan in torch's own ops. On a CPU, compiled heaps pick the best scores."""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed._core.scan import Eligible, Scan, Softmax
from torch_tpu_embed._core.stack import Stack
from torch_tpu_embed._rules import WEIGHT

# A block has about this many scores. On a CPU they stay in the cache, and on a GPU they are worth a launch.
_CPU_SCORES, _GPU_SCORES = 1 << 20, 1 << 24
_FEWEST_ROWS = 64
_SCORES_WORTH_A_THREAD = 1 << 16
_HEAPS_AT_ONCE = 1024  # More would leave each too few scores of a block.


class TorchScan(Scan):
    def __init__(self, stack: Stack, member: int) -> None:
        weight = stack.store.view(member, WEIGHT)
        assert weight is not None
        self._weight = weight

    @property
    def memory(self) -> Tensor:
        return self._weight

    def _blocks(self, queries: Tensor, count: Tensor) -> Iterator[tuple[int, Tensor, Tensor]]:
        """Each block's first row, its weights and its scores. The next block overwrites the scores."""
        rows, (length, dim) = int(count), queries.shape
        step = (_CPU_SCORES if queries.is_cpu else _GPU_SCORES) // max(length, dim)
        step = max(step - step % _FEWEST_ROWS, _FEWEST_ROWS)
        memory = queries.new_empty(length * min(step, rows))
        for start in range(0, rows, step):
            weights = self._weight[start : min(start + step, rows)].to(queries.dtype)
            yield start, weights, torch.mm(queries, weights.T, out=memory[: length * len(weights)].view(length, -1))

    def top_k(self, queries: Tensor, k: int, eligible: Eligible) -> tuple[Tensor, Tensor]:
        if queries.is_cpu and queries.dtype == torch.float32:
            return self.top_k_by_heaps(queries, k, eligible)
        return self.top_k_by_sorting(queries, k, eligible)

    def top_k_by_heaps(self, queries: Tensor, k: int, eligible: Eligible) -> tuple[Tensor, Tensor]:
        from torch_tpu_embed._compiled.parallel import task_count
        from torch_tpu_embed._plain import heaps

        best, best_rows = _no_results(queries, k)
        askers, excluded = np.ascontiguousarray(eligible.excluded.numpy().T)
        splits, hidden = np.searchsorted(askers, np.arange(len(queries) + 1)), eligible.hidden.numpy()
        for first in range(0, len(queries), _HEAPS_AT_ONCE):
            own = slice(first, first + _HEAPS_AT_ONCE)
            state = best[own].numpy(), best_rows[own].numpy(), hidden, excluded, splits[first:]
            for start, _, scores in self._blocks(queries[own], eligible.size):
                heaps.offer(task_count(scores.numel(), _SCORES_WORTH_A_THREAD), scores.numpy(), start, *state)
        heaps.sort(best.numpy(), best_rows.numpy())
        return best, best_rows

    def top_k_by_sorting(self, queries: Tensor, k: int, eligible: Eligible) -> tuple[Tensor, Tensor]:
        """`torch.topk` would break ties at random."""
        best, best_rows = _no_results(queries, k)
        (askers, excluded), hidden = eligible.excluded.T, eligible.hidden
        for start, weights, scores in self._blocks(queries, eligible.size):
            stop = start + len(weights)
            inside = (excluded >= start) & (excluded < stop)
            scores[askers[inside], excluded[inside] - start] = -torch.inf
            scores[:, hidden[(hidden >= start) & (hidden < stop)] - start] = -torch.inf
            scores.nan_to_num_(-torch.inf, torch.inf, -torch.inf)
            rows = torch.arange(start, stop, dtype=torch.int32, device=scores.device).expand_as(scores)
            best, best_rows = _best(torch.cat([best, scores], 1), torch.cat([best_rows, rows], 1), k)
        return best, best_rows

    def merge(self, scores: Tensor, rows: Tensor, k: int) -> tuple[Tensor, Tensor]:
        shards = torch.arange(len(rows), dtype=torch.int32, device=rows.device)[:, None, None]
        ids, order = torch.where(rows < 0, rows, rows * len(rows) + shards).transpose(0, 1).flatten(1).sort(dim=1)
        return _best(scores.transpose(0, 1).flatten(1).gather(1, order), ids, k)

    def softmax(self, queries: Tensor, targets: Tensor, count: Tensor) -> tuple[Softmax, Tensor]:
        peak, (total, picked) = queries.new_full((len(queries),), -torch.inf), queries.new_zeros(2, len(queries))
        for start, _, scores in self._blocks(queries, count):
            inside, columns = _columns(targets, start, scores)
            picked = torch.where(inside, scores.gather(1, columns)[:, 0], picked)
            earlier, peak = peak, torch.maximum(peak, scores.amax(1))
            shift = peak.masked_fill(peak == -torch.inf, 0)
            total = total * (earlier - shift).exp() + scores.sub_(shift[:, None]).exp_().sum(1)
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
        of_queries = torch.zeros_like(queries) if for_queries else None
        of_rows = None if row_scale is None else queries.new_empty(self._weight.shape)
        scaled, factor = queries * (row_scale or 1), (upstream / softmax.total)[:, None]
        idle = (upstream == 0).nonzero()[:, 0]  # An infinite weight would give padded queries a softmax of NaN.
        for start, weights, scores in self._blocks(queries, count):
            inside, columns = _columns(targets, start, scores)
            of_scores = scores.sub_(softmax.peak[:, None]).exp_().mul_(factor).index_fill_(0, idle, 0)
            of_scores.scatter_add_(1, columns, torch.where(inside, -upstream, 0)[:, None])
            if of_queries is not None:
                of_queries.addmm_(of_scores, weights)
            if of_rows is not None:
                torch.mm(of_scores.T, scaled, out=of_rows[start : start + len(weights)])
        if of_rows is not None:
            of_rows[int(count) :] = 0
        return of_queries, of_rows


def _no_results(queries: Tensor, k: int) -> tuple[Tensor, Tensor]:
    shape = (len(queries), k)
    return queries.new_full(shape, -torch.inf), queries.new_full(shape, -1, dtype=torch.int32)


def _best(scores: Tensor, ids: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """The `k` best columns of each line, the earlier first in a tie. Adding zero makes -0.0 tie with 0.0 on a GPU."""
    scores, order = (scores + 0.0).sort(dim=1, descending=True, stable=True)
    return scores[:, :k].contiguous(), ids.gather(1, order[:, :k])


def _columns(targets: Tensor, start: int, scores: Tensor) -> tuple[Tensor, Tensor]:
    """Whether each target is in the block, and `[queries, 1]`: its column there, or else any."""
    offsets = targets.long() - start
    columns = offsets.clamp(0, scores.shape[1] - 1)
    return columns == offsets, columns[:, None]
