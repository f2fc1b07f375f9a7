"""Scenarios that read what XLA compiled for a sharded step."""

import math
import os
import re
from pathlib import Path

import numpy as np
import torch

import torch_tpu_embed as te
from tests.distributed.worlds import MESH, REPLICAS, scenario
from tests.support.devices import Counters

_ARRAY = re.compile(r"\b(?:[suf]|bf)(\d+)\[([\d,]*)\]")
_INSTRUCTION = re.compile(r"= (\(.*?\)|\S+) ([a-z-]+)\(")
_COLLECTIVES = ("all-to-all", "all-gather", "all-reduce", "reduce-scatter", "collective-permute")
DIM = 16


class Programs:
    """The optimized programs, as one device runs them, that were compiled since this was made."""

    def __init__(self):
        self._earlier = self._files()

    def _files(self):
        return set(Path(os.environ["HLO_DUMP"]).glob("*after_optimizations.txt"))

    def instructions(self):
        """Each instruction's opcode, and the bytes of each array that it gives."""
        files = self._files() - self._earlier
        assert files, "nothing was compiled"
        return [
            (opcode, [int(bits) // 8 * math.prod(map(int, filter(None, dims.split(",")))) for bits, dims in arrays])
            for path in files
            for shape, opcode in _INSTRUCTION.findall(path.read_text())
            if (arrays := _ARRAY.findall(shape))
        ]

    def largest(self, opcode=None):
        return max((max(sizes) for name, sizes in self.instructions() if opcode in (None, name)), default=0)

    def collectives(self):
        return sorted((name, sum(sizes)) for name, sizes in self.instructions() if name.startswith(_COLLECTIVES))


def _embedding(world, rows):
    """Two stacks of one size, whose buffers XLA could confuse."""
    rules = te.Adagrad(0.1), te.Adagrad(0.1, clipvalue=1.0)
    tables = [te.TableConfig(rows, DIM, torch.nn.init.zeros_, rule) for rule in rules]
    return te.TPUEmbedding([te.FeatureConfig(table) for table in tables], **world.placement)


def _shard_bytes(world, rows):
    return rows * DIM * 2 * 4 // world.shards  # weights and accumulators share a buffer


def _step(world, module, optimizer, *batches):
    outputs = [module(batch) for batch in batches]
    sum(one.sum() for one in torch.utils._pytree.tree_leaves(outputs)).backward()
    del outputs
    optimizer.step()
    world.sync()


def _ragged(world, random, rows, size=64, longest=8):
    lengths = random.integers(longest + 1, size=size // world.ranks)
    return [te.Ragged.from_lengths(random.integers(rows, size=lengths.sum()), lengths)] * 2


@scenario(MESH, sampled_in=["mesh2"])
def compiles_stop_and_nothing_falls_back(world):
    embedding, random = _embedding(world, 5000), np.random.default_rng(world.rank)
    optimizer = te.EmbeddingOptimizer(embedding)
    first = Counters()
    for _ in range(2):
        _step(world, embedding, optimizer, _ragged(world, random, 5000))
    assert first.fallbacks == []
    later = Counters()
    for step in range(10):
        optimizer.param_groups[0]["lr"] = step / 5
        _step(world, embedding, optimizer, _ragged(world, random, 5000))
    assert (later.compiles, later.executions, later.fallbacks) == (0, 10, [])


@scenario(MESH + REPLICAS, sampled_in=["mesh2"])
def no_shard_is_copied_and_traffic_ignores_table_size(world):
    traffic = []
    for rows in (160_000, 1_600_000):
        embedding = _embedding(world, rows)
        optimizer, programs = te.EmbeddingOptimizer(embedding), Programs()
        batches = [_ragged(world, np.random.default_rng(seed), 40_000) for seed in range(2)]
        _step(world, embedding, optimizer, *batches)
        assert programs.largest("copy") < _shard_bytes(world, rows)
        traffic.append(programs.collectives())
    assert traffic[0] == traffic[1]
    assert {name for name, _ in traffic[0]} == {"all-to-all"}


@scenario(MESH + REPLICAS, sampled_in=["mesh2"])
def no_table_is_gathered_with_more_ids_than_rows(world):
    """The ids cover a corner of the table, so that the rows they ask for are told apart from the table."""
    rows, ids = 160_000, np.arange(192_000).reshape(64, -1) % 500
    embedding = _embedding(world, rows)
    optimizer, programs = te.EmbeddingOptimizer(embedding), Programs()
    _step(world, embedding, optimizer, [ids[world.share(64)]] * 2)
    assert {name for name, _ in programs.collectives()} == {"all-to-all"}
    assert max(size for _, size in programs.collectives()) < rows * DIM * 4 // 10
    assert programs.largest("copy") < _shard_bytes(world, rows)


@scenario(MESH, sampled_in=["mesh2"])
def device_ids_copy_no_shard_and_stop_compiling(world):
    module = te.EmbeddingBag(400_000, DIM, optimizer=te.Adagrad(0.1), **world.placement)
    optimizer, programs, first = te.EmbeddingOptimizer(module), Programs(), Counters()
    for step in range(5):
        if step == 2:
            assert first.fallbacks == []
            later = Counters()
        _step(world, module, optimizer, (torch.arange(64).view(16, 4) * (step + 2)).to("xla"))
    assert (later.compiles, later.fallbacks) == (0, [])
    assert programs.largest("copy") < _shard_bytes(world, 400_000)
    assert max(size for _, size in programs.collectives()) <= 64 * world.ranks * DIM * 4


@scenario(MESH, sampled_in=["mesh2"])
def no_device_holds_a_table_while_it_is_made_or_loaded(world):
    rows, programs = 1_200_001, Programs()
    module = te.Embedding(rows, DIM, optimizer=te.Adagrad(0.1), **world.placement)
    module.load_state_dict({"weight": torch.ones(1, DIM).expand(rows, DIM)})
    assert programs.largest() < 1.01 * _shard_bytes(world, rows)
    assert programs.collectives() == []
