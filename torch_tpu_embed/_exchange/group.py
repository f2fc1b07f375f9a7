"""One shard for each rank of a `torch.distributed` group."""

from typing import Any, NoReturn

import torch.distributed as dist
from torch import Tensor

from torch_tpu_embed import _torch_compat
from torch_tpu_embed._callers import warn
from torch_tpu_embed._exchange.base import Exchange
from torch_tpu_embed._exchange.ranks import GroupRanks
from torch_tpu_embed._runtime import Runtime
from torch_tpu_embed._spans import span


class GroupExchange(Exchange):
    """Each rank has a batch of its own. Every rank must make it, and then make the same calls."""

    def __init__(self, runtime: Runtime, group: Any, gradient_reduction: str) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise ValueError(
                "process_group must be a ProcessGroup that this rank belongs to, such as "
                f"torch.distributed.group.WORLD. Received: {group!r}"
            )
        super().__init__(runtime)
        self._group, self._gradient_reduction = group, gradient_reduction
        self.ranks = GroupRanks.of(group)
        self.ranks.claim()
        self.shards, self.first_shard = self.ranks.size, self.ranks.rank
        self.gradient_scale = 1 / self.shards if gradient_reduction == "mean" else 1.0
        self._all_to_all = runtime.connect(group, self.ranks) if self.shards > 1 else None
        self._may_warn_of_ddp = not runtime.exchanges_over_gloo(group)

    def on(self, runtime: Runtime) -> "GroupExchange":
        return self if runtime is self.runtime else GroupExchange(runtime, self._group, self._gradient_reduction)

    def pickled(self) -> "GroupExchange":
        """A copy shares the group, and a pickle cannot hold one."""
        return self

    def __deepcopy__(self, memo: dict[int, object]) -> "GroupExchange":
        return self

    def __reduce__(self) -> NoReturn:
        raise TypeError("Tables on a process group cannot be pickled. Use torch_tpu_embed.save or state_dict.")

    def all_to_all(self, tensor: Tensor) -> Tensor:
        if not self._all_to_all or not tensor.numel():
            return tensor
        if self._may_warn_of_ddp:
            self._warn_of_unused_parameters()
        with span("exchange"):
            return self._all_to_all(tensor)

    def _warn_of_unused_parameters(self) -> None:
        """A rank that skips a layer starts that layer's reduction earlier than the others do."""
        if (ddp := _torch_compat.running_ddp()) is not None and ddp.find_unused_parameters:
            self._may_warn_of_ddp = False
            warn(
                "DistributedDataParallel has find_unused_parameters=True, and sharded tables exchange rows over "
                f"{self._group.name()}. If one rank skips a layer that another uses, their collectives come in "
                "different orders, and the job hangs. Let all ranks use the same layers in each step, if need be "
                "with a result that is multiplied by 0."
            )

    def gather(self, scalar: Tensor) -> Tensor:
        return self.all_to_all(scalar.repeat(self.shards))

    def total(self, tensor: Tensor) -> Tensor:
        return self.gather(tensor.sum()).sum()
