"""Device annotations, and the rule that spreads them."""

import re
from collections.abc import Mapping

import torch
from torch import fx

from xla_utils._graph import Traced, annotate, annotation, as_graph_module
from xla_utils._paths import ModulePaths
from xla_utils._rebuilt import copy_graph

_NAME = r"[A-Za-z][A-Za-z0-9_]*"
_ID = r"(?:[0-9]{1,9}|\*)"
_TENSORFLOW_FIELD = re.compile(
    rf"job:(?:{_NAME}|\*)|(?:replica|task):{_ID}|(?i:cpu|gpu):{_ID}"
    rf"|device:(?P<type>{_NAME}|\*)(?::(?P<id>{_ID}))?"
)
_TORCH_DEVICE = re.compile(r"(?P<type>xla|cpu|cuda|mps|xpu|meta)(?::(?P<id>[0-9]{1,9}))?")


def set_device(node: fx.Node, device: str | torch.device | None) -> None:
    """Pin one node to a device.

    Args:
        node: A node of a graph, which is changed.
        device: Such as "xla:2" or "/device:TPU_REPLICATED_CORE:2"; None unpins the node. The text is parsed, and
            refused if malformed, when the placement is read.

    Example:
        >>> x, sin, _ = fx.symbolic_trace(lambda x: x.sin()).graph.nodes
        >>> set_device(sin, "xla:1")
        >>> core_of(sin, 2)
        1
    """
    if not isinstance(node, fx.Node):
        raise TypeError(f"expected a torch.fx.Node, got {node!r}; take one from graph_module.graph.nodes")
    if not isinstance(device, str | torch.device | None):
        raise TypeError(f"device must be a string such as 'xla:2', got {device!r}")
    annotate(node, "device", "" if device is None else str(device))


def core_of(node: fx.Node, num_cores: int) -> int | None:
    """The core that `node` is on, or None if it has no device or its device names no core.

    Args:
        node: A node of a graph.
        num_cores: How many cores there are. A core beyond them, or a malformed device, is a `ValueError`.

    Example:
        >>> x, sin, _ = fx.symbolic_trace(lambda x: x.sin()).graph.nodes
        >>> set_device(sin, "/device:TPU_REPLICATED_CORE:3")
        >>> core_of(x, 4), core_of(sin, 4)
        (None, 3)
    """
    _check_num_cores(num_cores)
    core = _parse_core(node)
    if core is not None and core >= num_cores:
        raise ValueError(f"Invalid replicated core id {core} on node {node.name}: there are {num_cores} cores")
    return core


def place_from_neighbors(node: fx.Node, out_edges: bool = False) -> None:
    """Give `node` the device of its input on the lowest core, or of its consumer if `out_edges`.

    This replaces an earlier placement. If no neighbour has a core, nothing changes.

    Args:
        node: A node of a graph, which is changed.
        out_edges: Whether to look at the node's consumers instead of its inputs.

    Example:
        >>> x, sin, _ = fx.symbolic_trace(lambda x: x.sin()).graph.nodes
        >>> set_device(x, "xla:1")
        >>> place_from_neighbors(sin)
        >>> core_of(sin, 2)
        1
    """
    neighbors = node.users if out_edges else node.all_input_nodes
    cores = {neighbor: core for neighbor in neighbors if (core := _parse_core(neighbor)) is not None}
    if cores:
        set_device(node, annotation(min(cores, key=cores.__getitem__), "device"))


def place_modules(graph_module: Traced, devices: Mapping[str, str | torch.device]) -> fx.GraphModule:
    """A copy in which the nodes and weights of whole modules are pinned. It shares its weights with the original.

    Args:
        graph_module: A graph from `torch.fx.symbolic_trace` or `torch.export.export`.
        devices: A core, such as "xla:1", for each module path, as `named_modules()` spells it. The innermost
            path wins, and "" is the whole model. Other nodes keep the pins that they had.

    Example:
        >>> graph = fx.symbolic_trace(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1)))
        >>> placed = place_modules(graph, {"0": "xla:0", "1": "xla:1"})
        >>> [core_of(node, 2) for node in placed.graph.find_nodes(op="call_module")]
        [0, 1]
    """
    if not isinstance(devices, Mapping) or not all(isinstance(path, str) for path in devices):
        raise TypeError(f"devices must map module paths to devices, like {{'encoder': 'xla:0'}}; got {devices!r}")
    placed = copy_graph(as_graph_module(graph_module))
    paths = ModulePaths(placed)
    for path, device in devices.items():
        paths.require_visible(path)
        if path and path not in paths.known:
            raise ValueError(f"module {path} is not in the graph{paths.suggestion(path)}")
        if not isinstance(device, str | torch.device) or _core_in(str(device), f"module {path!r}") is None:
            raise ValueError(
                f"the device of module {path!r}, {device!r}, names no core; write it like 'xla:1', where 1 is a "
                "position among the devices that split_by_core is given"
            )
    for node in placed.graph.nodes:
        owner = next((path for path in paths.owners(node) if path in devices), None)
        if owner is not None and node.op != "output":
            set_device(node, devices[owner])
    return placed


def place_graph(graph_module: Traced, num_cores: int) -> fx.GraphModule:
    """A copy in which every node has a core, and pinned nodes have kept theirs.

    Cores spread forwards from inputs, then backwards from consumers, until neither places another node.
    Whatever is connected to no pin goes on core 0. The copy shares its weights with `graph_module`.

    Args:
        graph_module: A graph with pins from `place_modules` or `set_device`.
        num_cores: How many cores there are.

    Example:
        >>> graph = fx.symbolic_trace(torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.ReLU()))
        >>> placed = place_graph(place_modules(graph, {"0": "xla:1"}), 2)
        >>> [core_of(node, 2) for node in placed.graph.nodes if node.op != "output"]
        [1, 1, 1]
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
    return _core_in(annotation(node, "device", ""), f"node {node.name}")


def _core_in(device: str, subject: str) -> int | None:
    if match := _TORCH_DEVICE.fullmatch(device):
        return int(match["id"]) if match["type"] == "xla" and match["id"] else None
    core = None
    for field in filter(None, device.split("/")):
        if not (match := _TENSORFLOW_FIELD.fullmatch(field)):
            raise ValueError(
                f"Malformed assigned device {device!r} on {subject}; "
                "write it like 'xla:2' or '/device:TPU_REPLICATED_CORE:2'"
            )
        if "REPLICATED_CORE" in (match["type"] or "") and match["id"] not in (None, "*"):
            core = int(match["id"])
    return core


def _check_num_cores(num_cores: int) -> None:
    if isinstance(num_cores, bool) or not hasattr(num_cores, "__index__") or num_cores < 1:
        raise ValueError(f"num_cores must be a positive integer, got {num_cores!r}")
