"""Measures the memory that saving and loading a large table take beyond the table itself. Linux only.

python scripts/benchmark_checkpoint.py --device=xla --gigabytes=4
"""

import ctypes
import re
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from absl import app, flags

import torch_tpu_embed as te

_DEVICE = flags.DEFINE_enum("device", "cpu", ["cpu", "xla"], "Where the table lives.")
_GIGABYTES = flags.DEFINE_float("gigabytes", 4.0, "Size of the weights and slots together.", lower_bound=0.001)
_RULE = flags.DEFINE_bool("rule", True, "Whether the table has Adagrad, or is an ordinary Parameter.")
_FOLDER = flags.DEFINE_string("folder", None, "Where to make the temporary checkpoint.")

DIM = 128


def resident_bytes(field: str) -> int:
    (kilobytes,) = re.findall(rf"{field}:\s+(\d+) kB", Path("/proc/self/status").read_text())
    return int(kilobytes) * 1024


def finish_device_work() -> None:
    if _DEVICE.value == "xla":
        import torch_xla
        import torch_xla.core.xla_model as xm

        torch_xla.sync(wait=True)
        xm.wait_device_ops()


def measure(name: str, action: Callable[[], object]) -> None:
    """Prints how far the process's resident memory peaks above where it starts."""
    ctypes.CDLL(None).malloc_trim(0)  # or the action could reuse freed memory unseen
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = resident_bytes("VmRSS"), time.perf_counter()
    action()
    finish_device_work()
    seconds, extra = time.perf_counter() - start, resident_bytes("VmHWM") - before
    print(f"{name}: {extra / 1e6:.0f} MB above {before / 1e6:.0f} MB resident, {seconds:.1f} s")


def main(argv: Sequence[str]) -> None:
    if len(argv) > 1:
        raise app.UsageError(f"Unexpected arguments: {argv[1:]}")
    rule = te.Adagrad(0.1) if _RULE.value else None
    rows = int(_GIGABYTES.value * 1e9) // (4 * DIM * (2 if rule else 1))
    model = te.Embedding(rows, DIM, optimizer=rule, device=_DEVICE.value)
    ids = torch.linspace(0, rows - 1, 1000, dtype=torch.float64).long()
    finish_device_work()
    expected = model(ids).detach().cpu()
    with tempfile.TemporaryDirectory(dir=_FOLDER.value) as folder:
        measure("save", lambda: te.save(model, folder))
        print(f"files: {sum(file.stat().st_size for file in Path(folder).rglob('*.safetensors')) / 1e6:.0f} MB")
        model.reset_parameters()
        finish_device_work()
        measure("load", lambda: te.load(model, folder))
    if not torch.equal(model(ids).detach().cpu(), expected):
        raise SystemExit("The loaded rows differ from the saved ones.")


if __name__ == "__main__":
    app.run(main)
