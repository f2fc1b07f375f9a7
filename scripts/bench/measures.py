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
from torch import Tensor, optim

import torch_tpu_embed as te
from bench.contenders import JaxPacking, Prepare, Tracing, UnderTorchOptimizer
from bench.memory import resident_bytes
from torch_tpu_embed._benchmark.contenders import Bagged, Contender, Fbgemm, Ours
from torch_tpu_embed._benchmark.race import STOCK_STEPS, Figures, race, take_turns
from torch_tpu_embed._benchmark.workloads import ADAGRAD, EPSILON, RATE, Workload

Run = Callable[[Workload, int], Figures]
Enter = Callable[[Workload], Contender]
Vary = Callable[[Workload], Workload]

on_cpu, on_xla = (functools.partial(Ours, device=device) for device in ("cpu", "xla"))
_BY_ROW: dict[str, Any] = {"SGD": optim.SGD, "Adagrad": optim.Adagrad, "SparseAdam": optim.SparseAdam}
_WHOLE: dict[str, Any] = {"AdamW": optim.AdamW, "momentum": functools.partial(optim.SGD, momentum=0.9)}


def _same(workload: Workload) -> Workload:
    return workload


def against(ours: Enter, theirs: Enter, vary: Vary = _same) -> Run:
    return lambda workload, steps: race(ours(vary(workload)), theirs(vary(workload)), vary(workload), steps)


def against_fbgemm(**changes: Any) -> Run:
    return against(on_cpu, Fbgemm, lambda workload: replace(workload, **changes))


def converted_on_the_cpu(**changes: Any) -> Run:
    ours, stock = (functools.partial(Bagged, device="cpu", converted=converted) for converted in (True, False))
    return against(ours, stock, lambda workload: replace(workload, **changes))


def sparse_against_stock(name: str, device: str = "cpu", *, host_ids: bool = False, **changes: Any) -> Run:
    """For an optimizer that steps every row, tables are capped so that both contenders fit in memory."""
    make, by_row = (_BY_ROW | _WHOLE)[name], name in _BY_ROW
    enter = functools.partial(UnderTorchOptimizer, device=device, make=make, by_row=by_row)

    def vary(workload: Workload) -> Workload:
        workload = replace(workload, **changes)
        return workload if by_row else workload.with_at_most(100_000).with_fixed_bags()

    ours = functools.partial(enter, converted=True, host_ids=host_ids)
    return against(ours, functools.partial(enter, converted=False), vary)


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


def first_step(_workload: Workload, _steps: int) -> Figures:
    command = [sys.executable, str(Path(__file__).with_name("first_step.py"))]
    with tempfile.TemporaryDirectory() as cache:
        environment = {**os.environ, "NUMBA_CACHE_DIR": cache}
        first, later = (float(subprocess.check_output(command, env=environment)) for _ in range(2))
    return first, later


def _train(ours: Contender, workload: Workload, steps: int) -> list[float]:
    """Resident megabytes after each step."""
    rng, resident = np.random.default_rng(0), []
    for _ in range(steps):
        ours.step(ours.arrange(workload.draw(rng)))
        resident.append(resident_bytes() / 1e6)
    return resident


def peak_memory(workload: Workload, steps: int) -> Figures:
    _train(on_xla(workload), workload, steps)
    return resident_bytes("VmHWM") / 1e6, workload.state_bytes / 1e6


def memory_drift(ours: Enter) -> Run:
    def run(workload: Workload, _: int) -> Figures:
        resident = _train(ours(workload), workload, 2000)
        return statistics.median(resident[-200:]), statistics.median(resident[200:400])

    return run


class Measure(NamedTuple):
    title: str
    run: Run
    unit: str = "ms"
    allocators: tuple[str, ...] = ("default",)
    has_workload: bool = True


