"""Tracing one call down to ATen operators, with a symbol for each size that depends on data."""

import contextlib
import dataclasses
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils import _pytree as pytree

from xla_utils._shapes.padded import Padded, rows_of

_HOST = torch.device("cpu")


class Operand(NamedTuple):
    """What a trace depends on of a tensor. A padded one has the number of its count in place of its first size."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    count_number: int | None


class Constant(NamedTuple):
    """Any other argument. Its type keeps 1, 1.0 and True apart."""

    kind: type
    value: Any


@dataclasses.dataclass(frozen=True)
class Trace:
    """A call as a graph without side effects, from its tensors to the flattened results of its function.

    Attributes:
        results: The structure of the results.
        conditions: Sympy expressions over `symbols`, which the call requires to be true.
        symbols: The symbol of each count.
        aliases: For each result, the positions of the tensors whose storage it shares.
        identities: For each result, the position of the tensor that it is, if any.
    """

    graph: fx.GraphModule
    results: pytree.TreeSpec
    symbols: list[Any]
    conditions: list[Any]
    aliases: list[list[int]]
    identities: list[int | None]


def trace_call(func: Callable[..., Any], structure: pytree.TreeSpec, leaves: list[Any], counts: list[Any]) -> Trace:
    """Trace `func` of the arguments `leaves`, in which each of `counts` stands for any size of 2 or more."""

    def describe(leaf: Any) -> Operand | Constant:
        if isinstance(leaf, Padded):
            position = next((i for i, count in enumerate(counts) if count is leaf.count), 0)
            return Operand(tuple(leaf.rows.shape[1:]), leaf.rows.dtype, position)
        if isinstance(leaf, torch.Tensor):
            return Operand(tuple(leaf.shape), leaf.dtype, None)
        if isinstance(leaf, slice):  # it cannot be hashed before Python 3.12
            return Constant(slice, (leaf.start, leaf.stop, leaf.step))
        return Constant(type(leaf), _HOST if isinstance(leaf, torch.device) else leaf)

    kind = next(rows_of(leaf).device.type for leaf in leaves if isinstance(leaf, Padded))
    is_autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    autocast = torch.get_autocast_dtype(kind) if is_autocast else None
    trace = _trace(func, structure, tuple(map(describe, leaves)), autocast, torch.get_default_dtype())
    if isinstance(trace, str):
        raise Untraceable(trace)
    return trace


class Untraceable(Exception):
    """The function reads a size or a value that depends on data, or rejects its arguments."""


@functools.lru_cache(maxsize=1024)
def _trace(
    func: Callable[..., Any],
    structure: pytree.TreeSpec,
    leaves: tuple[Operand | Constant, ...],
    autocast: torch.dtype | None,
    default_dtype: torch.dtype,
) -> Trace | str:
    """The trace, or why there is none. It is made on the host, with tensors that hold no data."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, ShapeEnv

    shapes, operands = ShapeEnv(), [leaf for leaf in leaves if isinstance(leaf, Operand)]
    sizes = [shapes.create_unbacked_symint() for _ in {operand.count_number for operand in operands} - {None}]
    symbols = [size.node.expr for size in sizes]
    for symbol in symbols:
        shapes.constrain_symbol_range(symbol, compiler_min=2, compiler_max=2**62)
    shapes.pending_fresh_unbacked_symbols.clear()
    with (
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast("cpu", autocast, enabled=autocast is not None),
        _quiet(),
        enable_python_dispatcher(),
        shapes.ignore_fresh_unbacked_symbols(),
        FakeTensorMode(shape_env=shapes),
    ):
        tensors = [
            torch.empty(shape if count is None else (sizes[count], *shape), dtype=dtype, device=_HOST)
            for shape, dtype, count in operands
        ]
        try:
            trace = _record(functools.partial(_call, func, structure, leaves), tensors)
        except GuardOnDataDependentSymNode as error:
            return _describe_branch(error.cond, operands)
        except (RuntimeError, AssertionError) as error:
            return str(error).partition("\n")[0][:200]
    asserts = [entry.expr for entries in shapes.deferred_runtime_asserts.values() for entry in entries]
    if any(not condition.free_symbols <= set(symbols) for condition in asserts):
        return "it makes a further size that depends on data"
    return dataclasses.replace(trace, symbols=symbols, conditions=asserts)


def _describe_branch(condition: Any, operands: list[Operand]) -> str:
    """The usual cause is a loss whose scores are selected, and whose targets are not."""
    for shape, _, count in operands:
        is_equality = getattr(condition, "rel_op", None) in ("==", "!=")
        if is_equality and count is None and shape and shape[0] in condition.args:
            return f"it compares that size with the {shape[0]} rows of another argument: select from both alike"
    return "it branches on that size"


def _call(func: Callable[..., Any], structure: pytree.TreeSpec, leaves: tuple[Any, ...], *tensors: Any) -> Any:
    remaining = iter(tensors)

    def value_of(leaf: Operand | Constant) -> Any:
        if isinstance(leaf, Operand):
            return next(remaining)
        return slice(*leaf.value) if leaf.kind is slice else leaf.value

    args, kwargs = pytree.tree_unflatten(map(value_of, leaves), structure)
    return func(*args, **kwargs)


def _record(function: Callable[..., Any], tensors: list[torch.Tensor]) -> Trace:
    from torch.fx.experimental.proxy_tensor import make_fx

    results, structure = pytree.tree_flatten(function(*tensors))
    storages = [tensor.untyped_storage() for tensor in tensors]
    aliases = [
        [
            i
            for i, storage in enumerate(storages)
            if isinstance(result, torch.Tensor) and result.untyped_storage() is storage
        ]
        for result in results
    ]
    identities = [next((i for i, tensor in enumerate(tensors) if tensor is result), None) for result in results]
    graph = make_fx(lambda *inputs: pytree.tree_leaves(function(*inputs)), _DECOMPOSITIONS)(*tensors)
    if any(getattr(getattr(node.target, "_schema", None), "is_mutable", False) for node in graph.graph.nodes):
        graph = make_fx(torch.func.functionalize(graph))(*tensors)
    graph.graph.eliminate_dead_code()
    return Trace(graph, structure, [], [], aliases, identities)


def _true_divide(a: Any, b: Any) -> Any:
    """With symbolic sizes, PyTorch traces the quotient of two integer tensors of one dtype as that dtype."""
    dtype = torch.result_type(a, b)
    is_exact = isinstance(a, torch.Tensor) and not dtype.is_floating_point and not dtype.is_complex
    return a.to(torch.get_default_dtype()) / b if is_exact else NotImplemented


_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {torch.ops.aten.div.Tensor: _true_divide}


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """PyTorch logs a trace that fails at length, though the caller may have another way."""
    names = (
        "torch._subclasses.fake_tensor",
        "torch.fx.experimental.symbolic_shapes",
        "torch.fx.experimental.recording",
    )
    loggers = [logging.getLogger(name) for name in names]

    def drop(record: logging.LogRecord) -> bool:
        return False

    for logger in loggers:
        logger.addFilter(drop)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(drop)
