"""The numbered outputs of a node. In FX a node has one value, which later nodes take apart."""

import operator
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.fx.passes.shape_prop import TensorMetadata
from torch.utils import _pytree as pytree

from xla_utils._graph import argument, attribute, graph_function, op_name, schemas

_TUPLE_MODULES = (nn.RNNBase, nn.LSTMCell, nn.MultiheadAttention)
_TUPLE_GIVEN_DIM = frozenset({"max", "min", "median", "nanmedian"})


class Output(NamedTuple):
    """A node's whole value, or one entry of it."""

    node: fx.Node
    entry: int | None


def numbered(module: fx.GraphModule, node: fx.Node, index: int) -> Output:
    """Output `index` of a node, of which a node with a single value has only 0."""
    count = output_count(module, node)
    if count is not None and index >= count:
        raise invalid_index(node.name, index, count)
    several = is_tuple(module, node)
    if several is None:
        taken = [index_taken(module, node, user) for user in node.users]
        is_call = node.op != "placeholder" and op_name(node) != "getitem"
        several = index > 0 or (is_call and bool(taken) and None not in taken)
    return Output(node, index if several else None)


def routes(module: fx.GraphModule, node: fx.Node) -> list[tuple[Any, ...]] | None:
    """The keys that lead to each leaf of a node's value, or None if only running it would tell."""
    owner = attribute(module, node)
    if (example := _example(node)) is not None:
        leaves = pytree.tree_leaves_with_path(example, is_leaf=lambda value: isinstance(value, TensorMetadata))
        return [tuple(next(iter(vars(key).values())) for key in keys) for keys, _ in leaves]
    if isinstance(owner, nn.LSTM):
        return [(0,), (1, 0), (1, 1)]
    several = is_tuple(module, node)
    if several is False:
        return [()]
    count = 2 if several and owner is not None else output_count(module, node)  # torch.nn's modules give pairs
    return None if count is None else [(index,) for index in range(count)]


def is_tuple(module: fx.GraphModule, node: fx.Node) -> bool | None:
    """Whether a node has several outputs, or None if only running it would tell."""
    if (example := _example(node)) is not None:
        return isinstance(example, tuple | list) and not isinstance(example, TensorMetadata)
    owner, name = attribute(module, node), op_name(node)
    if isinstance(owner, torch.Tensor):
        return False
    if type(owner).__module__.startswith("torch.nn."):
        return isinstance(owner, _TUPLE_MODULES) or getattr(owner, "return_indices", False)
    if name in _TUPLE_GIVEN_DIM:
        return isinstance(argument(node, 1, "dim"), int)
    answers = {len(s.returns) > 1 or isinstance(s.returns[0].type, torch.ListType) for s in _returning(node)}
    if name == "where":
        return len(node.args) + len(node.kwargs) == 1
    return answers.pop() if len(answers) == 1 and not node.kwargs.get("as_tuple") else None


def output_count(module: fx.GraphModule, node: fx.Node) -> int | None:
    several = is_tuple(module, node)
    if not several:
        return None if several is None else 1
    if (example := _example(node)) is not None:
        return len(example)
    return max((len(s.returns) for s in _returning(node) if len(s.returns) > 1), default=None)


def index_taken(module: fx.GraphModule, node: fx.Node, user: fx.Node) -> int | None:
    """The output of `node` that `user` picks, as in `top[1]` or `top.indices`; None if it does not."""
    if user.target not in (operator.getitem, getattr) or user.args[0] is not node:
        return None
    key = user.args[1]
    if isinstance(key, str):
        fields = (i for s in _returning(node) for i, field in enumerate(s.returns) if field.name == key)
        return next(fields, None)
    if not isinstance(key, int):
        return None
    if key >= 0:
        return key
    count = output_count(module, node)
    return None if count is None else key + count


@graph_function
def select_output(value: Any, index: int, node_name: str) -> Any:
    outputs = value if isinstance(value, tuple | list) else [value]
    if index >= len(outputs):
        raise invalid_index(node_name, index, len(outputs))
    return outputs[index]


@graph_function
def select_leaf(value: Any, index: int, name: str) -> Any:
    return select_output(pytree.tree_leaves(value), index, name)


def invalid_index(node_name: str, index: int, count: int) -> ValueError:
    return ValueError(f"Invalid output_index {index} for node {node_name}: it must be below {count}")


def _example(node: fx.Node) -> Any:
    return node.meta.get("val", node.meta.get("tensor_meta"))


def _returning(node: fx.Node) -> list[torch.FunctionSchema]:
    return [schema for schema in schemas(node) if schema.returns]
