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

from torch_tpu_embed import _xla
from torch_tpu_embed._backends import sparsecore
from torch_tpu_embed._config import FeatureConfig
from torch_tpu_embed._distributed.placement import resolve_device
from torch_tpu_embed._inputs.bags import Bags
from torch_tpu_embed._nn.tpu_embedding import TPUEmbedding
from torch_tpu_embed._optim import EmbeddingOptimizer
from torch_tpu_embed._tpu import compiler
from torch_tpu_embed._tpu.job import Job
from torch_tpu_embed._tpu.report import Report


def compile_job(job: Job) -> Report:
    with sparsecore.compiling_for(job.topology.generation) if job.backend == "sparsecore" else nullcontext():
        embedding = _abstract_module(job)
        activations = _trace_step(embedding, [_repeated(bags, job.chips) for _, bags in job.features])
    buffers = [buffer.tensor for backend in embedding._engine.backends.values() for buffer in backend.buffers]  # type: ignore[attr-defined]
    parameters = [parameter for parameter in embedding.parameters() if parameter.numel()]
    # Frozen tables are outputs too: a chip holds them whether or not the step changes them.
    proto = _xla.hlo_proto([*buffers, *parameters, *(one for one in activations if one.numel())])
    shapes = {tuple(tensor.shape) for tensor in buffers + parameters}
    donors = [number for number, shape in enumerate(compiler.parameter_shapes(proto)) if shape in shapes]
    tables = [(one.numel() // job.chips, one.nbytes // job.chips) for one in buffers]
    if job.backend == "sparsecore":  # a copy made by the cores has the shape of one core's share
        tables += [(elements // sparsecore.cores_per_chip(job.topology.generation), 0) for elements, _ in tables]
    tables += [(one.numel(), one.nbytes) for one in parameters]
    return compiler.compile_step(proto, donors, tables, job.topology, job.chips)


def _abstract_module(job: Job) -> TPUEmbedding:
    mesh = None
    if job.chips > 1:
        _xla.package().runtime.use_spmd()
        mesh = _xla.package().distributed.spmd.Mesh(np.arange(job.chips), (job.chips,))
    features = [FeatureConfig(job.tables[table]) for table, _ in job.features]
    embedding = TPUEmbedding(features, device="meta", mesh=mesh, backend=job.backend)
    engine = embedding._engine
    engine.make_abstract(dataclasses.replace(engine.placement, device=resolve_device("xla")))
    for handle in engine.handles:
        if not handle.rule:
            old = handle.parameter
            handle.replace(nn.Parameter(_xla.placeholder(old.shape, old.dtype), old.requires_grad))
    return embedding


def _repeated(bags: Bags, count: int) -> Bags:
    """The global batch of `count` chips that each have `bags`."""
    splits = None if bags.splits is None else np.cumsum(np.pad(np.tile(np.diff(bags.splits), count), (1, 0)))
    gains = None if bags.gains is None else np.tile(bags.gains, count)
    return Bags(np.tile(bags.ids, count), splits, gains, (count * bags.shape[0], *bags.shape[1:]))


def _trace_step(embedding: TPUEmbedding, bags: list[Bags]) -> list[Tensor]:
    """A step whose loss is half the sum of the squared activations. Tables with no rule take plain SGD."""
    optimizers: list[torch.optim.Optimizer] = []
    if any(handle.rule for handle in embedding._engine.handles):
        optimizers.append(EmbeddingOptimizer(embedding, dense=False))
    if dense := [parameter for parameter in embedding.parameters() if parameter.numel()]:
        optimizers.append(torch.optim.SGD(dense))
    activations = embedding(embedding.prepare._pack(lambda: bags))
    if trained := [one for one in activations if one.requires_grad]:
        with torch.autograd.set_multithreading_enabled(False):  # autograd has threads for at most 127 devices
            torch.autograd.backward(trained, [one.detach() for one in trained])
    for optimizer in optimizers:
        optimizer.step()
    return activations


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    (folder / "report.json").write_text(json.dumps(dataclasses.asdict(compile_job(Job.read(folder)))))
