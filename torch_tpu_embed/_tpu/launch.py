"""`preflight`: asks the TPU compiler about a module's training step, in a process that may abort."""

import dataclasses
import importlib.util
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from torch import nn

from torch_tpu_embed import _checks
from torch_tpu_embed._config import FeatureConfig, TableConfig
from torch_tpu_embed._inputs.bags import Bags
from torch_tpu_embed._inputs.batch import Batch, with_hashed_rows
from torch_tpu_embed._inputs.errors import check_size
from torch_tpu_embed._inputs.key_batch import KeyBatch
from torch_tpu_embed._inputs.offsets import check_integers
from torch_tpu_embed._modules.drop_ins import Embedding, EmbeddingBag
from torch_tpu_embed._modules.table_module import table_ref
from torch_tpu_embed._modules.tpu_embedding import TPUEmbedding, collection_of
from torch_tpu_embed._tables.collection import TableCollection
from torch_tpu_embed._tpu.compiler import OFFLINE
from torch_tpu_embed._tpu.job import Job
from torch_tpu_embed._tpu.report import Report
from torch_tpu_embed._tpu.topology import Topology
from torch_tpu_embed._xla import sparsecore

_MESSAGE_CHARACTERS = 6000


def preflight(embedding: nn.Module, features: Any, topology: str, *, sharded: bool = False) -> Report:
    """Compiles a lookup, its backward and the update for a TPU, without one.

    The module is left as it is, and may be on any device. On "meta" its tables take no memory.

    Args:
        embedding: A `TPUEmbedding`, `Embedding` or `EmbeddingBag`. Its own mesh or process group plays no part.
        features: One chip's ids, on the host. To include a `TPUEmbedding`'s weights, pass a `Batch`. For an
            `EmbeddingBag`, pass a matrix or a `Ragged`.
        topology: A generation and a shape, such as "v5p:2x2x2" or "v6e:16x16", or a generation alone for one host.
        sharded: Whether to shard the tables over all chips of the topology, or to put them on one.

    Raises:
        RuntimeError: The compiler refused the step for a reason other than its size, or aborted.

    Example:
        >>> table = te.Embedding(100_000_000, 128, optimizer=te.SGD(), device="meta")
        >>> te.preflight(table, torch.arange(256), "v6e").fits, te.preflight(table, torch.arange(256), "v5p").fits
        (False, True)
    """
    if isinstance(embedding, Embedding):
        features = check_integers("features", features, "preflight")[..., None]
    if isinstance(embedding, Embedding | EmbeddingBag):
        embedding = _as_tpu_embedding(embedding)
    if not isinstance(embedding, TPUEmbedding):
        raise TypeError(
            f"preflight takes torch_tpu_embed's TPUEmbedding, Embedding or EmbeddingBag. Received: {type(embedding)}"
        )
    _checks.boolean("sharded", sharded)
    target, collection = Topology.parse(topology), collection_of(embedding)
    if collection.placement.backend == "sparsecore":
        sparsecore.cores_per_chip(target.generation)
    chips = target.chips if sharded else 1
    if isinstance(features, Batch):
        bags = _unpack(collection, features)
    else:
        bags = list(map(with_hashed_rows, collection.inputs.features, collection.inputs.read(features, None)))
    check_size(chips * sum(len(one.ids) for one in bags), "ids", f"The batch of {chips} chips")
    inputs = [(feature.table, one) for feature, one in zip(collection.inputs.features, bags)]
    return _run(Job(_current_tables(collection), inputs, collection.placement.backend, target, chips))


def _as_tpu_embedding(module: Embedding | EmbeddingBag) -> TPUEmbedding:
    """A module on the meta device that stores and pools host ids as the drop-in does."""
    mode, padding_id = (module.mode, module.padding_idx) if isinstance(module, EmbeddingBag) else ("sum", None)
    if mode == "max":
        raise ValueError("preflight does not trace mode='max'. Ask about mode='sum', which has the same tables.")
    (table,) = _current_tables(table_ref(module).collection)
    feature = FeatureConfig(dataclasses.replace(table, combiner=mode), padding_id=padding_id)
    return TPUEmbedding(feature, device="meta")


def _current_tables(collection: TableCollection) -> list[TableConfig]:
    """The tables with the dtype and freezing that they have now."""
    return [
        dataclasses.replace(table.config, dtype=table.parameter.dtype, trainable=table.parameter.requires_grad)
        for table in collection.tables
    ]


def _unpack(collection: TableCollection, batch: Batch) -> list[Bags]:
    """Each feature's bags: the inverse of `prepare`."""
    contents = collection.inputs.unpack(batch)
    if contents.error:
        raise contents.error
    if collection.placement.exchange.shards > 1:
        raise ValueError(
            "The Batch of a sharded module is already divided among that module's shards. Pass the features "
            "themselves, or use a module with neither mesh nor process_group, and sharded=True."
        )
    bags: dict[int, Bags] = {}
    for route, stack in zip(collection.inputs.routes, contents.stacks):
        if isinstance(stack, KeyBatch):
            bags.update(zip(route.features, stack.with_keys(route.members)))
            continue
        by_feature = stack.parts[0].by_feature(stack.bag_counts())
        for feature, member, shape, (rows, splits, gains) in zip(
            route.features, route.members, stack.shapes, by_feature
        ):
            bags[feature] = Bags(rows - route.row_map.splits[member], splits, gains, shape)
    return [bags[feature] for feature in range(len(bags))]


def _run(job: Job) -> Report:
    if missing := [name for name in ("torch_xla", "jax", "libtpu") if not importlib.util.find_spec(name)]:
        raise ImportError(
            f"preflight needs {', '.join(missing)}: pip install 'torch-tpu-embed[tpu]', on Python 3.11 or 3.12"
        )
    with tempfile.TemporaryDirectory(prefix="preflight-") as folder:
        job.write(Path(folder))
        child = subprocess.run(
            [sys.executable, "-m", "torch_tpu_embed._tpu.child", folder],
            cwd=folder,
            env=_environment(job.chips),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
        )
        if child.returncode:
            raise RuntimeError(
                f"Compiling the step for {job.topology} failed with exit status {child.returncode}:\n"
                + _shortened(child.stdout)
            )
        return Report(**json.loads((Path(folder) / "report.json").read_text()))


def _environment(chips: int) -> dict[str, str]:
    """The caller's variables, without those that describe its own TPU, its launcher or its mode of tracing."""
    own = ("TPU_", "CLOUD_TPU_", "PJRT_", "XLA_USE_SPMD", "XLA_AUTO_SPMD", "XLA_USE_EAGER")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(own)}
    path = os.pathsep.join(map(os.path.abspath, sys.path))
    return {**kept, **OFFLINE, "CPU_NUM_DEVICES": str(chips), "PYTHONPATH": path}


def _shortened(output: str) -> str:
    """An abort gives its reason first, and a Python exception last."""
    half = _MESSAGE_CHARACTERS // 2
    return output if len(output) <= 2 * half else f"{output[:half]}\n...\n{output[-half:]}"
