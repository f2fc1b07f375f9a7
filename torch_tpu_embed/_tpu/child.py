"""The process that `preflight` starts: it traces a training step on placeholders, and compiles it.

Its one argument is a folder with a `Job`, into which it writes `report.json`.
"""

import dataclasses
import json
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from torch_tpu_embed._config import FeatureConfig
from torch_tpu_embed._core.vocabulary.owners import Requests
from torch_tpu_embed._inputs.bags import Bags
from torch_tpu_embed._inputs.key_batch import query_of
from torch_tpu_embed._modules.parameters import dense_parameters
from torch_tpu_embed._modules.tpu_embedding import TPUEmbedding, collection_of
from torch_tpu_embed._optim.optimizer import EmbeddingOptimizer
from torch_tpu_embed._tables import storage
from torch_tpu_embed._tables.table import DenseTable
from torch_tpu_embed._tpu import compiler
from torch_tpu_embed._tpu.job import Job
from torch_tpu_embed._tpu.report import Report
from torch_tpu_embed._xla import adapter, sparsecore
from torch_tpu_embed._xla.runtime import PlaceholderRuntime


def compile_job(job: Job) -> Report:
    with sparsecore.compiling_for(job.topology.generation) if job.backend == "sparsecore" else nullcontext():
        embedding = _module_on_placeholders(job)
        activations = _trace_step(embedding, [_repeated(bags, job.chips) for _, bags in job.features])
    buffers = [tensor for stack in collection_of(embedding).table_set.stacks for tensor in stack.store.tensors()]
    parameters = dense_parameters(embedding)
    # Frozen tables are outputs too: a chip holds them whether or not the step changes them.
    proto = adapter.hlo_proto([*buffers, *parameters, *(one for one in activations if one.numel())])
    shapes = {tuple(tensor.shape) for tensor in buffers + parameters}
    donors = [number for number, shape in enumerate(compiler.parameter_shapes(proto)) if shape in shapes]
    tables = [(one.numel() // job.chips, one.nbytes // job.chips) for one in buffers]
    if job.backend == "sparsecore":  # a copy made by the cores has the shape of one core's share
        tables += [(elements // sparsecore.cores_per_chip(job.topology.generation), 0) for elements, _ in tables]
    tables += [(one.numel(), one.nbytes) for one in parameters]
    return compiler.compile_step(proto, donors, tables, job.topology, job.chips)


def _module_on_placeholders(job: Job) -> TPUEmbedding:
    mesh = None
    if job.chips > 1:
        adapter.use_spmd()
        mesh = adapter.row_mesh(range(job.chips))
    features = [FeatureConfig(job.tables[table]) for table, _ in job.features]
    embedding = TPUEmbedding(features, device="meta", mesh=mesh, backend=job.backend)
    collection = collection_of(embedding)
    storage.move(collection, PlaceholderRuntime(adapter.current_device()))
    for table in collection.tables:
        if isinstance(table, DenseTable):
            old = table.parameter
            table.set_parameter(nn.Parameter(adapter.placeholder(old.shape, old.dtype), old.requires_grad))
    return embedding


def _repeated(bags: Bags, count: int) -> Bags:
    """The global batch of `count` chips that each have `bags`."""
    splits = None if bags.splits is None else np.cumsum(np.pad(np.tile(np.diff(bags.splits), count), (1, 0)))
    gains = None if bags.gains is None else np.tile(bags.gains, count)
    return Bags(np.tile(bags.ids, count), splits, gains, (count * bags.shape[0], *bags.shape[1:]))


def _admit_keys(embedding: TPUEmbedding, bags: list[Bags]) -> None:
    """A vocabulary that does not learn would know no key, and so its lookup would be traced with no ids."""
    collection = collection_of(embedding)
    for feature, own in zip(collection.inputs.features, bags):
        if key_map := collection.tables[feature.table].key_map:
            key_map.learn(Requests([key_map.sharding], [query_of(own.ids)[0]]).received[0])
            key_map.commit()


def _trace_step(embedding: TPUEmbedding, bags: list[Bags]) -> list[Tensor]:
    """A step whose loss is half the sum of the squared activations. Tables with no rule take plain SGD."""
    optimizers: list[torch.optim.Optimizer] = []
    if collection_of(embedding).stored_tables:
        optimizers.append(EmbeddingOptimizer(embedding, dense=False))
    if dense := dense_parameters(embedding):
        optimizers.append(torch.optim.SGD(dense))
    _admit_keys(embedding, bags)
    activations = embedding(collection_of(embedding).inputs.pack(lambda: bags))
    if trained := [one for one in activations if one.requires_grad]:
        with torch.autograd.set_multithreading_enabled(False):  # autograd has threads for at most 127 devices
            torch.autograd.backward(trained, [one.detach() for one in trained])
    for optimizer in optimizers:
        optimizer.step()
    return activations


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "report.json").write_text(json.dumps(dataclasses.asdict(compile_job(Job.read(folder)))))
