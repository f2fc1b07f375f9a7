"""The contenders that only the full benchmark has."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer

import torch_tpu_embed as te
from torch_tpu_embed._benchmark.contenders import Contender, OnDevice, Ours
from torch_tpu_embed._benchmark.workloads import RATE, HostBags, Workload


class Tracing(Ours):
    """Times only the Python of a step on XLA, given a `Batch`."""

    def arrange(self, batch: list[HostBags]) -> Any:
        return self.embedding.prepare(super().arrange(batch))

    def time(self, batch: Any) -> float:
        start = time.perf_counter()
        outputs = self.trace(batch)
        elapsed = time.perf_counter() - start
        self.runtime.finish()
        del outputs
        return elapsed


class UnderTorchOptimizer(OnDevice):
    """A model of `nn.EmbeddingBag`s, stock or after `convert(model, sparse=True)`, with the same torch optimizer.

    Stock's gradients are sparse if the optimizer steps `by_row`.
    """

    def __init__(
        self,
        workload: Workload,
        device: str,
        make: Callable[..., Optimizer],
        *,
        by_row: bool,
        converted: bool,
        host_ids: bool = False,
    ) -> None:
        super().__init__(workload, device)
        options: dict[str, Any] = {"freeze": False, "mode": "sum", "sparse": by_row}
        tables = [
            nn.EmbeddingBag.from_pretrained(torch.zeros(size, workload.dim), **options) for size in workload.sizes
        ]
        self.model = (te.convert(nn.ModuleList(tables), sparse=True) if converted else nn.ModuleList(tables)).to(device)
        self.optimizer, self.ids_device = make(self.model.parameters(), lr=RATE), "cpu" if host_ids else device

    def arrange(self, batch: list[HostBags]) -> Any:
        return [(ids.to(self.ids_device), splits[:-1].to(self.ids_device)) for ids, splits in batch]

    def look_up(self, batch: Any) -> list[Tensor]:
        self.optimizer.zero_grad()
        return [table(*bags) for table, bags in zip(self.model, batch)]


class Prepare(Ours):
    def __init__(self, workload: Workload) -> None:
        super().__init__(workload, "meta")

    def step(self, batch: Any) -> list[Tensor]:
        self.embedding.prepare(batch)
        return []


class JaxPacking(Contender):
    """jax-tpu-embedding's C++ preprocessing, for one chip with four SparseCores."""

    def __init__(self, workload: Workload) -> None:
        import jax
        from jax_tpu_embedding.sparsecore.lib.nn import embedding, embedding_spec

        limit = workload.batch_size * workload.bag_size // 2  # of a partition; it aborts past it
        self.features = [
            embedding_spec.FeatureSpec(
                name=f"feature_{index}",
                table_spec=embedding_spec.TableSpec(
                    name=f"table_{index}",
                    vocabulary_size=size,
                    embedding_dim=workload.dim,
                    initializer=jax.nn.initializers.zeros,
                    optimizer=embedding_spec.AdagradOptimizerSpec(),
                    combiner="sum",
                    max_ids_per_partition=limit,
                    max_unique_ids_per_partition=limit,
                ),
                input_shape=(workload.batch_size, 1),
                output_shape=(workload.batch_size, workload.dim),
            )
            for index, size in enumerate(workload.sizes)
        ]
        embedding.prepare_feature_specs_for_training(self.features, 1, 4)
        self.pack, self.ragged = embedding.preprocess_sparse_dense_matmul_input, workload.ragged

    def _rows(self, values: np.ndarray, splits: Tensor) -> np.ndarray:
        if not self.ragged:
            return values.reshape(len(splits) - 1, -1)
        return np.fromiter(np.split(values, splits[1:-1].numpy()), object)

    def arrange(self, batch: list[HostBags]) -> Any:
        ids = [self._rows(ids.int().numpy(), splits) for ids, splits in batch]
        return ids, [self._rows(np.ones(len(ids), np.float32), splits) for ids, splits in batch]

    def step(self, batch: Any) -> list[Tensor]:
        self.pack(*batch, self.features, 1, 1, num_sc_per_device=4)
        return []
