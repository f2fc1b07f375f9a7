"""Which storage each node of a graph reads and writes.

A graph's edges show where values come from, but not that `y.view(-1).add_(1)` changes `y`. This analysis
needs no example inputs, so it errs towards sharing: a result that may be a view counts as one.
"""

import operator
from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping

import torch
from torch import fx, nn

from xla_utils._graph import argument, attribute, nodes_in, op_name, schemas, state_of

# A storage is known by the node that made it, or, for a weight or buffer, by an int.
Storages = frozenset[Hashable]

_IN_PLACE_OPERATORS = frozenset(
    {"setitem", "iadd", "isub", "imul", "itruediv", "ifloordiv", "imod", "ipow", "iand", "ior", "ixor"}
    | {"ilshift", "irshift"}
)
_PURE_OPERATORS = frozenset({"truediv", "floordiv", "mod", "and_", "or_", "not_", "invert", "len"})
_METADATA = frozenset({"shape", "dtype", "device", "ndim", "size", "dim", "numel"})
# These can return their argument, or a view of it, although their schemas do not say so.
_UNDECLARED_VIEWS = frozenset(
    {"dropout", "alpha_dropout", "feature_dropout", "feature_alpha_dropout", "type_as", "einsum", "data"}
    | {"atleast_1d", "atleast_2d", "atleast_3d", "broadcast_tensors", "meshgrid", "cartesian_prod"}
    | {"conj_physical", "sum_to_size", "to_dense", "_unsafe_view", "unsafe_chunk", "unsafe_split"}
    | {"_add_batch_dim", "_remove_batch_dim"}
)
_VIEW_MODULES = (nn.Identity, nn.Flatten, nn.Unflatten, nn.modules.dropout._DropoutNd)
_NORMS = frozenset({"batch_norm", "native_batch_norm", "instance_norm"})


class Effects:
    """The reads and writes of every node.

    `detached` gives some results a storage of their own, as if they came from outside the graph.

    Attributes:
        position: Each node's place in the graph.
        result: The storages that a node's value may point into.
        state: The weights and buffers that a node names, itself or through its submodule.
        reads, writes: The storages that a node may read, and may change.
    """

    def __init__(self, module: fx.GraphModule, detached: Mapping[fx.Node, Hashable] | None = None) -> None:
        self.position = {node: index for index, node in enumerate(module.graph.nodes)}
        self.result: dict[fx.Node, Storages] = {}
        self.state: dict[fx.Node, Storages] = {}
        self.reads: dict[fx.Node, Storages] = {}
        self.writes: dict[fx.Node, Storages] = {}
        self._writers: dict[Hashable, list[fx.Node]] = defaultdict(list)
        for node in module.graph.nodes:
            owner = attribute(module, node)
            self.state[node] = state = frozenset(map(storage_of_state, state_of(owner)))
            written = _written_inputs(module, node)
            self.reads[node] = self._storages(node.all_input_nodes) | state
            self.writes[node] = self._storages(written) | _written_state(node, owner)
            for storage in self.writes[node]:
                self._writers[storage].append(node)
            if detached and node in detached:
                self.result[node] = frozenset([detached[node]])
            elif node.op == "get_attr":
                self.result[node] = state
            else:
                self.result[node] = self._storages(_viewed_inputs(node, owner, written)) | {node}

    def writers(self, storages: Iterable[Hashable]) -> list[fx.Node]:
        """The nodes that may write to any of `storages`, in graph order."""
        found = {writer for storage in storages for writer in self._writers.get(storage, ())}
        return sorted(found, key=self.position.__getitem__)

    def writers_before(self, node: fx.Node, storages: Iterable[Hashable]) -> list[fx.Node]:
        return [w for w in self.writers(storages) if self.position[w] < self.position[node]]

    def writers_after(self, node: fx.Node, storages: Iterable[Hashable]) -> list[fx.Node]:
        return [w for w in self.writers(storages) if self.position[w] > self.position[node]]

    def _storages(self, nodes: Iterable[fx.Node]) -> Storages:
        return frozenset().union(*(self.result.get(node, ()) for node in nodes))


