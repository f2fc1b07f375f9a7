"""Measures an int8 copy for serving against a float32 one, and what a tracker adds to a step. Linux only.

python scripts/benchmark_serving.py
"""

import functools
import statistics
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from absl import app, flags
from bench.memory import peak_growth
from torch import nn

import torch_tpu_embed as te
from torch_tpu_embed._benchmark.workloads import RATE, WORKLOADS, Workload

_WORKLOADS = flags.DEFINE_multi_enum("workloads", list(WORKLOADS), list(WORKLOADS), "Which to run.")
_BATCHES = flags.DEFINE_integer("batches", 60, "How many are timed.", lower_bound=1)

WARM_UP = 5


def make_model(workload: Workload) -> te.TPUEmbedding:
    initializer = functools.partial(nn.init.uniform_, a=-0.1, b=0.1)
    tables = [te.TableConfig(size, workload.dim, initializer, combiner="sum") for size in workload.sizes]
    return te.TPUEmbedding([te.FeatureConfig(table) for table in tables], te.SGD(RATE))


def served_batch(workload: Workload, rng: np.random.Generator) -> list[Any]:
    return [(ids, splits[:-1]) if workload.ragged else ids for ids, splits in workload.draw(rng)]


def training_batch(workload: Workload, rng: np.random.Generator) -> list[Any]:
    return [te.Ragged(ids, splits) if workload.ragged else ids for ids, splits in workload.draw(rng)]


def export(served: nn.Module, batch: list[Any]) -> nn.Module:
    any_size = {0: torch.export.Dim.DYNAMIC}
    shapes = [(any_size, any_size) if isinstance(feature, tuple) else any_size for feature in batch]
    return torch.export.export(served, (batch,), dynamic_shapes=[shapes]).module()


def compare(name: str, draw: Callable[[], Any], contenders: Sequence[Callable[[Any], object]]) -> None:
    """Prints the median times of two contenders, which take turns at going first on each new batch."""
    times: list[list[float]] = [[], []]
    for number in range(WARM_UP + _BATCHES.value):
        batch = draw()
        for which in (number % 2, 1 - number % 2):
            start = time.perf_counter()
            contenders[which](batch)
            times[which].append(1e3 * (time.perf_counter() - start))
    first, second = (statistics.median(own[WARM_UP:]) for own in times)
    print(f"  {name}: {first:.2f} / {second:.2f} ms = {first / second:.3f}")


def measure_int8(model: te.TPUEmbedding, workload: Workload) -> None:
    copies: list[nn.Module] = []
    peak = peak_growth(lambda: copies.append(te.unconvert(model, dtype=torch.int8)))
    copies.append(te.unconvert(model, dtype=torch.float32))
    small, large = (sum(tensor.nbytes for tensor in copy.state_dict().values()) for copy in copies)
    print(f"  bytes, int8 / float32: {small / 1e6:.0f} / {large / 1e6:.0f} MB = {small / large:.3f}")
    print(f"  peak memory of making the int8 copy / float32's bytes: {peak / 1e6:.0f} MB = {peak / large:.3f}")
    draw = functools.partial(served_batch, workload, np.random.default_rng(0))
    batch = draw()
    programs = [export(copy, batch) for copy in copies]
    torch.testing.assert_close(*(program(batch) for program in programs), rtol=0, atol=0.02)
    with torch.inference_mode():
        compare("exported program, int8 / float32", draw, programs)


def measure_tracking(model: te.TPUEmbedding, workload: Workload) -> None:
    twin, gradients = make_model(workload), workload.gradients()
    trackers = [twin.tables[name].track_changes() for name in twin.tables]

    def step(embedding: te.TPUEmbedding, batch: list[Any]) -> None:
        embedding.enqueue(batch)
        embedding.dequeue()
        embedding.apply_gradients(gradients)

    draw = functools.partial(training_batch, workload, np.random.default_rng(1))
    compare("step, tracked / untracked", draw, [functools.partial(step, one) for one in (twin, model)])
    print(f"  changed: {sum(len(tracker.take()) for tracker in trackers):,} of {sum(workload.sizes):,} rows")


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {argv[1:]}")
    for name in _WORKLOADS.value:
        print(name)
        model = make_model(WORKLOADS[name])
        measure_int8(model, WORKLOADS[name])
        measure_tracking(model, WORKLOADS[name])


if __name__ == "__main__":
    app.run(main)
