"""Times a step on the user's own device, and prints a Markdown table for a report."""

import functools
import importlib.util
from collections.abc import Callable

import torch

from torch_tpu_embed._benchmark.contenders import Bagged, Contender, Fbgemm, Ours
from torch_tpu_embed._benchmark.race import STOCK_STEPS, race
from torch_tpu_embed._benchmark.workloads import WORKLOADS, Workload
from torch_tpu_embed._tpu import machine
from torch_tpu_embed._xla import adapter

STEPS = 20
MAX_ROWS = 250_000  # Both contenders then fit in the memory of a laptop.


def benchmark(device_type: str | None = None, steps: int = STEPS, max_rows: int = MAX_ROWS) -> bool:
    """Whether every race ran. One that fails is a line of the table, and the rest still run."""
    try:
        device = machine.open_device(device_type)
    except (ImportError, RuntimeError) as error:
        print(f"The device did not open: {error}")
        return False
    print(machine.software("fbgemm-gpu-cpu", "fbgemm-gpu"))
    print(f"Device: {machine.describe(device)}\nHost: {machine.processor()}, {torch.get_num_threads()} threads")
    print(f"Tables: float32 of width 64, with at most {max_rows:,} rows each, under Adagrad")
    if device.type == "xla" and not adapter.tpu_generation():
        print("To time the CPU's own kernels, which tables use by default, add --device cpu.")
    peers: dict[str, tuple[Callable[[Workload], Contender], int]] = {
        "nn.EmbeddingBag": (functools.partial(Bagged, device=device, converted=False), min(steps, STOCK_STEPS))
    }
    if importlib.util.find_spec("fbgemm_gpu"):
        peers["FBGEMM, on the host"] = (Fbgemm, steps)
    else:
        print("FBGEMM is not installed, so it is left out.")
    print("\n| Workload | Peer | Our step | Its step | Ratio |\n|---|---|---|---|---|", flush=True)
    all_ran = True
    for name, workload in WORKLOADS.items():
        workload = workload.with_at_most(max_rows)
        for peer_name, (peer, peer_steps) in peers.items():
            try:
                ours, theirs = race(Ours(workload, device), peer(workload), workload, peer_steps)
                cells = f"{ours:,.1f} ms | {theirs:,.1f} ms | {ours / theirs:.3g}"
            except Exception as error:
                all_ran, cells = False, f"{type(error).__name__}: {' '.join(str(error).split())[:300]} | | failed"
            print(f"| {name} | {peer_name} | {cells} |", flush=True)
    return all_ran