def storage_of_state(tensor: torch.Tensor) -> int:
    return id(tensor if tensor._base is None else tensor._base)


def is_state(storage: Hashable) -> bool:
    """Whether a storage is a weight or buffer, and so outlives a call."""
    return isinstance(storage, int)


def _written_inputs(module: fx.GraphModule, node: fx.Node) -> list[fx.Node]:
    name, owner = op_name(node), attribute(module, node)
    if name in _NORMS:
        return _written_statistics(node)
    if isinstance(node.target, torch._ops.OpOverload):
        formals = node.target._schema.arguments
        written = [(i, a.name) for i, a in enumerate(formals) if a.alias_info and a.alias_info.is_write]
        return nodes_in([argument(node, *where) for where in written])
    if node.op == "call_module" and isinstance(owner, fx.GraphModule):
        return _written_by_subgraph(owner, node.args)
    if isinstance(node.target, torch._ops.HigherOrderOperator):  # a no_grad or autocast region
        for index, value in enumerate(node.args):
            if isinstance(value, fx.Node) and isinstance(body := attribute(module, value), fx.GraphModule):
                return _written_by_subgraph(body, node.args[index + 1 :])
    if node.kwargs.get("out") is not None:
        return nodes_in(node.kwargs["out"])
    in_place = (
        (name.endswith("_") and not name.endswith("__") and name not in _PURE_OPERATORS)
        or name.strip("_") in _IN_PLACE_OPERATORS
        or node.kwargs.get("inplace")
        or (node.op == "call_module" and getattr(owner, "inplace", False))
    )
    return _first_input(node) if in_place else []


def _written_statistics(node: fx.Node) -> list[fx.Node]:
    """The running statistics that a normalisation updates; its schema omits them."""
    functional = getattr(node.target, "__module__", "") == "torch.nn.functional"
    if not argument(node, 5, "use_input_stats", node.kwargs.get("training")):
        return []
    first = 1 if functional else 3
    return nodes_in([argument(node, first, "running_mean"), argument(node, first + 1, "running_var")])


def _written_by_subgraph(body: fx.GraphModule, operands: tuple[fx.node.Argument, ...]) -> list[fx.Node]:
    effects = Effects(body)
    formals = body.graph.find_nodes(op="placeholder")
    return nodes_in([operand for formal, operand in zip(formals, operands) if effects.writers([formal])])


def _written_state(node: fx.Node, owner: object) -> Storages:
    """A module in training mode may update its buffers, as batch norm does."""
    if node.op != "call_module" or not isinstance(owner, nn.Module):
        return frozenset()
    training = (part for part in owner.modules() if part.training)
    return frozenset(storage_of_state(b) for part in training for b in part.buffers(recurse=False))


def _viewed_inputs(node: fx.Node, owner: object, written: list[fx.Node]) -> list[fx.Node]:
    """The inputs whose storage the result may share."""
    name = op_name(node)
    if node.op == "call_module":
        is_stock = type(owner).__module__.startswith("torch.nn.")
        return written if is_stock and not isinstance(owner, _VIEW_MODULES) else node.all_input_nodes
    if node.target is getattr:
        return [] if node.args[1] in _METADATA else _first_input(node)
    if node.target is operator.getitem:
        return _first_input(node)
    if name in _METADATA or name in _PURE_OPERATORS or name in _NORMS:
        return []
    known = schemas(node)
    if not known or name in _UNDECLARED_VIEWS:
        return node.all_input_nodes
    # The annotation of a returned list sits on its elements, so look at the argument too.
    is_view = any(value.alias_info for schema in known for value in (*schema.arguments, *schema.returns))
    return written or (_first_input(node) if is_view else [])


def _first_input(node: fx.Node) -> list[fx.Node]:
    return nodes_in(node.args[0]) if node.args else node.all_input_nodes[:1]
