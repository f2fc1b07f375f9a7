"""The measurements. Each gives two figures, and is reported as their ratio."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

import torch_tpu_embed as te
from bench.contenders import JaxPacking, Prepare, Tracing, release
from bench.memory import resident_bytes
from torch_tpu_embed._benchmark.contenders import Bagged, Contender, Fbgemm, Ours
from torch_tpu_embed._benchmark.race import STOCK_STEPS, Figures, race, take_turns
from torch_tpu_embed._benchmark.workloads import EPSILON, RATE, Workload

Run = Callable[[Workload, int], Figures]
Enter = Callable[[Workload], Contender]
Vary = Callable[[Workload], Workload]

on_cpu, on_xla = (functools.partial(Ours, device=device) for device in ("cpu", "xla"))


def _same(workload: Workload) -> Workload:
    return workload


def against(ours: Enter, theirs: Enter, vary: Vary = _same) -> Run:
    return lambda workload, steps: race(ours(vary(workload)), theirs(vary(workload)), vary(workload), steps)


def against_fbgemm(**changes: Any) -> Run:
    return against(on_cpu, Fbgemm, lambda workload: replace(workload, **changes))


def against_release(device: str) -> Run:
    def run(workload: Workload, steps: int) -> Figures:
        with release(workload, device) as theirs:
            return take_turns((Ours(workload, device), theirs), (workload, workload), steps)

    return run


def scaled(ours: Enter, larger: Vary, smaller: Vary) -> Run:
    def run(workload: Workload, steps: int) -> Figures:
        large, small = larger(workload), smaller(workload)
        return take_turns((ours(large), ours(small)), (large, small), steps)

    return run


def converted_on_xla(*, host_ids: bool) -> Run:
    def run(workload: Workload, steps: int) -> Figures:
        workload = workload if host_ids else workload.with_fixed_bags()
        ours = Bagged(workload, "xla", converted=True, host_ids=host_ids)
        return race(ours, Bagged(workload, "xla", converted=False), workload, min(steps, STOCK_STEPS))

    return run


def _adagrad(rows: Tensor, slots: dict[str, Tensor], gradient: Tensor, rate: Tensor) -> tuple[Tensor, Any]:
    sums = slots["sums"] + gradient * gradient
    return rows - rate * gradient / (sums.sqrt() + EPSILON), {"sums": sums}


def _with_a_custom_rule(workload: Workload) -> Contender:
    return on_cpu(replace(workload, rule=te.CustomRule(_adagrad, {"sums": 0.0}, RATE)))


def first_step(*, earlier_processes: int, limit: float) -> Run:
    def run(_workload: Workload, _steps: int) -> Figures:
        command = [sys.executable, str(Path(__file__).with_name("first_step.py"))]
        with tempfile.TemporaryDirectory() as cache:
            for _ in range(earlier_processes + 1):
                seconds = float(subprocess.check_output(command, env={**os.environ, "NUMBA_CACHE_DIR": cache}))
        return seconds, limit

    return run


def _train(ours: Contender, workload: Workload, steps: int) -> list[float]:
    """Resident megabytes after each step."""
    rng, resident = np.random.default_rng(0), []
    for _ in range(steps):
        ours.step(ours.arrange(workload.draw(rng)))
        resident.append(resident_bytes() / 1e6)
    return resident


def peak_memory(workload: Workload, steps: int) -> Figures:
    _train(on_xla(workload), workload, steps)
    return resident_bytes("VmHWM") / 1e6, (1.25 * workload.state_bytes + 1.5e9) / 1e6


def memory_drift(ours: Enter) -> Run:
    def run(workload: Workload, _: int) -> Figures:
        resident = _train(ours(workload), workload, 2000)
        return statistics.median(resident[-200:]), statistics.median(resident[200:400])

    return run


class Measure(NamedTuple):
    title: str
    run: Run
    target: float | dict[str, float]  # the largest ratio that meets it, perhaps by workload
    unit: str = "ms"
    allocators: tuple[str, ...] = ("default",)
    has_workload: bool = True


_RETAINING, _BOTH = ("retaining",), ("retaining", "default")
_ROWWISE = te.RowwiseAdagrad(RATE, initial_accumulator_value=0, epsilon=EPSILON)
_TEN_TIMES = Workload.with_ten_times_the_ids

MEASURES = {
    "plain": Measure("CPU step / FBGEMM", against_fbgemm(), {"onehot": 0.4, "multihot": 0.3}),
    **{
        f"width_{dim}": Measure(f"CPU step / FBGEMM, width {dim}", against_fbgemm(dim=dim), 0.6)
        for dim in (12, 32, 128)
    },
    "one_table": Measure("CPU step / FBGEMM, one table", against(on_cpu, Fbgemm, Workload.in_one_table), 0.6),
    "sgd": Measure("CPU step / FBGEMM, SGD", against_fbgemm(rule=te.SGD(RATE)), 0.6),
    "rowwise": Measure("CPU step / FBGEMM, row-wise Adagrad", against_fbgemm(rule=_ROWWISE), 0.6),
    "converted": Measure(
        "Converted / TPUEmbedding, CPU", against(lambda w: Bagged(w, "cpu", converted=True), on_cpu), 1.4
    ),
    "custom": Measure("CustomRule / the same built in, CPU", against(_with_a_custom_rule, on_cpu), 1.1),
    "cpu_release": Measure("CPU step / the first release's", against_release("cpu"), 1.05),
    "cpu_ids": Measure("Ten times the ids / the ids, CPU", scaled(on_cpu, _TEN_TIMES, _same), 12),
    "cpu_drift": Measure("Memory near step 2,000 / near step 300, CPU", memory_drift(on_cpu), 1.01, "MB"),
    "first_step": Measure(
        "First step, ten widths / 10 s", first_step(earlier_processes=0, limit=10), 1, "s", has_workload=False
    ),
    "later_process": Measure(
        "First step in a later process / 1 s", first_step(earlier_processes=1, limit=1), 1, "s", has_workload=False
    ),
    "prepare": Measure("prepare / jax-tpu-embedding's packing", against(Prepare, JaxPacking), 0.4),
    "xla": Measure("XLA step / FBGEMM", against(on_xla, Fbgemm), 1.25, "ms", _BOTH),
    "xla_release": Measure("XLA step / the first release's", against_release("xla"), 0.95, "ms", _RETAINING),
    "tracing": Measure(
        "XLA tracing / FBGEMM's step", against(lambda w: Tracing(w, "xla"), Fbgemm), 0.2, "ms", _RETAINING
    ),
    "rows": Measure(
        "All rows / a tenth, XLA", scaled(on_xla, _same, Workload.with_a_tenth_of_the_rows), 1.5, "ms", _RETAINING
    ),
    "ids": Measure("Ten times the ids / the ids, XLA", scaled(on_xla, _TEN_TIMES, _same), 12, "ms", _RETAINING),
    "host_ids": Measure("Converted, host ids / stock, XLA", converted_on_xla(host_ids=True), 1 / 10, "ms", _BOTH),
    "device_ids": Measure("Converted, device ids / stock, XLA", converted_on_xla(host_ids=False), 1 / 3, "ms", _BOTH),
    "peak": Measure("Peak memory / (1.25 x tables and slots + 1.5 GB), XLA", peak_memory, 1, "MB", _RETAINING),
    "drift": Measure("Memory near step 2,000 / near step 300, XLA", memory_drift(on_xla), 1.01, "MB", _RETAINING),
}
