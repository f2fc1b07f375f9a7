"""The pass that finds chains of unary operators."""

import operator

from torch import fx, nn

from xla_utils._effects import Effects
from xla_utils._graph import Traced, annotation, as_graph_module, attribute, control_inputs, op_name
from xla_utils._rebuilt import Rebuilt, copy_graph
from xla_utils._unary.compose import OPS, unary_chain

_BY_FUNCTION = {name.lower(): name for name in OPS if name not in ("Inv", "Rint")}
_BY_MODULE = {
    nn.ELU: "Elu",
    nn.ReLU: "Relu",
    nn.ReLU6: "Relu6",
    nn.SELU: "Selu",
    nn.Sigmoid: "Sigmoid",
    nn.Tanh: "Tanh",
}
_DEFAULTS = {"inplace": False, "alpha": 1.0}


def fuse_unary_chains(graph_module: Traced) -> fx.GraphModule:
    """A copy in which each chain of two or more unary operators is one `compose_unary` node.

    A value that is returned, or has a second consumer, ends its chain and keeps its name. A chain has one
    device and, where the graph records it, one dtype. Nodes with control edges, modules with hooks and
    operators whose input is later overwritten are left alone. The copy shares its weights with the original.

    Args:
        graph_module: A graph from `torch.fx.symbolic_trace` or `torch.export.export`.

    Example:
        >>> fused = fuse_unary_chains(fx.symbolic_trace(lambda x: x.abs().sqrt().neg()))
        >>> [node.name for node in fused.graph.nodes]
        ['x', 'neg', 'output']
    """
    module = copy_graph(as_graph_module(graph_module))
    graph = module.graph
    for chain in _chains(module):
        first, last = next(iter(chain)), next(reversed(chain))
        # The last node takes over, so that its name, consumers and annotations stay.
        last.op, last.target = "call_function", unary_chain
        last.args, last.kwargs = (first.args[0],), {"names": tuple(chain.values())}
        for node in reversed(list(chain)[:-1]):
            graph.erase_node(node)
    graph.lint()
    return Rebuilt(module, graph)


def _chains(module: fx.GraphModule) -> list[dict[fx.Node, str]]:
    effects = Effects(module)
    controlled = {name for node in module.graph.nodes for name in control_inputs(node)}
    ending_at: dict[fx.Node, dict[fx.Node, str]] = {}
    for node in module.graph.nodes:
        name = _unary_name(module, node)
        if name is None or node.name in controlled or control_inputs(node):
            continue
        source = node.args[0]
        # The backward pass recomputes from the chain's input, which must therefore keep its value.
        if effects.writers_after(node, effects.result[source]) or _dtype(source) not in (None, _dtype(node)):
            continue
        same_device = annotation(source, "device", "") == annotation(node, "device", "")
        ending_at[node] = ending_at.pop(source, {}) if same_device and len(source.users) == 1 else {}
        ending_at[node][node] = name
    return [chain for chain in ending_at.values() if len(chain) > 1 and not all(map(_takes_numbers, chain))]


def _unary_name(module: fx.GraphModule, node: fx.Node) -> str | None:
    if len(node.args) != 1 or not isinstance(node.args[0], fx.Node):
        return None
    if node.op == "call_module":
        layer = attribute(module, node)
        hooks = (
            layer._forward_hooks,
            layer._forward_pre_hooks,
            layer._backward_hooks,
            layer._backward_pre_hooks,
        )
        is_plain = not any(hooks) and all(getattr(layer, key, v) == v for key, v in _DEFAULTS.items())
        return _BY_MODULE.get(type(layer)) if is_plain else None
    if any(key not in _DEFAULTS or value != _DEFAULTS[key] for key, value in node.kwargs.items()):
        return None
    return _BY_FUNCTION.get(op_name(node))


def _takes_numbers(node: fx.Node) -> bool:
    """Whether the node could be working on a size rather than on a tensor."""
    return node.target in (operator.neg, operator.abs, abs, round)


def _dtype(node: fx.Node) -> object:
    return getattr(node.meta.get("val", node.meta.get("tensor_meta")), "dtype", None)
