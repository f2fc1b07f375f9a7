"""What the name in a feed or fetch means: a node, the model's own results, or the results of a module."""

import functools
import operator
import warnings
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils import _pytree as pytree

from xla_utils._effects import Effects
from xla_utils._graph import Traced, as_graph_module
from xla_utils._paths import ModulePaths
from xla_utils._prune import outputs
from xla_utils._prune.config import Config, Feed, Fetch
from xla_utils._prune.outputs import Output
from xla_utils._prune.results import inferred_results, is_its_input, may_return_several, recorded_results
from xla_utils._rebuilt import copy_graph

MODEL_RESULTS = "output"


class Leaf(NamedTuple):
    """One of the flattened results of a module or of the model."""

    node: fx.Node
    route: tuple[Any, ...] | None  # the keys that lead to it in the node's value; None if only running would tell
    last_write: fx.Node | None  # the node that changes it last before it is returned


class Names:
    """A config resolved against a graph.

    Attributes:
        module: The graph; with paths, a copy that has gained a node for each result that lacked one.
        feeds, fetches: What each entry of the config refers to.
    """

    def __init__(self, traced: Traced, config: Config) -> None:
        self._traced, self.module = traced, as_graph_module(traced)
        entries: list[Feed | Fetch] = [*config.feeds, *config.fetches]
        if not _nodes(self.module).keys() >= {entry.node_name for entry in entries}:
            self.module = copy_graph(self.module)
        self._nodes, self._paths = _nodes(self.module), ModulePaths(self.module)
        self._added: dict[tuple[Any, ...], fx.Node] = {}
        # Every name is looked up before the first node is added.
        meanings = [self._meaning(entry) for entry in entries]
        found = [self._output(m, entry) if isinstance(m, Leaf) else m for m, entry in zip(meanings, entries)]
        self.feeds, self.fetches = found[: len(config.feeds)], found[len(config.feeds) :]

    @functools.cached_property
    def _effects(self) -> Effects:
        return Effects(self.module)

    def _meaning(self, entry: Feed | Fetch) -> Output | Leaf:
        name, index = entry.node_name, int(entry.output_index)
        if name in self._nodes:
            output = outputs.numbered(self.module, self._nodes[name], index)
            route = () if output.entry is None else (output.entry,)
            self._warn_of_other_meanings(entry, f"the node {name}", Leaf(output.node, route, None))
            return output
        if name == MODEL_RESULTS:
            leaf = self._model_result(index)
            self._warn_of_other_meanings(entry, "the model's result", leaf)
            return leaf
        self._paths.require_visible(name)
        if not self._paths.calls(name) and recorded_results(self._traced, name) is None:
            if isinstance(entry, Feed):
                raise ValueError(f"Can't find feed node {name}{_suggestion(self.module, name)}")
            raise missing_node(self.module, name, "a fetch")
        leaf, guessed = self._module_result(name, index)
        if doubt := self._doubt(entry, leaf, guessed):
            warnings.warn(doubt, stacklevel=5)
        return leaf

    def _doubt(self, entry: Feed | Fetch, leaf: Leaf, guessed: list[fx.Node]) -> str | None:
        """Why a result that was read from the edges may not be what the entry means."""
        name, node = entry.node_name, leaf.node
        choice = (
            f"output_index {entry.output_index} is taken to be {node.name}. Name a node instead, or pass the program "
            f"from torch.export.export(..., preserve_module_call_signature=[{name!r}])"
        )
        if len(guessed) > 1:
            results = ", ".join(result.name for result in guessed)
            return f"the graph does not record the order in which module {name} returned {results}; {choice}"
        if guessed and may_return_several(self._paths.class_of(name)):
            return f"the graph does not record the order of module {name}'s results, and shows only one; {choice}"
        if isinstance(entry, Feed) and self._hands_back_input(name, node):
            return f"module {name} returns its own input, so the feed replaces that too for every later reader"
        return None

    def _hands_back_input(self, path: str, node: fx.Node) -> bool:
        inside = [other for call in self._paths.calls(path) for other in call]
        return is_its_input(node) and node.all_input_nodes[0] not in inside and len(node.users) > 1

    def _warn_of_other_meanings(self, entry: Feed | Fetch, chosen: str, leaf: Leaf) -> None:
        name, index = entry.node_name, int(entry.output_index)
        others = {"the model's result": lambda: self._model_result(index)} if name == MODEL_RESULTS else {}
        if self._paths.calls(name):
            others[f"the result of module {name}"] = lambda: self._module_result(name, index)[0]
        for meaning, find in others.items():
            try:
                other = find()
            except ValueError:
                where = ""
            else:
                if self._is_same(leaf, other):
                    continue
                where = f" (node {other.node.name})"
            warnings.warn(
                f"{name!r} is taken to mean {chosen}, which is not {meaning}{where}; for that, give its node's name",
                stacklevel=6,
            )

    def _is_same(self, leaf: Leaf, other: Leaf) -> bool:
        if leaf.route and other.node in _picks(self.module, leaf.node, leaf.route[0]):
            return True
        return leaf.node is other.node and other.route in (None, leaf.route) and leaf.last_write is other.last_write

    def _model_result(self, index: int) -> Leaf:
        returned = pytree.tree_leaves(self.module.graph.output_node().args)
        return self._leaf(MODEL_RESULTS, returned, index, list(self.module.graph.nodes))

    def _module_result(self, path: str, index: int) -> tuple[Leaf, list[fx.Node]]:
        """The result, and the nodes whose order had to be guessed."""
        calls = self._paths.calls(path)
        if len(calls) > 1:
            ends = [node.name for call in calls for node in inferred_results(call, self._effects)]
            raise ValueError(f"module {path} ran {len(calls)} times; name one of its results: {', '.join(ends)}")
        call = calls[0] if calls else []
        if (recorded := recorded_results(self._traced, path)) is not None:
            return self._leaf(path, [self._nodes.get(name or "") for name in recorded], index, call), []
        inferred = inferred_results(call, self._effects)
        return self._leaf(path, inferred, index, call), inferred

    def _leaf(self, name: str, values: list[Any], index: int, call: list[fx.Node]) -> Leaf:
        leaves: list[tuple[Any, tuple[Any, ...] | None]] = []
        for value in values:
            routes = outputs.routes(self.module, value) if isinstance(value, fx.Node) else [()]
            if routes is None and len(values) == 1:
                leaves, index = [(value, None)], 0
                break
            if routes is None and outputs.is_tuple(self.module, value) and index >= len(leaves):
                raise ValueError(f"only running the graph would count the results of {value.name}; name that node")
            leaves += [(value, route) for route in routes or [()]]
        if index >= len(leaves):
            raise outputs.invalid_index(name, index, len(leaves))
        node, route = leaves[index]
        if not isinstance(node, fx.Node):
            raise ValueError(f"result {index} of {name} is a constant, which no node computes; choose another")
        writes = [w for w in self._effects.writers_after(node, self._effects.result[node]) if w in call]
        return Leaf(node, route, writes[-1] if writes else None)

    def _output(self, leaf: Leaf, entry: Feed | Fetch) -> Output:
        """Where a leaf is in the graph, which gains a node for it if it has none."""
        node, route, index = leaf.node, leaf.route, int(entry.output_index)
        if route is None and isinstance(entry, Feed):
            if keyed := [user.name for user in node.users if _has_text_key(user)]:
                raise ValueError(f"{entry.node_name} returns a dict; feed one of its entries: {', '.join(keyed)}")
            if outputs.numbered(self.module, node, index).entry is not None:
                return Output(node, index)
        elif route is None:
            node = self._after_writes(node, leaf.last_write)
            return Output(self._add(node, outputs.select_leaf, node, index, entry.node_name), None)
        elif len(route) == 1 and isinstance(route[0], int) and leaf.last_write is None:
            return Output(node, route[0])
        for key in route or ():
            node = self._pick(node, key, entry)
        return Output(self._after_writes(node, leaf.last_write), None)

    def _pick(self, node: fx.Node, key: Any, entry: Feed | Fetch) -> fx.Node:
        """One node for `node[key]`, in place of all that the graph has."""
        whole = [u for u in node.users if u.op != "output" and u.target not in (operator.getitem, getattr)]
        if whole and isinstance(entry, Feed):
            raise ValueError(
                f"cannot feed output {entry.output_index} of {entry.node_name}: {whole[0].name} reads several of "
                f"its outputs at once; feed {whole[0].name} instead"
            )
        pick = self._add(node, operator.getitem, node, key)
        for other in _picks(self.module, node, key):
            if other is not pick:
                other.replace_all_uses_with(pick)
        return pick

    def _after_writes(self, node: fx.Node, last_write: fx.Node | None) -> fx.Node:
        """A node for the value that `node` has once `last_write` has changed it in place."""
        if last_write is None:
            return node
        alias, position = self._add(last_write, torch.ops.aten.alias.default, node), self._effects.position
        alias.meta.update({key: value for key, value in node.meta.items() if key in ("val", "tensor_meta")})
        node.replace_all_uses_with(alias, lambda user: position.get(user, -1) > position[last_write])
        return alias

    def _add(self, after: fx.Node, function: Any, *args: Any) -> fx.Node:
        if (after, function, args) not in self._added:
            with self.module.graph.inserting_after(after):
                self._added[after, function, args] = self.module.graph.call_function(function, args)
        return self._added[after, function, args]


def missing_node(module: fx.GraphModule, name: str, user: str) -> ValueError:
    return ValueError(f"node {name} needed by {user} is not in the graph{_suggestion(module, str(name))}")


def _suggestion(module: fx.GraphModule, name: str) -> str:
    paths = ModulePaths(module)
    reason = " (the module was not called, or computed nothing)" if name in paths.known else ""
    return reason + paths.suggestion(name, [*_nodes(module), MODEL_RESULTS])


def _nodes(module: fx.GraphModule) -> dict[str, fx.Node]:
    return {node.name: node for node in module.graph.nodes if node.op != "output"}


def _picks(module: fx.GraphModule, node: fx.Node, key: Any) -> list[fx.Node]:
    takers = [user for user in node.users if user.target in (operator.getitem, getattr)]
    return [user for user in takers if key in (user.args[1], outputs.index_taken(module, node, user))]


def _has_text_key(node: fx.Node) -> bool:
    return node.target is operator.getitem and isinstance(node.args[1], str)
