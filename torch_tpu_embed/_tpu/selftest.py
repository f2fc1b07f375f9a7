"""Checks the library on the device that is present, and prints a line for each check.

The checks run in a child process, which is this module run as a program. The parent never opens the device, since
only one process at a time may hold a TPU.
"""

import importlib.util
import math
import sys
import textwrap
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_tpu_embed._config import FeatureConfig, TableConfig
from torch_tpu_embed._inputs.ragged import Ragged
from torch_tpu_embed._modules.drop_ins import Embedding
from torch_tpu_embed._modules.tpu_embedding import TPUEmbedding
from torch_tpu_embed._optim.optimizer import EmbeddingOptimizer
from torch_tpu_embed._rules import Adagrad
from torch_tpu_embed._runtime import runtime_of
from torch_tpu_embed._tpu import machine
from torch_tpu_embed._tpu.worker import Worker, WorkerError, serve
from torch_tpu_embed._xla import adapter, sparsecore

TIME_LIMIT = 300.0  # seconds for each check

_CHILD = [sys.executable, "-m", "torch_tpu_embed._tpu.selftest"]
_DEVICE, _SPARSECORE = "device", "SparseCore"
_ROWS, _SAMPLES, _RATE = 1000, 128, 0.1
_TOLERANCE = 1e-4
_MOST_SLOWDOWN = 1.5


class _Skip(Exception):
    """The check would prove nothing on this machine."""


def selftest(seconds: float = TIME_LIMIT) -> bool:
    """Whether no check failed. Each may take `seconds`."""
    print(machine.software(), flush=True)
    worker = Worker(_CHILD)
    try:
        verdict, finding = _ask(worker, _DEVICE, seconds)
        if verdict == "FAIL":
            _report(_DEVICE, verdict, finding)
            print(
                "The device did not open, so no check ran. If another process holds it, end that one. On a slice of "
                "several hosts, start the self-test on all of them at once."
            )
            return False
        print(f"Device: {finding}", flush=True)
        verdicts = [_report(title, *_ask(worker, title, seconds)) for title in _CHECKS]
        worker.stop()
    finally:
        worker.stop(at_once=True)
    failures = verdicts.count("FAIL")
    print(f"{failures} of {len(verdicts)} checks failed." if failures else "No check failed.")
    return not failures


def _ask(worker: Worker, title: str, seconds: float) -> tuple[str, str]:
    if title == _SPARSECORE:
        worker.stop()  # SPMD mode must be chosen before a process makes its first tensor
    try:
        return worker.ask(title, seconds)
    except WorkerError as error:
        return "FAIL", str(error)


def _report(title: str, verdict: str, finding: str) -> str:
    first, _, rest = finding.partition("\n")
    print(f"{verdict}  {title}: {first}\n{textwrap.indent(rest, ' ' * 6)}".rstrip(), flush=True)
    return verdict


def _run(title: str) -> tuple[str, str]:
    """The verdict and the finding of one check, in the child."""
    torch.manual_seed(0)
    try:
        passed, finding = (True, machine.describe(machine.open_device())) if title == _DEVICE else _CHECKS[title]()
    except _Skip as reason:
        return "skip", str(reason)
    except Exception as error:
        return "FAIL", f"{type(error).__name__}: {error}"
    return "pass" if passed else "FAIL", finding


def _step(optimizer: torch.optim.Optimizer, outputs: list[Tensor]) -> None:
    optimizer.zero_grad()
    torch.stack([output.square().sum() for output in outputs]).sum().backward()
    optimizer.step()
    runtime_of(outputs[0].device).finish()


def _bags() -> Ragged:
    lengths = torch.randint(8, (_SAMPLES,))
    return Ragged.from_lengths(torch.randint(_ROWS, (int(lengths.sum()),)), lengths)


def _bag_tables(values: list[Tensor]) -> TPUEmbedding:
    features = [FeatureConfig(TableConfig(_ROWS, table.shape[1], table)) for table in values]
    return TPUEmbedding(features, Adagrad(_RATE), device=machine.open_device())


def _reference(values: list[Tensor]) -> tuple[list[nn.Parameter], torch.optim.Optimizer]:
    """Dense float64 tables on the host, under torch's own Adagrad."""
    weights = [nn.Parameter(table.double()) for table in values]
    return weights, torch.optim.Adagrad(weights, _RATE, initial_accumulator_value=0.1, eps=0)


def _compare(actual: list[Tensor], expected: list[Tensor]) -> tuple[bool, str]:
    errors = [(one.detach().cpu() - other.detach()).abs().max() for one, other in zip(actual, expected, strict=True)]
    error = float(torch.stack(errors).max())
    return error <= _TOLERANCE, f"off by at most {error:.1e} from torch.nn and torch.optim (limit {_TOLERANCE:.0e})"


