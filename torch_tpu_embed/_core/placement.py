"""`Placement`: where a module's tables live."""

import dataclasses
from collections.abc import Sequence

from torch_tpu_embed._exchange.base import Exchange
from torch_tpu_embed._plan import StackPlan
from torch_tpu_embed._runtime import Runtime


@dataclasses.dataclass(frozen=True)
class Placement:
    """The meaning of a module's keywords `device`, `mesh`, `process_group`, `gradient_reduction` and `backend`."""

    exchange: Exchange
    backend: str = "auto"
    is_distributed: bool = False  # whether the user gave a mesh or a group, be it of one device

    @property
    def runtime(self) -> Runtime:
        return self.exchange.runtime

    def on(self, runtime: Runtime) -> "Placement":
        return dataclasses.replace(self, exchange=self.exchange.on(runtime))

    def check_same_tables(self, plans: Sequence[StackPlan]) -> None:
        """Refuses tables that differ between ranks. Every rank must call."""
        ranks = self.exchange.ranks
        if ranks.size == 1:
            return
        tables = [(plan.row_map.sizes, plan.dim, plan.dtype, list(plan.fields)) for plan in plans]
        description = f"{tables!r} with gradients scaled by {self.exchange.gradient_scale:g}"
        if others := ranks.differing_from(ranks.rank, description):
            raise ValueError(
                f"Ranks {others} made other tables than rank {ranks.rank}, which has {description[:500]}. Every "
                "rank must make the same tables in the same order, each with its whole vocabulary_size."
            )

    def check_replicas(self) -> None:
        """Refuses to update tables of which each replica has its own unsynchronised copy."""
        if not self.is_distributed and (replicas := self.runtime.replica_count()) > 1:
            raise RuntimeError(
                f"There are {replicas} replicas, but these tables have neither process_group nor mesh, so each "
                "replica's copy would drift apart. Pass process_group=torch.distributed.group.WORLD, or a "
                "group of one rank if separate tables are meant."
            )
