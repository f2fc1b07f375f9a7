"""Ways to take a step: sum pooling, backward, and Adagrad with one accumulator per element, from zero weights."""

import time
from typing import Any

import numpy as np
import torch
import torch_xla
from torch import Tensor, nn

import torch_tpu_embed as te
from bench.workloads import DIM, EPSILON, RATE, Bags, Workload

RULE = te.Adagrad(RATE, initial_accumulator_value=0, epsilon=EPSILON)


class Contender:
    def arrange(self, batch: list[Bags]) -> Any:
        """The batch in the form that this contender's users hold it in. It is not timed."""
        raise NotImplementedError

    def step(self, batch: Any) -> list[Tensor]:
        """Returns each table's activations, once the device has finished."""
        raise NotImplementedError

    def time(self, batch: Any) -> float:
        start = time.perf_counter()
        self.step(batch)
        return time.perf_counter() - start


def finish(device: str) -> None:
    if device == "xla":
        torch_xla.sync(wait=True)
        torch_xla.core.xla_model.wait_device_ops()


class Ours(Contender):
    def __init__(self, workload: Workload, device: str) -> None:
        tables = [te.TableConfig(size, DIM, nn.init.zeros_, combiner="sum") for size in workload.sizes]
        self.embedding = te.TPUEmbedding([te.FeatureConfig(table) for table in tables], RULE, device=device)
        self.optimizer = te.EmbeddingOptimizer(self.embedding)
        self.gradients = [gradient.to(device) for gradient in workload.gradients()]
        self.device, self.ragged = device, workload.ragged

    def arrange(self, batch: list[Bags]) -> Any:
        return [te.Ragged(ids, splits) if self.ragged else ids for ids, splits in batch]

    def trace(self, batch: Any) -> list[Tensor]:
        outputs = self.embedding(batch)
        torch.autograd.backward(outputs, self.gradients)
        self.optimizer.step()
        return outputs

    def step(self, batch: Any) -> list[Tensor]:
        outputs = self.trace(batch)  # held across the sync, or XLA would not compute them
        finish(self.device)
        return outputs


class Tracing(Ours):
    """Times only the Python of a step on XLA, given a `Batch`."""

    def arrange(self, batch: list[Bags]) -> Any:
        return self.embedding.prepare(super().arrange(batch))

    def time(self, batch: Any) -> float:
        start = time.perf_counter()
        outputs = self.trace(batch)
        elapsed = time.perf_counter() - start
        finish(self.device)
        del outputs
        return elapsed


class Prepare(Ours):
    def __init__(self, workload: Workload) -> None:
        super().__init__(workload, "meta")

    def step(self, batch: Any) -> list[Tensor]:
        self.embedding.prepare(batch)
        return []


class Fbgemm(Contender):
    """FBGEMM's fused CPU kernel, given ids that are already joined across tables."""

    def __init__(self, workload: Workload) -> None:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        specs = [(size, DIM, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU) for size in workload.sizes]
        self.module = ops.SplitTableBatchedEmbeddingBagsCodegen(
            specs, optimizer=ops.OptimType.EXACT_ADAGRAD, learning_rate=RATE, eps=EPSILON
        )
        for weight in self.module.split_embedding_weights():
            weight.zero_()
        self.gradient = torch.cat(workload.gradients(), 1)

    def arrange(self, batch: list[Bags]) -> Any:
        lengths = torch.cat([splits.diff() for _, splits in batch])
        return torch.cat([ids for ids, _ in batch]), nn.functional.pad(lengths.cumsum(0), (1, 0))

    def step(self, batch: Any) -> list[Tensor]:
        output = self.module(*batch)
        output.backward(self.gradient)
        return list(output.detach().split(DIM, 1))


class Bagged(Contender):
    """A model of `nn.EmbeddingBag`s on XLA, as it is or converted."""

    def __init__(self, workload: Workload, *, converted: bool, ids_device: str) -> None:
        model = nn.ModuleList(
            nn.EmbeddingBag.from_pretrained(torch.zeros(size, DIM), freeze=False, mode="sum") for size in workload.sizes
        )
        self.model = (te.convert(model, RULE) if converted else model).to("xla")
        self.optimizer = (
            te.EmbeddingOptimizer(model) if converted else torch.optim.Adagrad(model.parameters(), RATE, eps=EPSILON)
        )
        self.gradients = [gradient.to("xla") for gradient in workload.gradients()]
        self.ids_device = ids_device

    def arrange(self, batch: list[Bags]) -> Any:
        return [(ids.to(self.ids_device), splits[:-1].to(self.ids_device)) for ids, splits in batch]

    def step(self, batch: Any) -> list[Tensor]:
        outputs = [table(*bags) for table, bags in zip(self.model, batch)]
        torch.autograd.backward(outputs, self.gradients)
        self.optimizer.step()
        self.optimizer.zero_grad()
        finish("xla")
        return outputs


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
                    embedding_dim=DIM,
                    initializer=jax.nn.initializers.zeros,
                    optimizer=embedding_spec.AdagradOptimizerSpec(),
                    combiner="sum",
                    max_ids_per_partition=limit,
                    max_unique_ids_per_partition=limit,
                ),
                input_shape=(workload.batch_size, 1),
                output_shape=(workload.batch_size, DIM),
            )
            for index, size in enumerate(workload.sizes)
        ]
        embedding.prepare_feature_specs_for_training(self.features, 1, 4)
        self.pack, self.ragged = embedding.preprocess_sparse_dense_matmul_input, workload.ragged

    def _rows(self, values: np.ndarray, splits: Tensor) -> np.ndarray:
        if not self.ragged:
            return values.reshape(len(splits) - 1, -1)
        return np.fromiter(np.split(values, splits[1:-1].numpy()), object)

    def arrange(self, batch: list[Bags]) -> Any:
        ids = [self._rows(ids.int().numpy(), splits) for ids, splits in batch]
        return ids, [self._rows(np.ones(len(ids), np.float32), splits) for ids, splits in batch]

    def step(self, batch: Any) -> list[Tensor]:
        self.pack(*batch, self.features, 1, 1, num_sc_per_device=4)
        return []
