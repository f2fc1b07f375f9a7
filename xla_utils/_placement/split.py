"""Turning a placed graph into one that runs on several devices."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from xla_utils import _xla
from xla_utils._effects import Effects, storage_of_state
from xla_utils._graph import Traced, attribute, graph_function, retarget
from xla_utils._placement.place import core_of, place_graph, set_device
from xla_utils._rebuilt import copy_weights


def split_by_core(graph_module: Traced, devices: Sequence[str | torch.device]) -> fx.GraphModule:
    """A module that runs each node on `devices[core]`, and copies values wherever cores meet.

    It has its own copy of the weights, under their old names, so build the optimizer from it. Inputs may be
    on any device; each result stays on the device that made it. Unplaced nodes are filled in by
    `place_graph`. Storage cannot span devices, so all nodes that view or write a tensor that is changed in
    place, and all that hold one weight, go to the core of the first of them, whatever their pins.

    Args:
        graph_module: A graph with pins from `place_modules` or `set_device`.
        devices: The device of each core, such as `["xla:0", "xla:1"]`.

    Example:
        >>> import xla_utils as xu
        >>> graph = fx.symbolic_trace(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)))
        >>> split = split_by_core(xu.place_modules(graph, {"0": "xla:0", "1": "xla:1"}), ["xla:0", "xla:1"])
        >>> split(torch.ones(3, 2)).device
        device(type='xla', index=1)
    """
    targets = _parse_devices(devices)
    placed = place_graph(graph_module, len(targets))
    effects = Effects(placed)
    nodes = [node for node in placed.graph.nodes if node.op != "output"]
    for node, leader in _leaders(nodes, effects).items():
        set_device(node, f"xla:{core_of(leader, len(targets))}")
    device_of = {node: targets[core_of(node, len(targets)) or 0] for node in nodes}

    homes = {storage: device_of[node] for node in nodes for storage in effects.state[node]}
    split = copy_weights(placed, lambda tensor: homes[storage_of_state(tensor)])
    _insert_transfers(split, {copy: device_of[node] for node, copy in zip(nodes, split.graph.nodes)})
    split.graph.lint()
    split.recompile()
    return split


def _parse_devices(devices: Sequence[str | torch.device]) -> list[torch.device]:
    if isinstance(devices, str) or not isinstance(devices, Sequence) or not devices:
        raise ValueError(f"devices must list one device per core, like ['xla:0', 'xla:1']; got {devices!r}")
    parsed = []
    for entry in devices:
        try:
            device = torch.device(entry)
        except (RuntimeError, TypeError) as error:
            raise ValueError(f"{entry!r} is not a device; write it like 'xla:1'") from error
        if device.type == "xla" and device.index is None:
            device = _xla.default_device()
        if device.type == "xla" and device.index >= (count := _xla.device_count()):
            raise ValueError(f"there is no device {device}: this process has xla:0 to xla:{count - 1}")
        parsed.append(device)
    return parsed


def _leaders(nodes: list[fx.Node], effects: Effects) -> dict[fx.Node, fx.Node]:
    """For each node, the first node of the group that must share a device with it."""
    parent = {node: node for node in nodes}

    def find(node: fx.Node) -> fx.Node:
        while parent[node] is not node:
            parent[node] = parent[parent[node]]
            node = parent[node]
        return node

    first: dict[Hashable, fx.Node] = {}
    for node in nodes:
        mutable = {storage for storage in effects.result[node] if effects.writers([storage])}
        for storage in mutable | effects.writes[node] | effects.state[node]:
            roots = find(first.setdefault(storage, node)), find(node)
            # torch.export leaves an unused node for the second name of a tied weight; it should not lead.
            earlier, later = sorted(roots, key=lambda root: (not root.users, effects.position[root]))
            parent[later] = earlier
    return {node: find(node) for node in nodes}


def _insert_transfers(module: fx.GraphModule, device_of: dict[fx.Node, torch.device]) -> None:
    graph, effects = module.graph, Effects(module)
    inputs = graph.find_nodes(op="placeholder")
    start = inputs[-1].next if inputs else next(iter(graph.nodes))
    if xla_devices := sorted({str(device) for device in device_of.values() if device.type == "xla"}):
        with graph.inserting_before(start):
            graph.call_function(flush_devices, (inputs[0] if inputs else None, xla_devices))

    # A copy serves later readers on its device, until its source is written to.
    copies: dict[tuple[fx.Node, torch.device], fx.Node] = {}

    def value_on(source: fx.Node, device: torch.device) -> fx.Node:
        if source.op == "placeholder" and device != device_of[source] and effects.writers([source]):
            return copy_of(source, value_on(source, device_of[source]), device)
        if source.op != "placeholder" and device == device_of[source]:
            return source
        return copy_of(source, source, device)

    def copy_of(source: fx.Node, current: fx.Node, device: torch.device) -> fx.Node:
        if (source, device) not in copies:
            copies[source, device] = graph.call_function(transfer, (current, device))
        return copies[source, device]

    for node in effects.position:
        with graph.inserting_before(node):
            if node.op == "output":
                for source in filter(lambda source: effects.writers([source]), inputs):
                    moved = value_on(source, device_of[source])
                    graph.call_function(write_back, (source, moved))
                    node.replace_input_with(source, moved)
                continue
            _retarget_with_subgraphs(module, node, device_of[node])
            for source in node.all_input_nodes:
                node.replace_input_with(source, value_on(source, device_of[node]))
        for source, device in list(copies) if effects.writes[node] else ():
            if device != device_of[source] and effects.result[source] & effects.writes[node]:
                del copies[source, device]


def _retarget_with_subgraphs(module: fx.GraphModule, node: fx.Node, device: torch.device) -> None:
    retarget(node, device)
    for source in (node, *node.all_input_nodes):
        if isinstance(body := attribute(module, source), fx.GraphModule):
            for inner in body.graph.nodes:
                _retarget_with_subgraphs(body, inner, device)
            body.recompile()


@graph_function
def transfer(value: Any, device: torch.device) -> Any:
    """Move the tensors in a value. A device, such as the result of `x.device`, moves too."""
    if isinstance(value, torch.device):
        return device
    if isinstance(value, torch.Size):
        return value
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), value)


@graph_function
def write_back(original: Any, moved: Any) -> None:
    """Let the caller see what the graph did in place to the copy of an input."""
    for target, source in zip(pytree.tree_leaves(original), pytree.tree_leaves(moved)):
        if target is not source:
            target.detach().copy_(source.detach().to(target.device))


@graph_function
def flush_devices(first_input: Any, devices: list[str]) -> None:
    """Run the last step's pending updates on the devices that `torch_xla.sync()` does not reach.

    Without this their graphs would grow, and compile again, with every step. `first_input` only keeps the
    call in the graph if that is traced again.
    """
    for device in map(torch.device, devices):
        if device != _xla.default_device():
            _xla.flush(device)
