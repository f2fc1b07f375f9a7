"""Keeps each query's best rows in a heap, whose root is the worst of them. Importing this imports Numba."""

from typing import Annotated

import numpy as np

from torch_tpu_embed._compiled.jit import Int32s, Int64s, array, inlined, kernel
from torch_tpu_embed._compiled.parallel import parallel

Scores = Annotated[np.ndarray, array(np.float32, 2)]
BestScores = Annotated[np.ndarray, array(np.float32, 2, written=True)]
BestRows = Annotated[np.ndarray, array(np.int32, 2, written=True)]

_RUN = 64  # So many scores are compared with the root at once, by vector instructions.


@inlined
def _is_worse(score: float, row: int, other_score: float, other_row: int) -> bool:
    return (score < other_score) | ((score == other_score) & (row > other_row))


@inlined
def _replace_root(scores: np.ndarray, rows: np.ndarray, size: int, score: float, row: int) -> None:
    at, child = 0, 1
    while child < size:
        if child + 1 < size:
            child += _is_worse(scores[child + 1], rows[child + 1], scores[child], rows[child])
        if not _is_worse(scores[child], rows[child], score, row):
            break
        scores[at], rows[at] = scores[child], rows[child]
        at, child = child, 2 * child + 1
    scores[at], rows[at] = score, row


@inlined
def _holds(ascending: np.ndarray, start: int, stop: int, row: int) -> bool:
    while start < stop:
        middle = (start + stop) >> 1
        if ascending[middle] == row:
            return True
        start, stop = (middle + 1, stop) if ascending[middle] < row else (start, middle)
    return False


@inlined
def _any_above(scores: np.ndarray, start: int, least: float) -> bool:
    found = False
    for at in range(_RUN):
        found |= scores[np.uint64(start + at)] > least
    return found


@parallel
def offer(
    number: int,
    count: int,
    block: Scores,
    first_row: int,
    best_scores: BestScores,
    best_rows: BestRows,
    hidden: Int32s,
    excluded: Int32s,
    splits: Int64s,
) -> None:
    """Offers a block of scores to share `number` of `count` of the heaps. `splits` divides `excluded` among them.

    Rows come in ascending order and must beat the root, so a tie keeps the lower one, and NaN never enters. Few
    rows get that far, and only those are sought among the hidden and the excluded.
    """
    queries, width = block.shape
    for query in range(queries * number // count, queries * (number + 1) // count):
        offered, scores, rows = block[query], best_scores[query], best_rows[query]
        for start in range(0, width, _RUN):
            if start + _RUN <= width and not _any_above(offered, start, scores[0]):
                continue
            for at in range(start, min(start + _RUN, width)):
                score, row = offered[np.uint64(at)], first_row + at
                if score > scores[0] and not (
                    _holds(hidden, 0, len(hidden), row) or _holds(excluded, splits[query], splits[query + 1], row)
                ):
                    _replace_root(scores, rows, len(scores), score, row)


@kernel
def sort(best_scores: BestScores, best_rows: BestRows) -> None:
    """Turns each heap into a list with the best first."""
    for query in range(len(best_scores)):
        scores, rows = best_scores[query], best_rows[query]
        for last in range(len(scores) - 1, 0, -1):
            score, row, scores[last], rows[last] = scores[last], rows[last], scores[0], rows[0]
            _replace_root(scores, rows, last, score, row)
