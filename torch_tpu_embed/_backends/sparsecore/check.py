"""The first-use check: one small step through the real ops, against the emulation.

The TPU compiler accepts malformed input for these ops, so only running them shows that we feed them correctly.
"""

import dataclasses

import numpy as np
import torch
from torch import Tensor

from torch_tpu_embed import _xla
from torch_tpu_embed._backends.base import Contribution
from torch_tpu_embed._backends.capacity import grown
from torch_tpu_embed._backends.sparsecore.backend import SparseCoreBackend
from torch_tpu_embed._backends.sparsecore.emulation import Emulation
from torch_tpu_embed._backends.sparsecore.generations import Generation
from torch_tpu_embed._backends.sparsecore.kernels import Kernels
from torch_tpu_embed._distributed.exchange import Exchange
from torch_tpu_embed._inputs.bags import Bags
from torch_tpu_embed._inputs.entries import StackBatch, stack_bags
from torch_tpu_embed._plan import RowMap, Stack

_ROWS, _BAGS = 19, 13  # of a table on each chip, and of a feature on each chip: neither divides by the cores
_RATES = np.array([0.5, 0.25, 0.125], np.float32)


def check_kernels(
    stack: Stack, exchange: Exchange, device: torch.device, generation: Generation, kernels: type[Kernels]
) -> None:
    """Raises unless `kernels` and the emulation agree, on small tables of the stack's width and rule."""
    row_map = RowMap((_ROWS * exchange.shards,) * len(_RATES), exchange.shards)
    small = dataclasses.replace(stack, tables=tuple(range(len(_RATES))), row_map=row_map)
    with torch.no_grad(), torch.autocast("xla", enabled=False), _xla.lazily():
        actual, expected = (
            _step(SparseCoreBackend(small, exchange, device, generation, one).allocate())
            for one in (kernels, Emulation)
        )
    for name, values in expected.items():
        if not torch.allclose(actual[name], values, rtol=1e-4, atol=1e-4):
            raise RuntimeError(
                f"The SparseCore ops failed their first-use check on {generation.name}: after one step of "
                f"{type(stack.rule).__name__} at dim {stack.dim} on {exchange.shards} chips, {name!r} differs from "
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


def _step(backend: SparseCoreBackend) -> dict[str, Tensor]:
    """The activations of one lookup, and every field after its update."""
    stack, exchange, random = backend.stack, backend.exchange, np.random.default_rng(0)
    rows, step = stack.row_map.rows, backend.block_rows
    blocks = [(start, min(start + step, rows)) for start in range(0, rows, step)]

    def draw(low: float, count: int) -> np.ndarray:
        return random.uniform(low, 1, (exchange.parts, count, stack.dim)).astype(np.float32)

    for start, stop in blocks:
        backend.write(start, {name: torch.from_numpy(draw(0.1, stop - start)) for name in stack.fields})
    batch = _batch(stack.row_map, random)
    needs = backend.needs(batch)
    outputs, saved = backend.lookup(batch, needs, grown((), needs))
    uploaded = exchange.upload([draw(-1, _BAGS) for _ in outputs], backend.device)
    gradient = backend.gradient(saved, [exchange.joined(one) for one in uploaded])
    backend.update(backend.merge([Contribution(gradient, frozenset(stack.tables))], {}), _RATES)
    activations = exchange.replicate(torch.cat([exchange.local(output) for output in outputs]))
    del uploaded  # a local tensor must not outlive the traced step
    _xla.sync()

    read = [backend.read(start, stop, list(stack.fields)) for start, stop in blocks]
    fields = {name: torch.cat([block[name] for block in read], 1) for name in stack.fields}
    return {"activations": activations.cpu(), **fields}
