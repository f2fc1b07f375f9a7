"""Sizes that torch.export fixed. A graph may hold one as a number, as in `view(8, -1)`, and be wrong at any other."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from xla_utils._graph import all_nodes, annotation, named_arguments, op_name


def mark_fixed_sizes(module: fx.GraphModule) -> None:
    """Record on each input the sizes that the graph may hold."""
    numbers = {number for node in all_nodes(module) for number in _possible_sizes(node)}
    for node in module.graph.find_nodes(op="placeholder"):
        shape = getattr(node.meta.get("val"), "shape", ())
        static = {axis: size for axis, size in enumerate(shape) if isinstance(size, int) and size}
        node.meta["fixed_sizes"] = {axis: size for axis, size in static.items() if any(n % size == 0 for n in numbers)}


def fixed_sizes(placeholder: fx.Node) -> dict[int, int]:
    """The recorded sizes of an input, by axis."""
    return placeholder.meta.get("fixed_sizes", {})


def warn_of_other_sizes(graph: fx.Graph, inputs: Sequence[Any], stacklevel: int) -> None:
    for node, value in zip(graph.find_nodes(op="placeholder"), inputs):
        for axis, size in enumerate(value.shape if isinstance(value, torch.Tensor) and fixed_sizes(node) else ()):
            if isinstance(size, int) and size != (fixed := fixed_sizes(node).get(axis, size)):
                warnings.warn(
                    f"torch.export fixed axis {axis} of input {annotation(node, 'label', node.name)!r} at {fixed}, "
                    "and the graph may hold that as a number, so results at another size may be wrong; "
                    "export the model at this size, or with that axis in dynamic_shapes",
                    stacklevel=stacklevel,
                )
                return


def _possible_sizes(node: fx.Node) -> list[int]:
    if not isinstance(node.target, torch._ops.OpOverload):
        values = list(node.args) if op_name(node) == "_vmap_increment_nesting" else []
    elif torch.Tag.pointwise in node.target.tags:
        values = []
    else:
        arguments = named_arguments(node.target, node.args, node.kwargs)
        values = [value for key, value in arguments.items() if not key.startswith("dim") and key != "alpha"]
    return [number for number in pytree.tree_leaves(values) if type(number) is int and number not in (0, -1)]
