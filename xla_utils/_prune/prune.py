"""Building the graph that a cut describes."""

import operator

import torch
from torch import fx

from xla_utils._fixed_sizes import mark_fixed_sizes
from xla_utils._graph import Traced, annotate, annotation, control_inputs, graph_function
from xla_utils._prune import outputs
from xla_utils._prune.config import Config, Feed, validate_config
from xla_utils._prune.cut import Cut
from xla_utils._prune.names import Names
from xla_utils._prune.outputs import Output
from xla_utils._rebuilt import Rebuilt

_SIZE = torch.ops.aten.sym_size.int


def prune(graph_module: Traced, config: Config) -> fx.GraphModule:
    """Keep only what computes the fetches from the feeds.

    The result takes the feeds, then the original inputs that it still needs, and returns a tuple of the
    fetches. It shares the weights that it uses with `graph_module`, and never writes to a feed.

    Besides data inputs, a node keeps the earlier writes to any storage that it reads, and the nodes named in
    its `meta["custom"]["control_inputs"]`. An assert stays unless it needs a further input or parameter.

    Args:
        graph_module: A graph from `torch.fx.symbolic_trace` or `torch.export.export`.
        config: The feeds and fetches.

    Example:
        >>> import xla_utils as xu
        >>> model = torch.nn.Sequential(torch.nn.Embedding(100, 4), torch.nn.Linear(4, 1))
        >>> head = prune(fx.symbolic_trace(model), xu.Config([xu.Feed("0")], [xu.Fetch("output")]))
        >>> list(head.state_dict()), head(torch.ones(3, 4))[0].shape
        (['1.weight', '1.bias'], torch.Size([3, 1]))
    """
    validate_config(config)
    names = Names(graph_module, config)
    module = names.module
    cut = Cut(module, names.feeds, names.fetches)
    graph = fx.Graph()
    # Copied nodes keep their names, so new nodes must avoid them.
    taken = {node.name for node in cut.kept}

    arguments = {out: _add_placeholder(graph, feed, out, taken) for feed, out in zip(config.feeds, cut.feeds)}
    order = [node for node in module.graph.nodes if node in cut.kept]
    copies = {node: graph.node_copy(node) for node in order if node.op == "placeholder"}
    fed = {out: _admit(cut, feed, out, arguments[out], taken) for feed, out in zip(config.feeds, cut.feeds)}

    results = {fetch: arguments[feed] for fetch in cut.fetches if (feed := cut.feed_for(fetch))}
    for node in order:
        if node not in copies:
            copies[node] = graph.node_copy(node, lambda n: fed[cut.fed[n]] if n in cut.fed else copies[n])
        if edges := control_inputs(node):
            annotate(copies[node], "control_inputs", edges)
        for fetch in cut.fetches:
            if fetch.node is node and fetch not in results:
                results[fetch] = _add_fetch(cut, fetch, copies[node], taken)
    graph.output(tuple(results[fetch] for fetch in cut.fetches))
    _drop_inputs_read_for_sizes(graph, len(cut.feeds))
    graph.lint()
    pruned = Rebuilt(module, graph)
    mark_fixed_sizes(pruned)
    return pruned


def label_of(placeholder: fx.Node) -> str:
    """What messages call an input of a pruned graph."""
    return annotation(placeholder, "label", placeholder.name)


@graph_function
def check_input(value: object, label: str, shape: tuple[int | None, ...] | None, dtype: torch.dtype | None) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"input {label!r} must be a tensor, got {type(value).__name__}")
    if shape is not None and (
        len(shape) != value.dim() or any(want not in (None, got) for want, got in zip(shape, value.shape))
    ):
        raise ValueError(f"input {label!r} must have shape {list(shape)}, got {list(value.shape)}")
    if dtype not in (None, value.dtype):
        raise ValueError(f"input {label!r} must have dtype {dtype}, got {value.dtype}")


def _add_placeholder(graph: fx.Graph, feed: Feed, output: Output, taken: set[str]) -> fx.Node:
    placeholder = graph.placeholder(_unused(f"feed_{output.node.name}", taken))
    placeholder.target = placeholder.name
    if output.entry is None:
        placeholder.meta.update({k: v for k, v in output.node.meta.items() if k in ("val", "tensor_meta")})
    elif "val" in output.node.meta:
        placeholder.meta["val"] = output.node.meta["val"][output.entry]
    annotate(placeholder, "label", feed.name or feed.node_name)
    return placeholder


def _admit(cut: Cut, feed: Feed, output: Output, placeholder: fx.Node, taken: set[str]) -> fx.Node:
    """Check a feed, and give the node that the graph should read it from."""
    if feed.shape is not None or feed.dtype is not None:
        shape = feed.shape and tuple(size if size is None else int(size) for size in feed.shape)
        check = _call(check_input, placeholder, taken, label_of(placeholder), shape, feed.dtype)
        check.meta["is_feed_check"] = True
    return _call(torch.clone, placeholder, taken) if cut.is_overwritten(output) else placeholder


def _add_fetch(cut: Cut, fetch: Output, node: fx.Node, taken: set[str]) -> fx.Node:
    if fetch.entry is not None and outputs.output_count(cut.module, fetch.node) is not None:
        node = _call(operator.getitem, node, taken, fetch.entry)
    elif fetch.entry is not None:
        node = _call(outputs.select_output, node, taken, fetch.entry, fetch.node.name)
    return _call(torch.clone, node, taken) if cut.is_overwritten(fetch) else node


def _drop_inputs_read_for_sizes(graph: fx.Graph, feed_count: int) -> None:
    """torch.export reads a dynamic size from the first input that has it, though another input may do."""
    inputs = graph.find_nodes(op="placeholder")
    spare = [node for node in inputs[feed_count:] if {user.target for user in node.users} == {_SIZE}]
    sources = {
        str(size): (node, dim)
        for node in inputs
        if node not in spare
        for dim, size in enumerate(getattr(node.meta.get("val"), "shape", ()))
    }
    for node in spare:
        if all(str(user.meta.get("val")) in sources for user in node.users):
            for user in list(node.users):
                user.args = sources[str(user.meta["val"])]
            graph.erase_node(node)


def _call(function: fx.node.Target, source: fx.Node, taken: set[str], *args: fx.node.Argument) -> fx.Node:
    name = _unused(f"{source.name}_{getattr(function, '__name__', '')}", taken)
    return source.graph.create_node("call_function", function, (source, *args), name=name)


def _unused(name: str, taken: set[str]) -> str:
    while name in taken:
        name += "_"
    taken.add(name)
    return name
