"""Checks the library on the device that is present, and prints a line for each check."""

import importlib.metadata
import importlib.util
import math
import platform
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from torch_tpu_embed import _xla
from torch_tpu_embed._backends import sparsecore
from torch_tpu_embed._config import FeatureConfig, TableConfig
from torch_tpu_embed._inputs.ragged import Ragged
from torch_tpu_embed._nn.drop_ins import Embedding
from torch_tpu_embed._nn.tpu_embedding import TPUEmbedding
from torch_tpu_embed._optim import EmbeddingOptimizer
from torch_tpu_embed._rules import Adagrad

_PACKAGES = ("torch-tpu-embed", "torch", "torch-xla", "libtpu", "jax", "jax-tpu-embedding", "numpy")
_ROWS, _SAMPLES, _RATE = 1000, 128, 0.1
_TOLERANCE = 1e-4
_MOST_SLOWDOWN = 1.5


class _Skip(Exception):
    """The check does not apply to this machine."""


def selftest() -> bool:
    """Whether no check failed."""
    versions = ", ".join(f"{name} {_version(name)}" for name in _PACKAGES)
    print(f"Python {platform.python_version()} on {platform.platform()}\n{versions}", flush=True)
    device, name = _find_device()
    print(f"Device: {name}", flush=True)
    torch.manual_seed(0)
    passed = [_run(title, check, device) for title, check in _CHECKS.items()]
    print("No check failed." if all(passed) else f"{passed.count(False)} of {len(passed)} checks failed.")
    return all(passed)


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def _find_device() -> tuple[torch.device, str]:
    if importlib.util.find_spec("torch_xla"):
        device, generation = _xla.current_device(), _xla.tpu_generation()
        return device, f"{device}, " + (f"a {generation} TPU" if generation else "XLA's CPU device, not a TPU")
    if torch.cuda.is_available():
        return torch.device("cuda"), f"cuda, {torch.cuda.get_device_name()}"
    return torch.device("cpu"), "cpu, without torch-xla"


def _run(title: str, check: Callable[[torch.device], tuple[bool, str]], device: torch.device) -> bool:
    try:
        passed, finding = check(device)
        verdict = "pass" if passed else "FAIL"
    except _Skip as reason:
        verdict, finding = "skip", str(reason)
    except Exception as error:
        verdict, finding = "FAIL", f"{type(error).__name__}: {error}"
    print(f"{verdict}  {title}: {finding}", flush=True)
    return verdict != "FAIL"


def _finish(device: torch.device) -> None:
    if device.type == "xla":
        _xla.sync()
        _xla.package().core.xla_model.wait_device_ops()
    elif device.type == "cuda":
        torch.cuda.synchronize()


def _step(optimizer: torch.optim.Optimizer, outputs: list[Tensor]) -> None:
    optimizer.zero_grad()
    torch.stack([output.square().sum() for output in outputs]).sum().backward()
    optimizer.step()
    _finish(outputs[0].device)


def _bags() -> Ragged:
    lengths = torch.randint(8, (_SAMPLES,))
    return Ragged.from_lengths(torch.randint(_ROWS, (int(lengths.sum()),)), lengths)


def _bag_tables(values: list[Tensor], device: torch.device) -> TPUEmbedding:
    features = [FeatureConfig(TableConfig(_ROWS, table.shape[1], table)) for table in values]
    return TPUEmbedding(features, Adagrad(_RATE), device=device)


def _reference(values: list[Tensor]) -> tuple[list[nn.Parameter], torch.optim.Optimizer]:
    """Dense float64 tables on the host, under torch's own Adagrad."""
    weights = [nn.Parameter(table.double()) for table in values]
    return weights, torch.optim.Adagrad(weights, _RATE, initial_accumulator_value=0.1, eps=0)


