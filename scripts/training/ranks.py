"""The processes that train one model together: torchrun's workers, or the hosts of a TPU slice."""

import json
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import cycle, islice
from typing import Any

import numpy as np
import safetensors.numpy
import torch
import torch.distributed as dist

from training.errors import UserError
from training.rows import Block, Rows, map_ahead


@dataclass(frozen=True)
class Ranks:
    """This process among `size`. By default it is alone.

    Attributes:
        group: Carries the data. It is not the default group, since a data thread uses it while the model trains.
    """

    rank: int = 0
    size: int = 1
    group: Any = None

    def read(self, blocks: Iterable[Block]) -> Iterator[Rows]:
        """The samples of all blocks, in order. Each rank parses its own share of them, and sends those to the rest.

        So every rank sees the batches that one process would, whatever their number, and meets the same errors.
        """
        own = map_ahead(lambda parse: parse(), islice(blocks, self.rank, None, self.size))
        if self.size == 1:
            yield from own
            return
        for owner in cycle(range(self.size)):
            if not (data := self._broadcast(owner, lambda: _packed(next(own, None)))):
                return
            yield safetensors.numpy.load(data)

    def require_same(self, describe: Callable[[], dict[str, object]]) -> None:
        """Raises on every rank if `describe` raises a `UserError` on any, or gives them different values."""
        first, *others = (
            json.loads(self._broadcast(owner, lambda: json.dumps(describe()).encode())) for owner in range(self.size)
        )
        for rank, other in enumerate(others, 1):
            for name in first:
                if other[name] != first[name]:
                    raise UserError(
                        f"Rank 0 has {first[name]} for {name}, but rank {rank} has {other[name]}. Every rank needs "
                        "the same flags and files."
                    )

    def _broadcast(self, owner: int, produce: Callable[[], bytes]) -> bytes:
        """What `produce` gives on rank `owner`. Its `UserError` is raised on every rank."""
        if self.size == 1:
            return produce()
        data, has_failed = b"", False
        if self.rank == owner:
            try:
                data = produce()
            except UserError as error:
                data, has_failed = str(error).encode(errors="backslashreplace"), True
        header = torch.tensor([len(data), has_failed])
        dist.broadcast(header, owner, self.group)
        buffer = np.frombuffer(data.ljust(int(header[0])), np.uint8).copy()
        if len(buffer):
            dist.broadcast(torch.from_numpy(buffer), owner, self.group)
        if header[1]:
            raise UserError(f"On rank {owner}: {buffer.tobytes().decode()}")
        return buffer.tobytes()


ALONE = Ranks()


def _packed(rows: Rows | None) -> bytes:
    """No bytes stand for the end of the data."""
    return (
        safetensors.numpy.save({name: np.ascontiguousarray(column) for name, column in rows.items()}) if rows else b""
    )


def torchrun_size() -> int:
    """How many processes torchrun has started on all hosts, or 1 without it."""
    return int(os.environ["WORLD_SIZE"]) if dist.is_available() and dist.is_torchelastic_launched() else 1


def connect(init_method: str) -> Ranks:
    """Starts the default process group, which checkpoints need. From here on only rank 0 prints to stdout."""
    dist.init_process_group("gloo", init_method=init_method)
    if dist.get_rank() > 0:
        with open(os.devnull, "w") as nowhere:
            os.dup2(nowhere.fileno(), sys.stdout.fileno())  # gloo prints there too
    return Ranks(dist.get_rank(), dist.get_world_size(), dist.new_group(backend="gloo"))


def disconnect() -> None:
    """Waits for the other ranks, which may still be receiving from this one."""
    if dist.is_available() and dist.is_initialized():
        # `dist.barrier` raises once `mark_sharding` has imported torchax, whose device lacks torch's hooks.
        dist.all_reduce(torch.zeros(1))
        dist.destroy_process_group()
