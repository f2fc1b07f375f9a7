"""The contenders that only the full benchmark has."""

import time
from typing import Any

import numpy as np
from torch import Tensor

from torch_tpu_embed._benchmark.contenders import Contender, Ours
from torch_tpu_embed._benchmark.workloads import HostBags, Workload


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
