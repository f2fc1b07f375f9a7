"""Running a trace on padded tensors: each operator by its rule, or else by a trace of its decomposition."""

import contextlib
import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from xla_utils._graph import named_arguments
from xla_utils._shapes import indexing, reductions, rules, selection, writes
from xla_utils._shapes.padded import (
    Check,
    Padded,
    ShapeMismatchError,
    Unsupported,
    defer,
    mark_aliased,
    refuse,
    require_same_count,
    rows_of,
)
from xla_utils._shapes.rules import Call, Size
from xla_utils._shapes.tracing import Trace, Untraceable, trace_call

_RULES = {**rules.RULES, **reductions.RULES, **writes.RULES, **indexing.RULES}
_SIZE_ARITHMETIC: dict[Any, Callable[..., Any]] = {
    **{function: function for function in (operator.add, operator.sub, operator.mul, operator.truediv)},
    operator.floordiv: selection.divide,
    torch.sym_float: torch.Tensor.float,
}


def call_traced(name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Run any torch function that has padded arguments."""
    try:
        return _replay(name, func, args, kwargs, ())
    except Unsupported as error:
        if error.op == name:
            raise
        refuse(name, f"here: it needs {error.op} {error.detail}")


def _replay(name: str, func: Any, args: Sequence[Any], kwargs: dict[str, Any], callers: tuple[Any, ...]) -> Any:
    leaves, structure = pytree.tree_flatten((tuple(args), kwargs))
    tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
    padded = [tensor for tensor in tensors if isinstance(tensor, Padded)]
    counts = list({id(tensor.count): tensor.count for tensor in padded}.values())
    try:
        try:
            trace = trace_call(func, structure, leaves, counts)
        except Untraceable:  # a function that compares two counts can be traced once they are known to be equal
            counts = counts[:1]
            trace = trace_call(func, structure, leaves, counts)
            for other in padded:
                require_same_count(name, padded[0], other)
    except Untraceable as error:
        raise Unsupported(name, f"on this tensor, whose size depends on data ({error})") from None
    _defer_conditions(name, trace, counts)

    device = padded[0].rows.device
    has_autocast = torch.amp.is_autocast_available(device.type)
    with torch.autocast(device.type, enabled=False) if has_autocast else contextlib.nullcontext():  # it was traced
        results = list(_Replayer(name, trace.graph, device, (*callers, func)).run(*tensors))
    if name != "__setitem__" and not all(isinstance(result, torch.Tensor) for result in results):
        refuse(name)
    for position, (identity, aliases) in enumerate(zip(trace.identities, trace.aliases)):
        if identity is not None:
            results[position] = tensors[identity]
        elif aliases and not callers:
            mark_aliased(results[position], *(tensors[alias] for alias in aliases))
    return pytree.tree_unflatten(results, trace.results)


def _defer_conditions(name: str, trace: Trace, counts: list[torch.Tensor]) -> None:
    def holds(*sizes: int) -> bool:
        return all(condition.subs(dict(zip(trace.symbols, sizes))) for condition in trace.conditions)

    def error(*sizes: int) -> Exception:
        found = ", ".join(f"{symbol} = {size}" for symbol, size in zip(trace.symbols, sizes))
        needed = " and ".join(map(str, trace.conditions))
        return ShapeMismatchError(
            f"{name} needs different sizes: {needed}, but the numbers of rows are {found}; "
            "where two arguments must have as many rows, select from both alike"
        )

    if trace.conditions:
        defer(Check(counts, error, holds))


class _Replayer(fx.Interpreter):
    def __init__(self, name: str, graph: fx.GraphModule, device: torch.device, callers: tuple[Any, ...]) -> None:
        super().__init__(graph)
        self.extra_traceback = False
        self._name, self._device, self._callers = name, device, callers

    def run_node(self, node: fx.Node) -> Any:
        if node.op == "get_attr":
            constant = super().run_node(node)
            return constant.to(self._device) if isinstance(constant, torch.Tensor) else constant
        if node.op != "call_function" or node.target is operator.getitem:
            return super().run_node(node)
        op: Any = node.target
        args, kwargs = self.fetch_args_kwargs_from_env(node)
        if "device" in kwargs:
            kwargs = {**kwargs, "device": self._device}
        is_static = not any(isinstance(leaf, Padded | Size) for leaf in pytree.tree_leaves((args, kwargs)))
        if not isinstance(op, torch._ops.OpOverload):
            return op(*args, **kwargs) if is_static else self._size_arithmetic(op, args)
        if op is torch.ops.aten.sym_size.int and args[1] != 0:
            return rows_of(args[0]).size(args[1])
        call = Call(op, named_arguments(op, args, kwargs), node.meta.get("val"), self._device)
        if is_static:
            return call.run(call.input)
        if any(_moves_count(example) for example in pytree.tree_leaves(call.example)):
            refuse(call.name, "when it moves a size that depends on data from the first dimension")
        return self._run(call, args, kwargs)

    def _run(self, call: Call, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        rule = rules.general_rule(call) or _RULES.get(call.name)
        if rule and (result := rule(call)) is not NotImplemented:
            return result
        decomposition = _decompositions().get(call.op)
        has_sizes = any(isinstance(leaf, Size) for leaf in pytree.tree_leaves((args, kwargs)))
        if decomposition is None or has_sizes or decomposition in self._callers:
            refuse(call.name)
        try:
            return _replay(self._name, decomposition, args, kwargs, self._callers)
        except Unsupported:
            raise Unsupported(call.name, "on a tensor whose size depends on data") from None

    def _size_arithmetic(self, function: Any, args: Sequence[Any]) -> Size:
        if function not in _SIZE_ARITHMETIC or (function is operator.sub and isinstance(args[1], Size)):
            refuse(f"{function.__name__} of a size")
        counts = [value.count if isinstance(value, Size) else value for value in args]
        bounds = [value.bound if isinstance(value, Size) else value for value in args]
        return Size(_SIZE_ARITHMETIC[function](*counts), function(*bounds))


def _moves_count(example: Any) -> bool:
    from torch.fx.experimental.symbolic_shapes import has_free_symbols

    return isinstance(example, torch.Tensor) and has_free_symbols(example.shape[1:])


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    from torch._decomp import decomposition_table

    return decomposition_table
