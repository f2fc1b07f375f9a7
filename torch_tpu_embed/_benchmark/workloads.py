"""Tables, and batches of ids that follow a power law."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

import torch_tpu_embed as te
from torch_tpu_embed._rules import Rule

RATE = 0.01
EPSILON = 1e-10
ADAGRAD = te.Adagrad(RATE, initial_accumulator_value=0, epsilon=EPSILON)
CRITEO_KAGGLE = (
    *(1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194),
    *(27, 14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572),
)


class HostBags(NamedTuple):
    """One table's share of a batch."""

    ids: Tensor
    splits: Tensor


@dataclass(frozen=True)
class Workload:
    sizes: tuple[int, ...]
    batch_size: int
    bag_size: int
    ragged: bool  # whether `bag_size` is the mean of a Poisson distribution
    dim: int = 64
    rule: Rule = ADAGRAD

    @property
    def state_bytes(self) -> int:
        """Of the weights and Adagrad's accumulators."""
        return sum(self.sizes) * self.dim * 4 * 2

    def with_a_tenth_of_the_rows(self) -> "Workload":
        return replace(self, sizes=tuple(max(size // 10, 1) for size in self.sizes))

    def with_at_most(self, rows: int) -> "Workload":
        return replace(self, sizes=tuple(min(size, rows) for size in self.sizes))

    def in_one_table(self) -> "Workload":
        """As many ids, all for the largest table."""
        return replace(self, sizes=(max(self.sizes),), batch_size=len(self.sizes) * self.batch_size)

    def with_ten_times_the_ids(self) -> "Workload":
        return replace(self, batch_size=10 * self.batch_size)

    def with_fixed_bags(self) -> "Workload":
        return replace(self, ragged=False)

    def draw(self, rng: np.random.Generator) -> list[HostBags]:
        batch = []
        for size in self.sizes:
            count = self.batch_size
            lengths = rng.poisson(self.bag_size, count) if self.ragged else np.full(count, self.bag_size)
            ranks = np.floor((size + 1.0) ** rng.random(lengths.sum()) - 1).astype(np.int64)
            splits = np.concatenate([[0], lengths.cumsum()])
            batch.append(HostBags(torch.from_numpy(ranks * 2654435761 % size), torch.from_numpy(splits)))
        return batch

    def gradients(self) -> list[Tensor]:
        """What the layers above would send back to each table's activations."""
        generator = torch.Generator().manual_seed(0)
        # All of one sign: Adagrad's first step would turn a sum that nearly cancels into a full step either way.
        return [torch.rand(self.batch_size, self.dim, generator=generator) + 0.1 for _ in self.sizes]


WORKLOADS = {
    "onehot": Workload(tuple(min(size, 1_000_000) for size in CRITEO_KAGGLE), 4096, 1, ragged=False),
    "multihot": Workload((250_000,) * 8, 2048, 20, ragged=True),
}
