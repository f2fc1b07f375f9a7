"""Finding the nodes that a config needs."""

import collections
from collections.abc import Iterable, Iterator

from torch import fx, nn

from xla_utils._effects import Effects, is_state
from xla_utils._graph import attribute, control_inputs, op_name, state_of
from xla_utils._prune import outputs
from xla_utils._prune.names import missing_node
from xla_utils._prune.outputs import Output
from xla_utils._prune.scopes import Scopes


class Cut:
    """The part of a graph between feeds and fetches. The graph is only read.

    Attributes:
        feeds, fetches: What each entry of the config refers to.
        fed: The nodes whose readers get a feed instead, with that feed.
        kept: The nodes that still run.
    """

    def __init__(self, module: fx.GraphModule, feeds: list[Output], fetches: list[Output]) -> None:
        self.module = module
        self._nodes = {node.name: node for node in module.graph.nodes if node.op != "output"}
        self.feeds, self.fetches = feeds, fetches
        self._scopes = Scopes(module.graph)
        for output in (*feeds, *fetches):
            self._scopes.require_plain_value(output.node)
        self.fed = self._fed_nodes()
        self.effects = Effects(module, detached=self.fed)
        self.kept: set[fx.Node] = set()
        self.kept = self._needed_by(fetch.node for fetch in self.fetches if self.feed_for(fetch) is None)
        self._keep_asserts()
        self._refuse_whole_reads()
        self._refuse_lost_writes()

    def feed_for(self, output: Output) -> Output | None:
        return output if output in self.feeds else self.fed.get(output.node)

    def is_overwritten(self, output: Output) -> bool:
        """Whether a node that still runs may write to a feed or fetch after it is made."""
        feed = self.feed_for(output)
        storages = self.effects.result[output.node] if feed is None else [feed]
        return not self.kept.isdisjoint(self.effects.writers_after(output.node, storages))

    def _fed_nodes(self) -> dict[fx.Node, Output]:
        fed: dict[fx.Node, Output] = {}
        for position, feed in enumerate(self.feeds):
            node, entry = feed
            picks = [user for user in node.users if outputs.index_taken(self.module, node, user) == entry]
            replaced = [node] if entry is None else picks
            if feed in self.feeds[:position] or not fed.keys().isdisjoint(replaced):
                raise ValueError(f"node {node.name} is fed twice: remove one of the feeds")
            fed.update(dict.fromkeys(replaced, feed))
        return fed

    def _needed_by(self, roots: Iterable[fx.Node]) -> set[fx.Node]:
        """`roots` and all they depend on, breadth first, less what is already kept."""
        queue = collections.deque(roots)
        found: set[fx.Node] = set()
        while queue:
            node = queue.popleft()
            if node not in found and node not in self.kept:
                found.add(node)
                queue.extend(self._dependencies(node))
        return found

    def _dependencies(self, node: fx.Node) -> Iterator[fx.Node]:
        for source in node.all_input_nodes:
            if source not in self.effects.position:
                raise missing_node(self.module, source.name, node.name)
            if source not in self.fed:
                yield source
        for name in control_inputs(node):
            if name not in self._nodes:
                raise missing_node(self.module, name, node.name)
            yield self._nodes[name]
        yield from self._scopes.needed_by(node)
        reads = self.effects.reads[node]
        yield from self.effects.writers_before(node, reads)
        # A later write to a buffer is an earlier write for the next call.
        yield from self.effects.writers(filter(is_state, reads))

    def _keep_asserts(self) -> None:
        """Keep each assert that needs no input and no parameter beyond those that the fetches need."""
        parameters = self._parameters(self.kept)
        for node in self._nodes.values():
            if not self._is_assert(node):
                continue
            extra = self._needed_by([node])
            takes_input = any(other.op == "placeholder" for other in extra)
            sources = {source for other in extra for source in other.all_input_nodes}
            is_related = any(source in self.kept or source in self.fed for source in sources)
            # torch.export pairs each cast with one of these; it says nothing about other values.
            revives_cast = op_name(node) == "_assert_tensor_metadata" and len(extra) > 1
            if is_related and not takes_input and not revives_cast and self._parameters(extra) <= parameters:
                self.kept |= extra

    def _is_assert(self, node: fx.Node) -> bool:
        return op_name(node).startswith("_assert") or node.meta.get("is_feed_check", False)

    def _parameters(self, nodes: Iterable[fx.Node]) -> set[int]:
        tensors = (tensor for node in nodes for tensor in state_of(attribute(self.module, node)))
        return {id(tensor) for tensor in tensors if isinstance(tensor, nn.Parameter)}

    def _refuse_whole_reads(self) -> None:
        for node, entry in self.feeds:
            if entry is None:
                continue
            for user in node.users:
                if user in self.kept and outputs.index_taken(self.module, node, user) is None:
                    raise ValueError(
                        f"cannot feed output {entry} of {node.name}: {user.name} reads all of its outputs "
                        f"at once; feed {user.name} instead"
                    )

    def _refuse_lost_writes(self) -> None:
        """A feed shares storage with nothing, so a write that used to cross the cut would go missing."""
        if not self.fed:
            return
        before, after = Effects(self.module), self.effects
        for node in sorted(self.kept, key=after.position.__getitem__):
            for source in node.all_input_nodes:
                storages = after.result[source]
                # A fed value already reflects the writes that came before it.
                fed_at = [after.position[other] for other, feed in self.fed.items() if feed in storages]
                seen = after.writers_before(node, storages)
                for writer in before.writers_before(node, before.result[source]):
                    if writer not in seen and after.position[writer] > max(fed_at, default=-1):
                        raise ValueError(
                            f"{writer.name} may write to storage that {node.name} reads, and a feed "
                            "separates the two; feed the tensor that they both view, or clone the view"
                        )
