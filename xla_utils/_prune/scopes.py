"""Nodes that change how the nodes after them run, such as the two that open and close a `vmap`.

No edge leads to them, yet a node between them computes something else without them.
"""

from torch import fx

from xla_utils._graph import op_name

_TRANSFORMS = ("vmap", "grad", "jvp")
_CLOSERS = {
    **{f"_{transform}_increment_nesting": f"_{transform}_decrement_nesting" for transform in _TRANSFORMS},
    **{f"_enter_{mode}": f"_exit_{mode}" for mode in ("autocast", "inference_mode", "dual_level")},
}
# These hold until the next of their kind, and the last one restores the caller's setting.
_SWITCHES = frozenset(
    {"_set_grad_enabled", "_set_fwd_grad_enabled", "set_inplace_requires_grad_allowed"}
    | {"_saved_tensors_hooks_disable", "_saved_tensors_hooks_enable"}
)
_SET_UP = "lazy_load_decompositions"
_UNWRAPPERS = ("_remove_batch_dim", "_unwrap_for_grad")


class Scopes:
    def __init__(self, graph: fx.Graph) -> None:
        self._openers: dict[fx.Node, tuple[fx.Node, ...]] = {}  # those that are open at each node
        self._partners: dict[fx.Node, list[fx.Node]] = {}
        self._switches = [node for node in graph.nodes if op_name(node) in _SWITCHES]
        open_now: tuple[fx.Node, ...] = ()
        for node in graph.nodes:
            name = op_name(node)
            self._openers[node] = open_now
            if name in _CLOSERS:
                open_now = (*open_now, node)
                self._partners[node] = [node.prev] if op_name(node.prev) == _SET_UP else []
            elif closed := [opener for opener in open_now if _CLOSERS[op_name(opener)] == name]:
                open_now = tuple(opener for opener in open_now if opener is not closed[-1])
                self._partners[closed[-1]].append(node)

    def needed_by(self, node: fx.Node) -> list[fx.Node]:
        """The nodes that open and close the scopes around `node`, and those that switch a mode."""
        if not node.op.startswith("call_"):
            return []
        return [*self._openers[node], *self._partners.get(node, ()), *self._switches]

    def require_plain_value(self, node: fx.Node) -> None:
        """Refuse to feed or fetch a value that means something only inside a transform."""
        transforms = [opener for opener in self._openers[node] if op_name(opener).endswith("_nesting")]
        if node.op.startswith("call_") and len(transforms) > (op_name(node) in _UNWRAPPERS):
            transform = op_name(transforms[0]).split("_")[1]
            raise ValueError(
                f"{node.name} is inside a {transform}, where it can be neither fed nor fetched; "
                f"name a value before or after the {transform}"
            )