def _host_ids() -> tuple[bool, str]:
    """The widths put several rows on a line, one row on a line, and weights and slots in separate buffers."""
    values = [torch.randn(_ROWS, width) for width in (10, 64, 128)]
    embedding, (weights, reference) = _bag_tables(values), _reference(values)
    optimizer = EmbeddingOptimizer(embedding)
    for _ in range(3):
        batch = [_bags() for _ in values]
        actual = embedding(batch)
        expected = [F.embedding_bag(bags.values, table, bags.row_splits[:-1]) for bags, table in zip(batch, weights)]
        _step(optimizer, actual)
        _step(reference, expected)
    return _compare([*actual, *embedding.state_dict().values()], [*expected, *weights])


def _device_ids() -> tuple[bool, str]:
    values, device = torch.randn(_ROWS, 16), machine.open_device()
    embedding = Embedding.from_pretrained(values, freeze=False, optimizer=Adagrad(_RATE), device=device)
    optimizer, ((weight,), reference) = EmbeddingOptimizer(embedding), _reference([values])
    for _ in range(3):
        ids = torch.randint(_ROWS, (_SAMPLES, 4))
        actual, expected = embedding(ids.to(device)), F.embedding(ids, weight)
        _step(optimizer, [actual])
        _step(reference, [expected])
    return _compare([actual, *embedding.state_dict().values()], [expected, weight])


def _compiles() -> tuple[bool, str]:
    _require_xla()
    embedding, steps = _bag_tables([torch.randn(_ROWS, 64)]), 20
    optimizer, counts = EmbeddingOptimizer(embedding), []
    for step in range(3 + steps):
        optimizer.param_groups[0]["lr"] = 1 / (1 + step)
        _step(optimizer, embedding([_bags()]))
        counts.append(importlib.import_module("torch_xla.debug.metrics").metric_data("CompileTime")[0])
    compiles = counts[-1] - counts[-1 - steps]
    return compiles == 0, f"{compiles} in {steps} steps of changing bag lengths and rates, after warming up"


def _fallbacks() -> tuple[bool, str]:
    """It takes steps of its own, since a new child has counted nothing."""
    _require_xla()
    _host_ids()
    _device_ids()
    counters = importlib.import_module("torch_xla.debug.metrics").counter_names()
    fallbacks = [name for name in counters if name.startswith("aten::")]
    return not fallbacks, f"{', '.join(fallbacks) or 'no op'} ran on the host in the steps above"


def _require_xla() -> None:
    if not importlib.util.find_spec("torch_xla"):
        raise _Skip("needs torch-xla")


def _step_time() -> tuple[bool, str]:
    """Both tables get the same ids, so only their sizes differ. The fastest step is the least disturbed one."""
    device = machine.open_device()
    # An accelerator copies a table so fast that only a larger one shows beside the host's work.
    is_accelerator = device.type == "cuda" or (device.type == "xla" and adapter.tpu_generation())
    sizes = (10_000, 4_000_000 if is_accelerator else 500_000)
    clock = time.perf_counter if is_accelerator else time.process_time  # which other programs disturb less
    features = [FeatureConfig(TableConfig(rows, 64, nn.init.ones_)) for rows in sizes]
    embeddings = [TPUEmbedding([feature], Adagrad(_RATE), device=device) for feature in features]
    optimizers, fastest = [EmbeddingOptimizer(embedding) for embedding in embeddings], [math.inf, math.inf]
    for _ in range(40):
        batch = [_bags()]
        for which, (embedding, optimizer) in enumerate(zip(embeddings, optimizers)):
            start = clock()
            _step(optimizer, embedding(batch))
            fastest[which] = min(fastest[which], clock() - start)
    times = ", ".join(f"{1000 * seconds:.2f} ms at {rows:,} rows" for seconds, rows in zip(fastest, sizes))
    return fastest[1] <= _MOST_SLOWDOWN * fastest[0], f"{times} (limit {_MOST_SLOWDOWN} times)"


def _sparsecore() -> tuple[bool, str]:
    """The ops exchange rows among all chips, so several need a mesh."""
    _require_xla()
    if (generation := adapter.tpu_generation()) is None:
        raise _Skip("needs a TPU: here the emulation would be compared with itself")
    try:
        sparsecore.cores_per_chip(generation)
    except ValueError as error:
        raise _Skip(str(error)) from None
    if not importlib.util.find_spec("jax_tpu_embedding"):
        raise _Skip("needs the sparsecore extra, on Python 3.11 or 3.12")
    if (chips := adapter.device_count()) > 1:
        adapter.use_spmd()
    sparsecore.self_check(machine.open_device())
    return True, f"the ops match the emulation, on {'one chip' if chips == 1 else f'a mesh of {chips} chips'}"


_CHECKS: dict[str, Callable[[], tuple[bool, str]]] = {
    "results for host ids": _host_ids,
    "results for device ids": _device_ids,
    "compiles": _compiles,
    "fallbacks": _fallbacks,
    "step time": _step_time,
    _SPARSECORE: _sparsecore,
}

if __name__ == "__main__":
    serve(_run)
