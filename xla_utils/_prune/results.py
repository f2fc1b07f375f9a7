"""What one call of a module returned. Most graphs do not record it, so it is read from their edges."""

import dataclasses
import dis
import inspect
import itertools

import torch
from torch import fx

from xla_utils._effects import Effects
from xla_utils._graph import Traced, op_name

_BUILDERS = frozenset({"BUILD_TUPLE", "BUILD_LIST", "BUILD_MAP", "BUILD_CONST_KEY_MAP"})


def recorded_results(traced: Traced, path: str) -> list[str | None] | None:
    """The names of a module's flattened results, if `preserve_module_call_signature` recorded them."""
    entries = traced.module_call_graph if isinstance(traced, torch.export.ExportedProgram) else []
    for entry in entries:
        if entry.fqn == path and entry.signature:
            return [result.name or None for result in entry.signature.outputs]
    return None


def inferred_results(call: list[fx.Node], effects: Effects) -> list[fx.Node]:
    """The values that a call made, and that are read after it or never.

    Their order is a guess: the call's final values as it computed them, then those that it also read itself,
    then the unread outputs of operators, such as the indices of a `max` whose values it went on with.
    """
    inside = set(call)
    results = [node for node in call if _is_result(node, inside, effects)]
    # A weight, or a cast that changes nothing, can be read later without having been returned.
    results = [node for node in results if not _passes_through(node, inside)] or results

    def order(node: fx.Node) -> tuple[bool, bool, int]:
        made_at = min((effects.position[other] for other in call if other in effects.result[node]), default=0)
        return _is_by_product(node, inside), not inside.isdisjoint(_readers(node)), made_at

    return sorted(results, key=order)


def may_return_several(cls: type | None) -> bool:
    """Whether a module's `forward` builds a container to return, as far as its code shows.

    The edges miss a result that only the module itself reads, and an input that it hands back.
    """
    forward = inspect.unwrap(getattr(cls, "forward", object))
    if not inspect.isfunction(forward):
        return False
    for built, following in itertools.pairwise(dis.get_instructions(forward)):
        if built.opname in _BUILDERS and built.arg != 1 and following.opname == "RETURN_VALUE":
            return True
    named = (forward.__globals__.get(name) for name in forward.__code__.co_names)
    return any(isinstance(v, type) and (issubclass(v, tuple | dict) or dataclasses.is_dataclass(v)) for v in named)


def is_its_input(node: fx.Node) -> bool:
    """Whether a cast or a flatten returned the tensor that it was given. torch.export then names both by this node."""
    if op_name(node) not in ("to", "type_as", "flatten") or not isinstance(node.meta.get("val"), torch.Tensor):
        return False
    before, after = node.all_input_nodes[0].meta.get("val"), node.meta["val"]
    return isinstance(before, torch.Tensor) and (before.dim(), before.dtype) == (after.dim(), after.dtype)


def _is_result(node: fx.Node, inside: set[fx.Node], effects: Effects) -> bool:
    if op_name(node).startswith("_assert") or not isinstance(node.meta.get("val", ()), torch.Tensor | tuple | list):
        return False
    if readers := _readers(node):
        return not inside.issuperset(readers)
    if op_name(node) == "getitem" and op_name(node.all_input_nodes[0]) == "embedding_bag" and node.args[1] != 0:
        return False  # F.embedding_bag returns only the first of its operator's outputs
    if effects.writes[node] and node.op != "call_module":
        return False
    return _depends_on_data(node)


def _is_by_product(node: fx.Node, inside: set[fx.Node]) -> bool:
    if op_name(node) != "getitem" or _readers(node):
        return False
    return any(not inside.isdisjoint(_readers(sibling)) for sibling in node.all_input_nodes[0].users)


def _readers(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if op_name(user) != "_assert_tensor_metadata"]


def _depends_on_data(node: fx.Node) -> bool:
    """Whether a value comes from an input or a weight. An unread value that does not is a leftover."""
    seen, stack = {node}, [node]
    while stack:
        current = stack.pop()
        if current.op in ("placeholder", "get_attr", "call_module"):
            return current is not node or current.op == "call_module"
        sources = [source for source in current.all_input_nodes if source not in seen and op_name(source) != "sym_size"]
        seen.update(sources)
        stack.extend(sources)
    return False


def _passes_through(node: fx.Node, inside: set[fx.Node]) -> bool:
    if op_name(node) != "to" or "val" not in node.meta:
        return node.op == "get_attr"
    source = node.all_input_nodes[0]
    return source not in inside and getattr(source.meta.get("val"), "dtype", None) == node.meta["val"].dtype