_RETAINING, _BOTH = ("retaining",), ("default", "retaining")
_ROWWISE = te.RowwiseAdagrad(RATE, initial_accumulator_value=0, epsilon=EPSILON)
_TEN_TIMES = Workload.with_ten_times_the_ids
_SMALL: dict[int, dict[str, Any]] = {
    2: {"sizes": (100_000,) * 2, "dim": 32, "batch_size": 64},
    26: {"sizes": (50_000,) * 26, "dim": 16, "batch_size": 256},
}

MEASURES = {
    "plain": Measure("CPU step / FBGEMM", against_fbgemm()),
    **{f"width_{dim}": Measure(f"CPU step / FBGEMM, width {dim}", against_fbgemm(dim=dim)) for dim in (12, 32, 128)},
    "one_table": Measure("CPU step / FBGEMM, one table", against(on_cpu, Fbgemm, Workload.in_one_table)),
    "sgd": Measure("CPU step / FBGEMM, SGD", against_fbgemm(rule=te.SGD(RATE))),
    "rowwise": Measure("CPU step / FBGEMM, row-wise Adagrad", against_fbgemm(rule=_ROWWISE)),
    "converted": Measure("Converted / TPUEmbedding, CPU", against(lambda w: Bagged(w, "cpu", converted=True), on_cpu)),
    "stock": Measure("Converted / stock, CPU", converted_on_the_cpu()),
    **{
        f"small_{count}_{name.lower()}": Measure(
            f"Converted / stock, CPU, {count} small tables, {name}",
            converted_on_the_cpu(**sizes, bag_size=1, ragged=False, rule=rule),
            has_workload=False,
        )
        for count, sizes in _SMALL.items()
        for name, rule in {"SGD": te.SGD(RATE), "Adagrad": ADAGRAD}.items()
    },
    **{
        f"sparse_{name.lower()}": Measure(f"sparse=True / stock, CPU, {name}", sparse_against_stock(name))
        for name in _BY_ROW | _WHOLE
    },
    "sparse_small": Measure(
        "sparse=True / stock, CPU, 26 small tables, AdamW",
        sparse_against_stock("AdamW", **_SMALL[26], bag_size=1, ragged=False),
        has_workload=False,
    ),
    "custom": Measure("CustomRule / the same built in, CPU", against(_with_a_custom_rule, on_cpu)),
    "cpu_ids": Measure("Ten times the ids / the ids, CPU", scaled(on_cpu, _TEN_TIMES, _same)),
    "cpu_drift": Measure("Memory near step 2,000 / near step 300, CPU", memory_drift(on_cpu), "MB"),
    "first_step": Measure("First step, ten widths / in a later process", first_step, "s", has_workload=False),
    "prepare": Measure("prepare / jax-tpu-embedding's packing", against(Prepare, JaxPacking)),
    "xla": Measure("XLA step / FBGEMM", against(on_xla, Fbgemm), "ms", _BOTH),
    "tracing": Measure("XLA tracing / FBGEMM's step", against(lambda w: Tracing(w, "xla"), Fbgemm), "ms", _RETAINING),
    "rows": Measure(
        "All rows / a tenth, XLA", scaled(on_xla, _same, Workload.with_a_tenth_of_the_rows), "ms", _RETAINING
    ),
    "ids": Measure("Ten times the ids / the ids, XLA", scaled(on_xla, _TEN_TIMES, _same), "ms", _RETAINING),
    "host_ids": Measure("Converted, host ids / stock, XLA", converted_on_xla(host_ids=True), "ms", _BOTH),
    "device_ids": Measure("Converted, device ids / stock, XLA", converted_on_xla(host_ids=False), "ms", _BOTH),
    **{
        f"sparse_{ids}_ids": Measure(
            f"sparse=True, {ids} ids / stock, XLA, AdamW", sparse_against_stock("AdamW", "xla", host_ids=ids == "host")
        )
        for ids in ("host", "device")
    },
    "peak": Measure("Peak memory / tables and slots, XLA", peak_memory, "MB", _RETAINING),
    "drift": Measure("Memory near step 2,000 / near step 300, XLA", memory_drift(on_xla), "MB", _RETAINING),
}
