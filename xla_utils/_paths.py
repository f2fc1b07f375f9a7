"""Which module each node came from. Both tracers record the calls that were open in `meta["nn_module_stack"]`."""

import difflib
import sys
from collections.abc import Iterable, Iterator

import torch
from torch import fx

from xla_utils._graph import all_nodes, attribute, op_name

# The open calls, outermost first: a key that differs for each call of a module, and the module's path.
Stack = dict[str, str]


class ModulePaths:
    """The modules of a graph, by the paths that `named_modules()` gave them in the model.

    Attributes:
        known: Every path with a node or a weight under it, containers such as a `ModuleList` included.
    """

    def __init__(self, module: fx.GraphModule) -> None:
        self._module = module
        self._stacks: dict[fx.Node, Stack] = {}
        self._hidden: dict[str, fx.Node] = {}  # the paths that share a block with others, and that block
        for node in module.graph.nodes:
            self._stacks[node] = self._stack_of(node)
        self.known = {path for node in module.graph.nodes for path in self.owners(node) if path}

    def owners(self, node: fx.Node) -> Iterator[str]:
        """The paths that a node belongs to, innermost first. The last is "", the model itself."""
        paths = list(self._stacks[node].values())
        if node.op == "get_attr" and isinstance(attribute(self._module, node), torch.Tensor):
            paths.append(str(node.target).rpartition(".")[0])
        for path in reversed(paths):
            yield from _with_parents(path)
        yield ""

    def calls(self, path: str) -> list[list[fx.Node]]:
        """The nodes of each call of a module."""
        calls: dict[str, list[fx.Node]] = {}
        for node, stack in self._stacks.items():
            for key in (key for key, called in stack.items() if called == path):
                calls.setdefault(key, []).append(node)
        return list(calls.values())

    def class_of(self, path: str) -> type | None:
        """The class of a module that was traced through. torch.export records its name, which is never imported."""
        for node in self._module.graph.nodes:
            for called, cls in (node.meta.get("nn_module_stack") or {}).values():
                if called == path and not (node.op == "call_module" and node.target == path):
                    if isinstance(cls, str):
                        package, _, name = cls.rpartition(".")
                        cls = getattr(sys.modules.get(package), "__dict__", {}).get(name)
                    return cls if isinstance(cls, type) else None
        return None

    def require_visible(self, path: str) -> None:
        """Refuse a module that ran, but is only a part of one node."""
        if path in self._hidden:
            raise ValueError(
                f"module {path} is inside {self._hidden[path].name}, a block such as no_grad or autocast that the "
                "graph holds as one node; name a module around the block, or export the model without the block"
            )
        for node in self._module.graph.find_nodes(op="call_module"):
            leaf, inner = str(node.target), path.removeprefix(f"{node.target}.")
            if inner != path and inner in dict(attribute(self._module, node).named_modules()):
                raise ValueError(
                    f"module {path} is inside {leaf}, which the graph holds as one node; "
                    f"name {leaf}, or capture the model with torch.export.export"
                )

    def suggestion(self, name: str, other_names: Iterable[str] = ()) -> str:
        """The end of a message about a name that was not found."""
        names = sorted({*self.known, *other_names} - {name})
        close = [other for other in names if other.endswith(f".{name}") or other.rpartition(".")[0] == name][:3]
        close = close or difflib.get_close_matches(name[:200], names)
        return f"; did you mean {', '.join(close)}?" if close else "; print(graph_module.graph) lists its nodes"

    def _stack_of(self, node: fx.Node) -> Stack:
        if node.op in ("placeholder", "output") or node.target == "_guards_fn":
            return {}
        if op_name(node) == "getitem" and (source := node.all_input_nodes[0]) in self._stacks and _is_block(source):
            return self._stacks[source]
        if node.op == "call_module" and not _recorded(node):  # pickling and hand-made graphs record nothing
            return {node.name: str(node.target)}
        if not _is_block(node):
            return _recorded(node)
        # torch.export labels a block like one of its nodes, but it belongs to the calls around all of them.
        bodies = [attribute(self._module, source) for source in node.all_input_nodes]
        inner = [n for body in bodies if isinstance(body, fx.GraphModule) for n in all_nodes(body)]
        stacks = [_recorded(n) for n in inner if n.op == "call_function" and _recorded(n)] or [_recorded(node)]
        shared = {key: path for key, path in stacks[0].items() if all(key in stack for stack in stacks)}
        self._hidden.update({path: node for stack in stacks for key, path in stack.items() if key not in shared})
        return shared


def _recorded(node: fx.Node) -> Stack:
    return {key: path for key, (path, _) in (node.meta.get("nn_module_stack") or {}).items() if path}


def _is_block(node: fx.Node) -> bool:
    return isinstance(node.target, torch._ops.HigherOrderOperator)


def _with_parents(path: str) -> Iterator[str]:
    while path:
        yield path
        path = path.rpartition(".")[0]
