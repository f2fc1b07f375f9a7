"""`Runs`: sums of rows that have yet to be computed."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor


class Runs(NamedTuple):
    """Sum `r` is that of `gains[e] * source[rows[e]]` over `splits[r] <= e < splits[r + 1]`."""

    source: Sequence[Tensor]  # the pieces of one matrix, in each of which a row's elements are neighbours
    rows: np.ndarray  # int32
    splits: np.ndarray | None = None  # int32. None: each run is one entry
    gains: np.ndarray | None = None  # float32. None: all are 1

    @property
    def entry_count(self) -> int:
        return len(self.rows)

    @property
    def run_count(self) -> int:
        return len(self.rows) if self.splits is None else len(self.splits) - 1
