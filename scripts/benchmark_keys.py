"""Measures a `Vocabulary` that evicts, against plain ids and against TorchRec's mapping, and prints a table of ratios.

Run it on an idle Linux machine with 4 GB of memory. docs/keys.md has the method, and says how to install TorchRec.
"""

import gc
import importlib.util
import itertools
import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
import torch
from absl import app, flags
from bench.memory import resident_bytes
from dlrm.hashing import mix
from torch import Tensor

import torch_tpu_embed as te

DIM, BAG = 64, 20
POPULATION = 10**9  # how many keys there are to draw from
FILLING_STEPS = 30

Spelling = Callable[[np.ndarray], np.ndarray]  # from the ranks that the power law draws to the ids


def workload_keys(ranks: np.ndarray) -> np.ndarray:
    return ranks * np.uint64(0x9E3779B97F4A7C15)


PATTERNS: dict[str, Spelling] = {
    "Small numbers": lambda ranks: ranks,
    "Multiples of 2^32": lambda ranks: ranks << np.uint64(32),
    "Both ends of int64": lambda ranks: np.where(ranks % 2, 2**63 + ranks, 2**63 - 1 - ranks),
}


class Result(NamedTuple):
    title: str
    ours: float
    reference: float
    unit: str

    def __str__(self) -> str:
        ratio = self.ours / self.reference
        figures = f"{self.ours:,.1f} / {self.reference:,.1f} {self.unit}"
        return f"| {self.title} | {figures} | {ratio:.2f} |"


class Contender(Protocol):
    spelling: Spelling

    def step(self, ids: Tensor) -> None: ...


