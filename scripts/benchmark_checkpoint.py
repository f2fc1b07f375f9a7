"""Measures the memory that a save, a load and a warm start of a large table take beyond the table itself. Linux only.

python scripts/benchmark_checkpoint.py --device=xla --gigabytes=4
"""

import gc
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from absl import app, flags
from bench.memory import peak_growth, resident_bytes

import torch_tpu_embed as te

_DEVICE = flags.DEFINE_enum("device", "cpu", ["cpu", "xla"], "Where the table lives.")
_GIGABYTES = flags.DEFINE_float("gigabytes", 4.0, "Size of the weights and slots together.", lower_bound=0.001)
_RULE = flags.DEFINE_bool("rule", True, "Whether the table has Adagrad, or is an ordinary Parameter.")
_FOLDER = flags.DEFINE_string("folder", None, "Where to make the temporary checkpoint.")

DIM = 128


def finish_device_work() -> None:
    if _DEVICE.value == "xla":
        import torch_xla
        import torch_xla.core.xla_model as xm

        torch_xla.sync(wait=True)
        xm.wait_device_ops()


def measure(name: str, action: Callable[[], object]) -> None:
    """Prints how far the process's resident memory peaks above where it starts."""

    def finish() -> None:
        action()
        finish_device_work()

    start = time.perf_counter()
    extra = peak_growth(finish)
    seconds = time.perf_counter() - start
    print(f"{name}: {extra / 1e6:.0f} MB more at the peak, {seconds:.1f} s; {resident_bytes() / 1e6:.0f} MB resident")


def make_table(rows: int) -> te.Embedding:
    table = te.Embedding(rows, DIM, optimizer=te.Adagrad(0.1) if _RULE.value else None, device=_DEVICE.value)
    finish_device_work()
    return table


def check_rows(table: te.Embedding, ids: torch.Tensor, expected: torch.Tensor) -> None:
    if not torch.equal(table(ids).detach().cpu(), expected):
        raise SystemExit("The loaded rows differ from the saved ones.")


def save_and_load(table: te.Embedding, folder: str, ids: torch.Tensor) -> torch.Tensor:
    """Returns the saved rows of `ids`."""
    expected = table(ids).detach().cpu()
    measure("save", lambda: te.save(table, folder))
    print(f"files: {sum(file.stat().st_size for file in Path(folder).rglob('*.safetensors')) / 1e6:.0f} MB")
    table.reset_parameters()
    finish_device_work()
    measure("load", lambda: te.load(table, folder))
    check_rows(table, ids, expected)
    return expected


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {argv[1:]}")
    rows = int(_GIGABYTES.value * 1e9) // (4 * DIM * (2 if _RULE.value else 1))
    ids = torch.linspace(0, rows - 1, 1000, dtype=torch.float64).long()
    with tempfile.TemporaryDirectory(dir=_FOLDER.value) as folder:
        expected = save_and_load(make_table(rows), folder, ids)
        gc.collect()
        grown = make_table(rows + rows // 10)
        measure("warm start, with a tenth more rows", lambda: te.warm_start(grown, folder))
        check_rows(grown, ids, expected)


if __name__ == "__main__":
    app.run(main)
