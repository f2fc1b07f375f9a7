"""Ways to take a step: sum pooling, backward, and the workload's rule, from zero weights."""

import time
from typing import Any

import torch
from torch import Tensor, nn

import torch_tpu_embed as te
from torch_tpu_embed._benchmark.workloads import EPSILON, RATE, HostBags, Workload
from torch_tpu_embed._runtime import Runtime, resolve_runtime


class Contender:
    def arrange(self, batch: list[HostBags]) -> Any:
        """The batch in the form that this contender's users hold it in. It is not timed."""
        raise NotImplementedError

    def step(self, batch: Any) -> list[Tensor]:
        """Returns each table's activations, once the device has finished."""
        raise NotImplementedError

    def time(self, batch: Any) -> float:
        start = time.perf_counter()
        self.step(batch)
        return time.perf_counter() - start


class OnDevice(Contender):
    optimizer: torch.optim.Optimizer

    def __init__(self, workload: Workload, device: torch.device | str) -> None:
        self.runtime: Runtime = resolve_runtime(device)
        self.gradients = [gradient.to(device) for gradient in workload.gradients()]

    def look_up(self, batch: Any) -> list[Tensor]:
        raise NotImplementedError

    def trace(self, batch: Any) -> list[Tensor]:
        outputs = self.look_up(batch)
        torch.autograd.backward(outputs, self.gradients)
        self.optimizer.step()
        return outputs

    def step(self, batch: Any) -> list[Tensor]:
        outputs = self.trace(batch)  # They are held across the sync, or XLA would not compute them.
        self.runtime.finish()
        return outputs


class Ours(OnDevice):
    """A `TPUEmbedding`."""

    def __init__(self, workload: Workload, device: torch.device | str) -> None:
        super().__init__(workload, device)
        tables = [te.TableConfig(size, workload.dim, nn.init.zeros_, combiner="sum") for size in workload.sizes]
        self.embedding = te.TPUEmbedding([te.FeatureConfig(table) for table in tables], workload.rule, device=device)
        self.optimizer, self.ragged = te.EmbeddingOptimizer(self.embedding), workload.ragged

    def arrange(self, batch: list[HostBags]) -> Any:
        return [te.Ragged(ids, splits) if self.ragged else ids for ids, splits in batch]

    def look_up(self, batch: Any) -> list[Tensor]:
        return self.embedding(batch)


class Bagged(OnDevice):
    """A model of `nn.EmbeddingBag`s under SGD or Adagrad, stock or converted. Gradients are sparse where torch can."""

    def __init__(
        self, workload: Workload, device: torch.device | str, *, converted: bool, host_ids: bool = False
    ) -> None:
        super().__init__(workload, device)
        options: dict[str, Any] = {"freeze": False, "mode": "sum", "sparse": not self.runtime.is_lazy}
        model = nn.ModuleList(
            nn.EmbeddingBag.from_pretrained(torch.zeros(size, workload.dim), **options) for size in workload.sizes
        )
        self.model = (te.convert(model, workload.rule) if converted else model).to(device)
        if converted:
            self.optimizer = te.EmbeddingOptimizer(model)
        elif isinstance(workload.rule, te.SGD):
            self.optimizer = torch.optim.SGD(model.parameters(), RATE)
        else:
            self.optimizer = torch.optim.Adagrad(model.parameters(), RATE, eps=EPSILON)
        self.ids_device = "cpu" if host_ids else device

    def arrange(self, batch: list[HostBags]) -> Any:
        return [(ids.to(self.ids_device), splits[:-1].to(self.ids_device)) for ids, splits in batch]

    def look_up(self, batch: Any) -> list[Tensor]:
        if not isinstance(self.optimizer, te.EmbeddingOptimizer):  # That one's step consumes the gradients.
            self.optimizer.zero_grad()
        return [table(*bags) for table, bags in zip(self.model, batch)]


class Fbgemm(Contender):
    """FBGEMM's fused CPU kernel, given ids that are already joined across tables."""

    def __init__(self, workload: Workload) -> None:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as ops

        kinds = ops.OptimType
        rules = {
            te.SGD: kinds.EXACT_SGD,
            te.Adagrad: kinds.EXACT_ADAGRAD,
            te.RowwiseAdagrad: kinds.EXACT_ROWWISE_ADAGRAD,
        }
        specs = [(size, workload.dim, ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU) for size in workload.sizes]
        self.module = ops.SplitTableBatchedEmbeddingBagsCodegen(
            specs, optimizer=rules[type(workload.rule)], learning_rate=RATE, eps=EPSILON
        )
        for weight in self.module.split_embedding_weights():
            weight.zero_()
        self.gradient, self.dim = torch.cat(workload.gradients(), 1), workload.dim

    def arrange(self, batch: list[HostBags]) -> Any:
        lengths = torch.cat([splits.diff() for _, splits in batch])
        return torch.cat([ids for ids, _ in batch]), nn.functional.pad(lengths.cumsum(0), (1, 0))

    def step(self, batch: Any) -> list[Tensor]:
        output = self.module(*batch)
        output.backward(self.gradient)
        return list(output.detach().split(self.dim, 1))
