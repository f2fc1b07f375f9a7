"""The first-use check: one small step through the real ops, against the emulation.

The TPU compiler accepts malformed input for these ops, so only running them shows that we feed them correctly.
"""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed._core import transfer
from torch_tpu_embed._core.capacity import grown
from torch_tpu_embed._core.stack import Contribution
from torch_tpu_embed._exchange.base import Exchange
from torch_tpu_embed._inputs.bags import Bags
from torch_tpu_embed._inputs.entries import StackBatch, stack_bags
from torch_tpu_embed._plan import RowMap, StackPlan
from torch_tpu_embed._xla.sparsecore.emulation import Emulation
from torch_tpu_embed._xla.sparsecore.generations import Generation
from torch_tpu_embed._xla.sparsecore.ops import CoreOps
from torch_tpu_embed._xla.sparsecore.stack import SparseCoreStack

_ROWS, _BAGS = 19, 13  # of a table on each chip, and of a feature on each chip: neither divides by the cores
_RATES = np.array([0.5, 0.25, 0.125], np.float32)


def check_ops(plan: StackPlan, exchange: Exchange, generation: Generation, core_ops: type[CoreOps]) -> None:
    """Raises unless `core_ops` and the emulation agree, on small tables of the stack's width and rule."""
    assert plan.formula is not None
    row_map = RowMap((_ROWS * exchange.shards,) * len(_RATES), exchange.shards)
    small = dataclasses.replace(plan, tables=tuple(range(len(_RATES))), row_map=row_map)
    with exchange.runtime.tracing():
        actual, expected = (_step(SparseCoreStack(small, exchange, generation, one)) for one in (core_ops, Emulation))
    for name, values in expected.items():
        if not torch.allclose(actual[name], values, rtol=1e-4, atol=1e-4):
            raise RuntimeError(
                f"The SparseCore ops failed their first-use check on {generation.name}: after one step of "
                f"{plan.formula.name} at dim {plan.dim} on {exchange.shards} chips, {name!r} differs from "
                f"the emulation's by up to {float((actual[name] - values).abs().max()):.3g}. Use backend='auto'."
            )


def _batch(row_map: RowMap, random: np.random.Generator) -> StackBatch:
    """Empty bags, repeats within and across bags, zero and negative gains, and rows that nobody reads.

    The last table's bags are all empty, so its pass has no entries.
    """
    features, count = [], _BAGS * row_map.shards
    for size, longest in zip(row_map.sizes, (6, 2, 0)):
        splits = np.concatenate([[0], random.integers(0, longest + 1, count).cumsum()])
        gains = random.choice(np.array([0, 1, 0.5, -2], np.float32), splits[-1])
        features.append(Bags(random.integers(0, size, splits[-1]), splits, gains, (count,)))
    return stack_bags(row_map, range(len(features)), features, row_map.shards)


def _step(stack: SparseCoreStack) -> dict[str, Tensor]:
    """The activations of one lookup, and every field after its update."""
    plan, exchange, random = stack.plan, stack.exchange, np.random.default_rng(0)
    rows, step = plan.row_map.rows, transfer.block_rows(stack)
    blocks = [transfer.row_block(stack, start, min(start + step, rows)) for start in range(0, rows, step)]

    def draw(low: float, count: int) -> np.ndarray:
        return random.uniform(low, 1, (exchange.parts, count, plan.dim)).astype(np.float32)

    stack.store.allocate()
    for block in blocks:
        transfer.write_rows(stack, block, {name: torch.from_numpy(draw(0.1, block.shape[1])) for name in plan.fields})
    batch = _batch(plan.row_map, random)
    outputs, saved = stack.lookup(batch, grown((), stack.needs(batch)))
    uploaded = exchange.upload([draw(-1, _BAGS) for _ in outputs])
    gradient = stack.gradient(saved, [exchange.to_global(one) for one in uploaded])
    stack.update(stack.merge([Contribution(gradient, frozenset(plan.tables))]), _RATES)
    activations = exchange.replicate(torch.cat([exchange.to_local(output) for output in outputs]))
    del uploaded  # A local tensor must not outlive the traced step.
    stack.runtime.sync()

    read = [transfer.read_rows(stack, block, list(plan.fields)) for block in blocks]
    fields = {name: torch.cat([block[name] for block in read], 1) for name in plan.fields}
    return {"activations": activations.cpu(), **fields}
