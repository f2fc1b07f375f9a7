"""One shard for each rank of a `torch.distributed` group."""

import itertools
import threading
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor

from torch_tpu_embed import _xla
from torch_tpu_embed._distributed.exchange import Exchange
from torch_tpu_embed._inputs.errors import InvalidIdError

# A peer's error arrives as its type's index here and the start of its message, never as a pickle.
_ERROR_TYPES = (InvalidIdError, ValueError, TypeError, Exception)
_MESSAGE_BYTES = 1024

_ranks = threading.local()  # replicas may be threads of one process


class GroupExchange(Exchange):
    def __init__(self, group: Any, gradient_reduction: str) -> None:
        if not isinstance(group, dist.ProcessGroup):
            raise ValueError(
                "process_group must be a ProcessGroup that this rank belongs to, such as "
                f"torch.distributed.group.WORLD. Received: {group!r}"
            )
        self._group = group
        self._host = HostGroup.of(group)
        self._replicas: list[int] = []
        self.shards, self.first_shard = self._host.size, self._host.rank
        self.gradient_scale = 1 / self.shards if gradient_reduction == "mean" else 1.0

    def __reduce__(self) -> NoReturn:
        raise TypeError("Tables on a process group cannot be pickled. Use torch_tpu_embed.save or state_dict.")

    @property
    def host(self) -> "HostGroup":
        return self._host

    def check_device(self, device: torch.device) -> None:
        if device.type != "xla" or self.shards == 1 or self._replicas:
            return
        if _xla.is_spmd() or _xla.replica_count() != self.shards:
            raise ValueError(
                f"On XLA, process_group must have one rank for each replica, but it has {self.shards} ranks for "
                f"{_xla.replica_count()}. Start them with torch_xla.launch, or under SPMD pass mesh instead."
            )
        self._replicas = [int(one) for one in self._host.gather(torch.tensor([_xla.replica_ordinal()]))]

    def agree(self, needs: Sequence[int], error: Exception | None) -> list[int]:
        return self._host.agree(needs, error)

    def all_to_all(self, tensor: Tensor) -> Tensor:
        if self.shards == 1 or not tensor.numel():
            return tensor
        if tensor.device.type == "xla":
            return _xla.replica_all_to_all(tensor, self._replicas)
        received = torch.empty_like(tensor, memory_format=torch.contiguous_format)
        transport = self._host.backend if tensor.is_cpu else self._group
        transport.alltoall_base(received, tensor.contiguous(), [], [], dist.AllToAllOptions()).wait()
        return received

    def total(self, tensor: Tensor) -> Tensor:
        return self.all_to_all(tensor.sum().repeat(self.shards)).sum()

    def gather_on_host(self, rows: Tensor) -> list[Tensor]:
        return self._host.gather(rows)


class HostGroup:
    """Collectives on host tensors among a group's ranks. On an XLA group they would cut the step's graph in
    two, and on NCCL wait for the device, so those get a gloo group beside them."""

    def __init__(self, group: Any, number: int) -> None:
        self.rank, self.size = group.rank(), group.size()
        self.backend = group
        if group.name() != "gloo":
            store = getattr(group, "prefix_store", None) or group.get_group_store()
            store = dist.PrefixStore(f"torch_tpu_embed/{number}", store)
            self.backend = dist.ProcessGroupGloo(store, self.rank, self.size)

    @staticmethod
    def of(group: Any) -> "HostGroup":
        """The one host group of `group`. The first call is a collective."""
        known = _ranks.__dict__.setdefault("groups", {})
        if group not in known:
            known[group] = HostGroup(group, next(_ranks.__dict__.setdefault("numbers", itertools.count())))
        return known[group]

    def gather(self, tensor: Tensor) -> list[Tensor]:
        """Every rank's tensor of one shape, by rank."""
        tensors = [torch.empty_like(tensor, memory_format=torch.contiguous_format) for _ in range(self.size)]
        self.backend.allgather([tensors], [tensor.contiguous()]).wait()
        return tensors

    def agree(self, needs: Sequence[int], error: Exception | None) -> list[int]:
        """The largest of each need, in one collective. If any rank has an error, every rank raises."""
        kind = 0 if error is None else 1 + [isinstance(error, known) for known in _ERROR_TYPES].index(True)
        reports = torch.stack(self.gather(torch.tensor([kind, *needs], device="cpu")))
        if not reports[:, 0].any():
            return reports[:, 1:].amax(0).tolist()
        text = str(error).encode()[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)
        messages = self.gather(torch.frombuffer(bytearray(text), dtype=torch.uint8))
        if error is not None:
            raise error
        rank = int(reports[:, 0].nonzero()[0])
        message = messages[rank].numpy().tobytes().decode(errors="ignore").strip()
        known = _ERROR_TYPES[int(reports[rank, 0]) - 1]
        raise (RuntimeError if known is Exception else known)(f"On rank {rank}: {message}")
