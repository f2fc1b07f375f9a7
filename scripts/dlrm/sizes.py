"""The sizes that --model selects."""

import dataclasses
from dataclasses import dataclass


@dataclass(frozen=True)
class Sizes:
    rows: tuple[int, ...]  # of each table
    bags: tuple[int, ...]  # the ids that a sample looks up in each table
    bottom: tuple[int, ...]  # the last is also the width of the tables
    cross_layers: int
    cross_rank: int
    top: tuple[int, ...]
    batch_size: int
    learning_rate: float
    has_vocabularies: bool = False  # whether each id gets a row of its own, or is hashed to one

    def capped(self, max_rows: int) -> "Sizes":
        return dataclasses.replace(self, rows=tuple(min(rows, max_rows) for rows in self.rows))


# The 204,184,588 rows are those of the reference, in the README of mlcommons/training's torchrec_dlrm.
MLPERF = Sizes(
    rows=(
        *(40_000_000, 39_060, 17_295, 7_424, 20_265, 3, 7_122, 1_543, 63, 40_000_000, 3_067_956, 405_282, 10),
        *(2_209, 11_938, 155, 4, 976, 14, 40_000_000, 40_000_000, 40_000_000, 590_152, 12_973, 108, 36),
    ),
    bags=(3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1),
    bottom=(512, 256, 128),
    cross_layers=3,
    cross_rank=512,
    top=(1024, 1024, 512, 256, 1),
    batch_size=65_536,
    learning_rate=0.004,
)

# Its tables are equal, since each edition of Criteo's log has the large vocabularies in other columns.
SMALL = Sizes(
    rows=(50_000,) * 26,
    bags=(1,) * 26,
    bottom=(64, 16),
    cross_layers=2,
    cross_rank=32,
    top=(128, 64, 1),
    batch_size=512,
    learning_rate=0.02,
)

MODELS = {"small": SMALL, "mlperf": MLPERF}