class Ours:
    """A whole step through the public API: checks, lookup, backward and Adagrad."""

    def __init__(self, spelling: Spelling, keys: te.Vocabulary | None) -> None:
        self.spelling = spelling
        self.table = te.EmbeddingBag(CAPACITY.value, DIM, mode="sum", keys=keys, optimizer=te.Adagrad(0.01))
        self._optimizer = te.EmbeddingOptimizer(self.table)
        self._gradient = torch.rand(ids_in_a_step() // BAG, DIM) + 0.1

    def step(self, ids: Tensor) -> None:
        self.table(ids.view(-1, BAG)).backward(self._gradient)
        self._optimizer.step()

    def require_evictions(self) -> None:
        (figures,) = te.summary(self.table).tables.values()
        if "evicted_keys" in figures and not figures["evicted_keys"]:
            raise RuntimeError("The vocabulary has not begun to evict.")


class TorchRec:
    """Only the mapping of keys to rows, with no table. It admits and evicts in every step, as a vocabulary does."""

    def __init__(self) -> None:
        from torchrec.modules.mc_modules import LRU_EvictionPolicy, MCHManagedCollisionModule

        self.spelling: Spelling = workload_keys
        self._module = MCHManagedCollisionModule(
            CAPACITY.value, torch.device("cpu"), LRU_EvictionPolicy(), eviction_interval=1
        )
        self._lengths = torch.full((ids_in_a_step() // BAG,), BAG)

    def step(self, ids: Tensor) -> None:
        from torchrec.sparse.jagged_tensor import JaggedTensor

        self._module({"ids": JaggedTensor(ids, lengths=self._lengths)})
        self._module.evict()


def ids_in_a_step() -> int:
    return CAPACITY.value // 10 // BAG * BAG


def draw(step: int, spelling: Spelling) -> Tensor:
    uniform = np.random.default_rng(step).random(ids_in_a_step())
    return torch.from_numpy(spelling(((POPULATION + 1.0) ** uniform - 1).astype(np.uint64)).view(np.int64))


def race(contenders: Sequence[Contender]) -> list[float]:
    """The median milliseconds of contenders that take turns on new ids, once their tables are full."""
    times: list[list[float]] = [[] for _ in contenders]
    for step in range(FILLING_STEPS + STEPS.value):
        for contender, record in zip(contenders, times):
            if step == FILLING_STEPS and isinstance(contender, Ours):
                contender.require_evictions()
            ids, start = draw(step, contender.spelling), time.perf_counter()
            contender.step(ids)
            record.append(time.perf_counter() - start)
    return [1e3 * statistics.median(record[FILLING_STEPS:]) for record in times]


def against_plain_ids() -> Iterator[Result]:
    """The plain table gets the same draws folded into its rows, so it touches about as many."""
    plain = Ours(lambda ranks: ranks * np.uint64(2654435761) % np.uint64(CAPACITY.value), None)
    ours, reference = race([Ours(workload_keys, te.Vocabulary()), plain])
    yield Result("Step / step on plain ids", ours, reference, "ms")


def against_torchrec() -> Iterator[Result]:
    ours, reference = race([Ours(workload_keys, te.Vocabulary()), TorchRec()])
    yield Result("Step / TorchRec's mapping alone", ours, reference, "ms")


def patterns() -> Iterator[Result]:
    random, *patterned = race([Ours(spelling, te.Vocabulary()) for spelling in (mix, *PATTERNS.values())])
    for name, ours in zip(PATTERNS, patterned):
        yield Result(f"{name} / random keys", ours, random, "ms")


def map_size() -> Iterator[Result]:
    """What Python and NumPy hold for a full vocabulary, beyond what they hold for a plain table of its size."""

    def traced_bytes(spelling: Spelling, keys: te.Vocabulary | None) -> int:
        tracemalloc.start()
        ours = Ours(spelling, keys)
        for step in range(FILLING_STEPS):
            ours.step(draw(step, spelling))
        ours.require_evictions()
        gc.collect()
        size, _ = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return size

    Ours(mix, te.Vocabulary()).step(draw(0, mix))  # This loads the kernels, which are not counted.
    size = traced_bytes(mix, te.Vocabulary()) - traced_bytes(lambda ranks: mix(ranks) % CAPACITY.value, None)
    yield Result("The map / the weights, for each row", size / CAPACITY.value, 4 * DIM, "bytes")


def drift() -> Iterator[Result]:
    """Resident memory when no key ever returns. With a `min_count` of 2, half of them are left waiting."""
    for min_count in (1, 2):
        ours, count, resident = Ours(mix, te.Vocabulary(min_count)), ids_in_a_step(), []
        for step in range(2000):
            ranks = np.arange(count) % (2 * count // 3) + step * count
            ours.step(torch.from_numpy(mix(ranks).view(np.int64)))
            resident.append(resident_bytes() / 1e6)
        late, early = max(resident[-200:]), max(resident[200:400])
        yield Result(f"Memory near step 2,000 / near step 300, `min_count={min_count}`", late, early, "MB")
        del ours
        gc.collect()


MEASURES = {
    "plain": against_plain_ids,
    "torchrec": against_torchrec,
    "patterns": patterns,
    "map": map_size,
    "drift": drift,
}

MEASURE_NAMES = flags.DEFINE_list("measures", list(MEASURES), "The measures to take.")
CAPACITY = flags.DEFINE_integer("capacity", 1_000_000, "Rows. A step has a tenth as many ids.", lower_bound=2000)
STEPS = flags.DEFINE_integer("steps", 40, "Timed steps for each contender.", lower_bound=1)
flags.register_validator("measures", lambda names: set(names) <= set(MEASURES), f"Choose from {list(MEASURES)}.")


def main(_: list[str]) -> None:
    if "torchrec" in MEASURE_NAMES.value and not importlib.util.find_spec("torchrec"):
        sys.exit("TorchRec is not installed. Install it as docs/keys.md says, or leave it out of --measures.")
    print("| Measure | Figures | Ratio |\n|---|---|---|")
    for result in itertools.chain.from_iterable(MEASURES[name]() for name in MEASURE_NAMES.value):
        print(result, flush=True)
        gc.collect()


if __name__ == "__main__":
    app.run(main)
