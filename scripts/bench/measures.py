"""The measurements. Each gives two figures from one process, and is reported as their ratio."""

import resource
import statistics
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from bench.contenders import Bagged, Contender, Fbgemm, JaxPacking, Ours, Prepare, Tracing
from bench.workloads import Workload

WARM_UP = 3
Figures = tuple[float, float]


def race(contenders: tuple[Contender, Contender], workloads: tuple[Workload, Workload], steps: int) -> Figures:
    """Median milliseconds of two contenders, taking turns on new ids."""
    if workloads[0] == workloads[1]:
        _check_alike(contenders, workloads[0])
    times: tuple[list[float], list[float]] = ([], [])
    for step in range(WARM_UP + steps):
        for contender, workload, record in zip(contenders, workloads, times):
            record.append(contender.time(contender.arrange(workload.draw(np.random.default_rng(step)))))
    first, second = (1e3 * statistics.median(record[WARM_UP:]) for record in times)
    return first, second


def _check_alike(contenders: tuple[Contender, Contender], workload: Workload) -> None:
    """Both take the same steps, and then read back the rows of the first: their weights must agree."""
    rng = np.random.default_rng(2**31)
    first, second = workload.draw(rng), workload.draw(rng)
    for batch in (first, second, first):
        ours, theirs = ([out.detach().cpu() for out in one.step(one.arrange(batch))] for one in contenders)
    if ours and not ours[0].any():
        raise RuntimeError("The weights did not move.")
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-5)


def against(ours: Callable[[Workload], Contender], theirs: Callable[[Workload], Contender]) -> "Run":
    return lambda workload, steps: race((ours(workload), theirs(workload)), (workload, workload), steps)


def scaled(larger: Callable[[Workload], Workload], smaller: Callable[[Workload], Workload]) -> "Run":
    def run(workload: Workload, steps: int) -> Figures:
        large, small = larger(workload), smaller(workload)
        return race((Ours(large, "xla"), Ours(small, "xla")), (large, small), steps)

    return run


def converted(ids_device: str) -> "Run":
    def run(workload: Workload, steps: int) -> Figures:
        workload = workload.with_fixed_bags() if ids_device == "xla" else workload
        ours = Bagged(workload, converted=True, ids_device=ids_device)
        stock = Bagged(workload, converted=False, ids_device="xla")
        return race((ours, stock), (workload, workload), min(steps, 3))  # a stock step takes seconds

    return run


def _train(workload: Workload, steps: int) -> list[float]:
    """Resident megabytes after each step on XLA."""
    ours, rng, resident = Ours(workload, "xla"), np.random.default_rng(0), []
    for _ in range(steps):
        ours.step(ours.arrange(workload.draw(rng)))
        resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 1e6)
    return resident


def peak_memory(workload: Workload, steps: int) -> Figures:
    _train(workload, steps)
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status["VmHWM"].split()[0]) * 1024 / 1e6, (1.25 * workload.state_bytes + 1.5e9) / 1e6


def memory_drift(workload: Workload, _: int) -> Figures:
    resident = _train(workload, 2000)
    return statistics.median(resident[-200:]), statistics.median(resident[200:400])


Run = Callable[[Workload, int], Figures]


class Measure(NamedTuple):
    title: str
    run: Run
    target: float  # the largest ratio that meets it
    unit: str = "ms"


def _same(workload: Workload) -> Workload:
    return workload


MEASURES = {
    "xla": Measure("Step on XLA / FBGEMM", against(lambda w: Ours(w, "xla"), Fbgemm), 1.25),
    "plain": Measure("Step on the plain backend / FBGEMM", against(lambda w: Ours(w, "cpu"), Fbgemm), 0.5),
    "prepare": Measure("prepare / jax-tpu-embedding's packing", against(Prepare, JaxPacking), 1.25),
    "tracing": Measure("Tracing on XLA / FBGEMM's step", against(lambda w: Tracing(w, "xla"), Fbgemm), 0.2),
    "rows": Measure("All rows / a tenth of the rows", scaled(_same, Workload.with_a_tenth_of_the_rows), 1.5),
    "ids": Measure("Ten times the ids / the ids", scaled(Workload.with_ten_times_the_ids, _same), 12),
    "host_ids": Measure("Converted, host ids / stock on XLA", converted("cpu"), 1 / 10),
    "device_ids": Measure("Converted, device ids / stock on XLA", converted("xla"), 1 / 3),
    "peak": Measure("Peak memory / (1.25 x tables and slots + 1.5 GB)", peak_memory, 1, "MB"),
    "drift": Measure("Memory near step 2,000 / near step 300", memory_drift, 1.01, "MB"),
}
