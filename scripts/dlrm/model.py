"""DLRM with the low-rank cross network of DCN V2 (Wang et al., 2021), as in MLPerf Training."""

import dataclasses
import functools
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from training.rows import ABSENT, Rows
from training.trainer import Model

import torch_tpu_embed as te
from dlrm.columns import CATEGORIES, COUNTS, NAMES
from dlrm.hashing import mix
from dlrm.sizes import Sizes

TABLES = NAMES[-CATEGORIES:]
EPSILON = 1e-8  # Adagrad's


class DLRM(Model):
    """Predicts the logit of a click. A mesh or a group shards the tables by row, but not the dense layers."""

    def __init__(self, sizes: Sizes, device: torch.device, mesh: Any = None, group: Any = None) -> None:
        super().__init__()
        self.sizes = sizes
        width = (1 + len(TABLES)) * sizes.bottom[-1]
        # Made on the host, so that a seed gives the same model on every device.
        self.bottom = _mlp(COUNTS, *sizes.bottom).to(device)
        self.crosses = nn.ModuleList(
            nn.Sequential(nn.Linear(width, sizes.cross_rank, bias=False), nn.Linear(sizes.cross_rank, width))
            for _ in range(sizes.cross_layers)
        ).to(device)
        self.top = _mlp(width, *sizes.top)[:-1].to(device)
        features = {name: _feature(name, rows, sizes) for name, rows in zip(TABLES, sizes.rows)}
        rule = te.Adagrad(sizes.learning_rate, initial_accumulator_value=0.0, epsilon=EPSILON)
        self.embedding = te.TPUEmbedding(features, rule, device=device, mesh=mesh, process_group=group)

    def dense_optimizer(self) -> torch.optim.Optimizer:
        layers = nn.ModuleList([self.bottom, self.crosses, self.top])
        return torch.optim.Adagrad(layers.parameters(), self.sizes.learning_rate, eps=EPSILON)

    def features(self, rows: Rows) -> dict[str, np.ndarray]:
        """Turns each category into a bag of ids: like MLPerf, it makes multi-hot input out of a one-hot log."""
        ids = {}
        for name, values, size, bag in zip(TABLES, rows["categories"].T, self.sizes.rows, self.sizes.bags):
            keys = values[:, None] + (np.arange(bag) << 40)
            own = keys if self.sizes.has_vocabularies else (mix(keys) % np.uint64(size)).astype(np.int64)
            ids[name] = np.where(values[:, None] == ABSENT, ABSENT, own)
        return ids

    def forward(self, ids: te.Batch, values: dict[str, Tensor]) -> Tensor:
        counts = values["counts"]
        dense = self.bottom(counts.sign() * counts.abs().log1p())
        first = crossed = torch.cat([dense, *self.embedding(ids).values()], dim=1)
        for cross in self.crosses:
            crossed = first * cross(crossed) + crossed
        return self.top(crossed).squeeze(1)

    def losses(self, ids: te.Batch, values: dict[str, Tensor]) -> Tensor:
        return nn.functional.binary_cross_entropy_with_logits(self(ids, values), values["label"], reduction="none")


def resumed_sizes(sizes: Sizes, shapes: dict[str, tuple[int, ...]]) -> Sizes:
    """`sizes` with the rows in a checkpoint's `shapes`, if its run had the same --model and --max_rows.

    Ids are hashed modulo the rows, so a run keeps the sizes that it began with, even if --model's have changed.
    """
    rows: list[int] = []
    for table in TABLES:
        match shapes.get(f"embedding.tables.{table}.weight"):
            case [int(count), width] if count > 0 and width == sizes.bottom[-1]:
                rows.append(count)
            case _:
                return sizes
    return dataclasses.replace(sizes, rows=tuple(rows)) if max(rows) == max(sizes.rows) else sizes


def _feature(name: str, rows: int, sizes: Sizes) -> te.FeatureConfig:
    initializer = functools.partial(nn.init.uniform_, a=-(rows**-0.5), b=rows**-0.5)
    keys = te.Vocabulary() if sizes.has_vocabularies else None
    table = te.TableConfig(rows, sizes.bottom[-1], initializer, combiner="sum", name=name, keys=keys)
    return te.FeatureConfig(table, padding_id=ABSENT)


def _mlp(*widths: int) -> nn.Sequential:
    return nn.Sequential(*(layer for pair in pairwise(widths) for layer in (nn.Linear(*pair), nn.ReLU())))
