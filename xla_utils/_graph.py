"""What every pass needs from torch.fx: annotations and the identity of a node's operator."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ParamSpec, TypeVar, cast

import torch
from torch import fx, nn

Traced = fx.GraphModule | torch.export.ExportedProgram

_P = ParamSpec("_P")
_R = TypeVar("_R")


def as_graph_module(traced: Traced) -> fx.GraphModule:
    if isinstance(traced, torch.export.ExportedProgram):
        return traced.module()
    if not isinstance(traced, fx.GraphModule):
        raise TypeError(
            f"expected a torch.fx.GraphModule, got {type(traced).__name__}; "
            "capture it with torch.fx.symbolic_trace or torch.export.export first"
        )
    return traced


def state_of(owner: object) -> Iterator[torch.Tensor]:
    """The tensors that an attribute of a module stands for."""
    if isinstance(owner, torch.Tensor):
        yield owner
    elif isinstance(owner, nn.Module):
        yield from itertools.chain(owner.parameters(), owner.buffers())


def attribute(module: nn.Module, node: fx.Node) -> Any:
    """The tensor or submodule that a node names, or None for other kinds of node."""
    if node.op not in ("get_attr", "call_module"):
        return None
    return functools.reduce(getattr, str(node.target).split("."), module)


def annotation(node: fx.Node, key: str, default: Any = None) -> Any:
    return node.meta.get("custom", {}).get(key, default)


def annotate(node: fx.Node, key: str, value: object) -> None:
    # torch.export keeps only the "custom" entry of `meta`. Copies of a node share that dict, so replace it.
    node.meta["custom"] = {**node.meta.get("custom", {}), key: value}


def control_inputs(node: fx.Node) -> list[str]:
    """The names of the nodes that the user has made `node` depend on."""
    edges = annotation(node, "control_inputs", ())
    if isinstance(edges, str | fx.Node):
        edges = [edges]
    return [edge.name if isinstance(edge, fx.Node) else edge for edge in edges]


def op_name(node: fx.Node) -> str:
    """One name for `x.relu()`, `torch.relu(x)` and `aten.relu.default(x)`; empty if it is not PyTorch's."""
    if node.op == "call_method":
        return str(node.target)
    if node.op != "call_function":
        return ""
    if isinstance(node.target, torch._ops.OpOverload):
        return node.target.overloadpacket.__name__ if node.target.namespace == "aten" else ""
    package = (getattr(node.target, "__module__", None) or "torch").partition(".")[0]
    return getattr(node.target, "__name__", "") if package in ("torch", "_operator", "builtins") else ""


def schemas(node: fx.Node) -> tuple[torch.FunctionSchema, ...]:
    """The signatures of the tensor operators that a node may stand for; empty if unknown."""
    if isinstance(node.target, torch._ops.OpOverload):
        return (node.target._schema,)
    return _schemas_named(op_name(node))


@functools.lru_cache(maxsize=4096)
def _schemas_named(name: str) -> tuple[torch.FunctionSchema, ...]:
    # TorchScript's builtins on lists and numbers share these names, but have no kernel.
    return tuple(
        schema
        for schema in torch._C._jit_get_schemas_for_operator(f"aten::{name or 'none'}")
        if torch._C._dispatch_has_kernel(f"{schema.name}.{schema.overload_name}".rstrip("."))
        and not any(argument.is_out for argument in schema.arguments)
    )


def argument(node: fx.Node, position: int, name: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(name, default)


def named_arguments(op: torch._ops.OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments of a call by the names in the operator's schema, with its defaults filled in."""
    formals = op._schema.arguments
    defaults = {formal.name: formal.default_value for formal in formals if formal.has_default_value()}
    given = {**defaults, **{formal.name: value for formal, value in zip(formals, args)}, **kwargs}
    return {formal.name: given[formal.name] for formal in formals}


def call_with_names(op: torch._ops.OpOverload, arguments: Mapping[str, Any]) -> Any:
    """Call an operator with what `named_arguments` gives, or with those of another overload in the same order."""
    keywords = {formal.name for formal in op._schema.arguments if formal.kwarg_only}
    positional = [value for key, value in arguments.items() if key not in keywords]
    return op(*positional, **{key: value for key, value in arguments.items() if key in keywords})


def all_nodes(module: nn.Module) -> Iterator[fx.Node]:
    """The nodes of a graph and of the graphs nested in it, such as the body of a `no_grad` block."""
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            yield from part.graph.nodes


def nodes_in(value: Any) -> list[fx.Node]:
    found: list[fx.Node] = []
    fx.map_arg(value, found.append)
    return found


def retarget(node: fx.Node, device: torch.device) -> None:
    """Make a node create its tensors on `device`, whatever device it was traced on."""
    if node.op not in ("call_function", "call_method"):
        return
    node.args = tuple(device if isinstance(value, torch.device) else value for value in node.args)
    known = schemas(node)
    is_factory = bool(known) and all(
        any(a.name == "device" and a.kwarg_only for a in schema.arguments) for schema in known
    )
    if is_factory or "device" in node.kwargs:
        node.update_kwarg("device", device)


def graph_function(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Keep a function as one node when a graph that calls it is traced again, as unpickling does."""

    @functools.wraps(function)
    def call(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if args and isinstance(args[0], fx.Proxy):
            return cast(_R, args[0].tracer.create_proxy("call_function", call, args, kwargs))
        return function(*args, **kwargs)

    return call