def _compare(actual: list[Tensor], expected: list[Tensor]) -> tuple[bool, str]:
    errors = [(one.detach().cpu() - other.detach()).abs().max() for one, other in zip(actual, expected, strict=True)]
    error = float(torch.stack(errors).max())
    return error <= _TOLERANCE, f"off by at most {error:.1e} from torch.nn and torch.optim (limit {_TOLERANCE:.0e})"


def _host_ids(device: torch.device) -> tuple[bool, str]:
    """The widths put several rows on a line, one row on a line, and weights and slots in separate buffers."""
    values = [torch.randn(_ROWS, width) for width in (10, 64, 128)]
    embedding, (weights, reference) = _bag_tables(values, device), _reference(values)
    optimizer = EmbeddingOptimizer(embedding)
    for _ in range(3):
        batch = [_bags() for _ in values]
        actual = embedding(batch)
        expected = [F.embedding_bag(bags.values, table, bags.row_splits[:-1]) for bags, table in zip(batch, weights)]
        _step(optimizer, actual)
        _step(reference, expected)
    return _compare([*actual, *embedding.state_dict().values()], [*expected, *weights])


def _device_ids(device: torch.device) -> tuple[bool, str]:
    values = torch.randn(_ROWS, 16)
    embedding = Embedding.from_pretrained(values, freeze=False, optimizer=Adagrad(_RATE), device=device)
    optimizer, ((weight,), reference) = EmbeddingOptimizer(embedding), _reference([values])
    for _ in range(3):
        ids = torch.randint(_ROWS, (_SAMPLES, 4))
        actual, expected = embedding(ids.to(device)), F.embedding(ids, weight)
        _step(optimizer, [actual])
        _step(reference, [expected])
    return _compare([actual, *embedding.state_dict().values()], [expected, weight])


def _compiles(device: torch.device) -> tuple[bool, str]:
    embedding, steps = _bag_tables([torch.randn(_ROWS, 64)], _needs_xla(device)), 20
    optimizer, counts = EmbeddingOptimizer(embedding), []
    for step in range(3 + steps):
        optimizer.param_groups[0]["lr"] = 1 / (1 + step)
        _step(optimizer, embedding([_bags()]))
        counts.append(importlib.import_module("torch_xla.debug.metrics").metric_data("CompileTime")[0])
    compiles = counts[-1] - counts[-1 - steps]
    return compiles == 0, f"{compiles} in {steps} steps of changing bag lengths and rates, after warming up"


def _fallbacks(device: torch.device) -> tuple[bool, str]:
    _needs_xla(device)
    counters = importlib.import_module("torch_xla.debug.metrics").counter_names()
    fallbacks = [name for name in counters if name.startswith("aten::")]
    return not fallbacks, f"{', '.join(fallbacks) or 'no op'} ran on the host in the checks above"


def _needs_xla(device: torch.device) -> torch.device:
    if device.type != "xla":
        raise _Skip("needs torch-xla")
    return device


def _step_time(device: torch.device) -> tuple[bool, str]:
    """Both tables get the same ids, so only their sizes differ. The fastest step is the least disturbed one."""
    # An accelerator copies a table so fast that only a larger one shows beside the host's work.
    is_accelerator = device.type == "cuda" or (device.type == "xla" and _xla.tpu_generation())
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


def _sparsecore(device: torch.device) -> tuple[bool, str]:
    _needs_xla(device)
    if not importlib.util.find_spec("jax_tpu_embedding"):
        raise _Skip("needs the sparsecore extra")
    if generation := _xla.tpu_generation():
        try:
            sparsecore.cores_per_chip(generation)
        except ValueError as error:
            raise _Skip(str(error)) from None
    sparsecore.self_check(device)
    return True, "emulated, since there is no TPU" if sparsecore.is_emulated(device) else "the ops match the emulation"


_CHECKS = {
    "results for host ids": _host_ids,
    "results for device ids": _device_ids,
    "compiles": _compiles,
    "fallbacks": _fallbacks,
    "step time": _step_time,
    "SparseCore": _sparsecore,
}
