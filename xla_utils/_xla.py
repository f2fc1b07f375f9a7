"""Every call into torch-xla. It is imported on first use, so the package works without it."""

import contextlib
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch


@functools.cache
def _torch_xla() -> Any:
    try:
        import torch_xla
        import torch_xla.core.xla_builder
        import torch_xla.core.xla_model
        import torch_xla.debug.metrics
    except ImportError as error:
        raise ImportError("this needs torch-xla: pip install 'torch-tpu-embed[xla]'") from error
    return torch_xla


def _native() -> Any:
    return _torch_xla()._XLAC


def version() -> str:
    return _torch_xla().__version__


def default_device() -> torch.device:
    return _torch_xla().device()


def device_count() -> int:
    return len(_native()._xla_get_devices())


def upload(tensors: Sequence[torch.Tensor], device: torch.device) -> list[torch.Tensor]:
    """Copy host tensors into device buffers; `.to` would turn some scalars into constants."""
    return _native()._xla_tensors_from_aten([t.contiguous() for t in tensors], [str(device)] * len(tensors))


def placeholder(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A tensor with no data, to pass to `lower`. Reading it aborts the process."""
    return _torch_xla().core.xla_builder.create_placeholder_tensor(tuple(shape), dtype)


def compute(tensors: Sequence[torch.Tensor]) -> None:
    """Compute these tensors in one execution, and leave all other pending work pending."""
    _native()._xla_sync_multi(list(tensors), devices=[], wait=True, sync_xla_data=False)


def flush(device: torch.device) -> None:
    """What `torch_xla.sync()` does for the default device alone."""
    _native()._xla_step_marker(str(device), [], wait=False, reset_scope=False)


@dataclasses.dataclass(frozen=True)
class Lowered:
    """A traced function. Its parameter `i` is entry `parameters[i]` of the inputs followed by `constants`."""

    hlo: bytes
    parameters: list[int]
    constants: list[torch.Tensor]
    results: list[torch.Tensor]


def lower(function: Callable[..., Sequence[torch.Tensor]], inputs: Sequence[torch.Tensor]) -> Lowered:
    """Trace `function` on device buffers or placeholders, without running it."""
    native = _native()
    before = _fallback_counts()
    with _tracing():
        results = list(function(*inputs))
    if fallbacks := [op for op, count in _fallback_counts().items() if count != before.get(op)]:
        raise ValueError(f"{', '.join(fallbacks)} is not capturable: XLA has no lowering for it")
    context = native.lowering.LoweringContext("xla_utils")
    context.build(results)
    buffers = context.device_parameter_id_tensor_mapping()
    source = {context.tensor_parameter_id(tensor): index for index, tensor in enumerate(inputs)}
    extra = [parameter for parameter in range(len(buffers)) if parameter not in source]
    source.update({parameter: len(inputs) + index for index, parameter in enumerate(extra)})
    parameters = [source[parameter] for parameter in range(len(buffers))]
    return Lowered(context.hlo(), parameters, [buffers[parameter] for parameter in extra], results)


@contextlib.contextmanager
def _tracing() -> Iterator[None]:
    """Record operators lazily, even in eager mode, with Python numbers as constants."""
    native = _native()
    eager, inline = native._get_use_eager_mode(), native._get_xla_all_numbers_special_scalars()
    native._set_use_eager_mode(False)
    native._set_xla_all_numbers_special_scalars(True)
    try:
        with torch.no_grad(), torch.autocast("xla", enabled=False):
            yield
    finally:
        native._set_use_eager_mode(eager)
        native._set_xla_all_numbers_special_scalars(inline)


def _fallback_counts() -> dict[str, int]:
    metrics = _torch_xla().debug.metrics
    return {op: metrics.counter_value(op) for op in metrics.executed_fallback_ops()}


def host_reads() -> int:
    """How often this process has copied device data to the host."""
    return (_torch_xla().debug.metrics.metric_data("TransferFromDeviceTime") or [0])[0]


def divide_integers(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a / b`, rounded towards zero, for one shape and dtype. torch-xla's own division goes through float32."""
    builder = _torch_xla().core.xla_builder
    division = builder.create_computation("divide", operator.truediv, builder.tensor_shape([a, b]))
    return _native()._xla_user_computation("xla::_op_divide", [a, b], division)[0]


def reduce_rows(target: torch.Tensor, index: torch.Tensor, rows: torch.Tensor, reduce: str) -> torch.Tensor:
    """XLA's own scatter of `rows` into `target`, which combines them by "amax", "amin" or "prod"."""
    builder = _torch_xla().core.xla_builder
    combine = {"amax": builder.Op.max, "amin": builder.Op.min, "prod": operator.mul}[reduce]

    def scatter(target: Any, index: Any, rows: Any) -> Any:
        combiner = builder.create_computation(reduce, combine, [target.shape().as_scalar()] * 2)
        return target.scatter(index, rows, combiner, tuple(range(1, target.shape().rank)), (0,), (0,), 1)

    computation = builder.create_computation(reduce, scatter, builder.tensor_shape([target, index, rows]))
    return _native()._xla_user_computation(f"xla::_op_{reduce}_rows", [target, index, rows], computation)[0]


def stablehlo_of(lowered: Lowered) -> bytes:
    """The same program, with the same parameters, as portable StableHLO bytecode."""
    return _torch_xla().core.xla_model.get_stablehlo_bytecode(lowered.results)


def run_stablehlo(bytecode: bytes, arguments: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Run bytecode of any release. torch-xla compiles it anew on every call."""
    return _native()._run_stablehlo(bytecode, list(arguments))


def hlo_operator(hlo: bytes) -> Callable[[Sequence[torch.Tensor]], list[torch.Tensor]]:
    """Turn a lowered function into one lazy operator, which has no gradient and takes at least one tensor."""
    native = _native()
    computation = native._xla_op_computation_from_module_proto("xla_utils", hlo)
    return lambda arguments: native._xla_user_computation("xla::_op_xla_utils", list(arguments), computation)
