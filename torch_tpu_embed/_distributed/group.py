"""One shard for each rank of a `torch.distributed` group."""

import weakref
import zlib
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

# Where replicas are threads of one process, each has a group object of its own.
_host_groups: "weakref.WeakKeyDictionary[Any, HostGroup]" = weakref.WeakKeyDictionary()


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
        self.in_device_order = self._replicas == list(range(self.shards))

    def check_alike(self, tables: object) -> None:
        description = f"{tables!r} with gradients scaled by {self.gradient_scale:g}"
        digests = self._host.gather(torch.tensor([zlib.crc32(description.encode())], device="cpu"))
        if others := [rank for rank, digest in enumerate(digests) if digest != digests[self.first_shard]]:
            raise ValueError(
                f"Ranks {others} made other tables than rank {self.first_shard}, which has {description[:500]}. Every "
                "rank must make the same tables in the same order, each with its whole vocabulary_size."
            )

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
    """Collectives on host tensors among a group's ranks, over a gloo group of their own.

    On the user's group they would cut an XLA step's graph in two, or wait for a CUDA device. Even on gloo they
    would hang: with unused parameters, DDP starts its reductions at a different point on each rank.
    """

    def __init__(self, group: Any) -> None:
        self.rank, self.size = group.rank(), group.size()
        if hasattr(group, "prefix_store"):  # torch-xla's, whose threads would block each other on one connection
            store, timeout = group.prefix_store.clone(), group.timeout
        else:
            store, timeout = group.get_group_store(), group._get_backend(group._device_types[0]).options._timeout
        # A store can outlive its group, and keeps the addresses of the earlier one.
        generation = store.add(f"torch_tpu_embed/generation/{self.rank}", 1)
        store = dist.PrefixStore(f"torch_tpu_embed/{generation}", store)
        self.backend: Any = dist.ProcessGroupGloo(store, self.rank, self.size, timeout)

    @staticmethod
    def of(group: Any) -> "HostGroup":
        """The one host group of `group`. The first call is a collective."""
        if group not in _host_groups:
            _host_groups[group] = HostGroup(group)
        return _host_groups[group]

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
