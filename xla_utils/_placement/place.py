"""Device annotations, and the rule that spreads them."""

import re

import torch
from torch import fx

from xla_utils._graph import Traced, annotate, annotation, as_graph_module, copy_graph

_NAME = r"[A-Za-z][A-Za-z0-9_]*"
_ID = r"(?:[0-9]{1,9}|\*)"
_TENSORFLOW_FIELD = re.compile(
    rf"job:(?:{_NAME}|\*)|(?:replica|task):{_ID}|(?i:cpu|gpu):{_ID}"
    rf"|device:(?P<type>{_NAME}|\*)(?::(?P<id>{_ID}))?"
)
_TORCH_DEVICE = re.compile(r"(?P<type>xla|cpu|cuda|mps|xpu|meta)(?::(?P<id>[0-9]{1,9}))?")


def set_device(node: fx.Node, device: str | torch.device | None) -> None:
    """Pin `node` to a device such as "xla:2" or "/device:TPU_REPLICATED_CORE:2"; None unpins it.

    The text is parsed, and refused if malformed, when the placement is read.
    """
    if not isinstance(node, fx.Node):
        raise TypeError(f"expected a torch.fx.Node, got {node!r}; take one from graph_module.graph.nodes")
    if not isinstance(device, str | torch.device | None):
        raise TypeError(f"device must be a string such as 'xla:2', got {device!r}")
    annotate(node, "device", "" if device is None else str(device))


def core_of(node: fx.Node, num_cores: int) -> int | None:
    """The core that `node` is on, or None if it has no device or its device names no core."""
    _check_num_cores(num_cores)
    core = _parse_core(node)
    if core is not None and core >= num_cores:
        raise ValueError(f"Invalid replicated core id {core} on node {node.name}: there are {num_cores} cores")
    return core


def place_from_neighbors(node: fx.Node, out_edges: bool = False) -> None:
    """Give `node` the device of its input on the lowest core, or of its consumer if `out_edges`.

    This replaces an earlier placement. If no neighbour has a core, nothing changes.
    """
    neighbors = node.users if out_edges else node.all_input_nodes
    cores = {neighbor: core for neighbor in neighbors if (core := _parse_core(neighbor)) is not None}
    if cores:
        set_device(node, annotation(min(cores, key=cores.__getitem__), "device"))


def place_graph(graph_module: Traced, num_cores: int) -> fx.GraphModule:
    """A copy in which every node has a core, and pinned nodes have kept theirs.

    Cores spread forwards from inputs, then backwards from consumers, until neither places another node.
    Whatever is connected to no pin goes on core 0. The copy shares its weights with `graph_module`.
    """
    _check_num_cores(num_cores)
    placed = copy_graph(as_graph_module(graph_module))
    free = [n for n in placed.graph.nodes if n.op != "output" and core_of(n, num_cores) is None]
    count = None
    while count != len(free):
        count = len(free)
        for out_edges in (False, True):
            for node in reversed(free) if out_edges else free:
                place_from_neighbors(node, out_edges)
            free = [node for node in free if _parse_core(node) is None]
    for node in free:
        set_device(node, "xla:0")
    return placed


def _parse_core(node: fx.Node) -> int | None:
    device = annotation(node, "device", "")
    if match := _TORCH_DEVICE.fullmatch(device):
        return int(match["id"]) if match["type"] == "xla" and match["id"] else None
    core = None
    for field in filter(None, device.split("/")):
        if not (match := _TENSORFLOW_FIELD.fullmatch(field)):
            raise ValueError(
                f"Malformed assigned device {device!r} on node {node.name}; "
                "write it like 'xla:2' or '/device:TPU_REPLICATED_CORE:2'"
            )
        if "REPLICATED_CORE" in (match["type"] or "") and match["id"] not in (None, "*"):
            core = int(match["id"])
    return core


def _check_num_cores(num_cores: int) -> None:
    if isinstance(num_cores, bool) or not hasattr(num_cores, "__index__") or num_cores < 1:
        raise ValueError(f"num_cores must be a positive integer, got {num_cores!r}")
