"""The processes that save or load one checkpoint together."""

import contextlib
import hashlib
import json
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from tqdm import tqdm

from torch_tpu_embed import _xla
from torch_tpu_embed._distributed.group import GroupExchange, HostGroup
from torch_tpu_embed._nn.table_module import table_modules

_QUIET_SECONDS = 3.0


def spmd_hosts() -> int:
    """How many processes run this one SPMD program."""
    return _xla.package().runtime.process_count() if _xla.is_spmd() else 1


class Team:
    """The process group of the model's tables, or else the default group, or else this process alone."""

    def __init__(self, model: nn.Module) -> None:
        exchanges = [module._table.engine.placement.exchange for _, module in table_modules(model)]
        hosts = [exchange.host for exchange in exchanges if isinstance(exchange, GroupExchange)]
        if len(sizes := {host.size for host in hosts}) > 1:
            raise ValueError(
                f"The model's tables are on process groups of different sizes, {sorted(sizes)}. Give the modules "
                "of each group a checkpoint of their own."
            )
        if not hosts and dist.is_available() and dist.is_initialized():
            hosts = [HostGroup.of(dist.group.WORLD)]
        self._host = hosts[0] if hosts else None
        self.rank: int = self._host.rank if self._host else 0
        self.size: int = self._host.size if self._host else 1
        if spmd_hosts() not in (1, self.size):
            raise RuntimeError(
                f"This SPMD program runs in {spmd_hosts()} processes, which need a process group to share a "
                "checkpoint. Call torch.distributed.init_process_group('gloo', init_method='xla://') first."
            )

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """Every rank leaves the block at once. If it raises on one, it raises on all."""
        if self._host is None:
            yield
            return
        try:
            yield
        except Exception as error:
            self._host.agree((), error)
        else:
            self._host.agree((), None)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's value, by rank, as JSON returns it."""
        text = json.dumps(value).encode()
        if self._host is None:
            return [json.loads(text)]
        (length,) = self._host.agree([len(text)], None)
        padded = torch.frombuffer(bytearray(text.ljust(length)), dtype=torch.uint8)
        return [json.loads(one.numpy().tobytes()) for one in self._host.gather(padded)]

    def require_same(self, value: Any, what: str) -> None:
        digests = self.gather(hashlib.sha256(json.dumps(value).encode()).hexdigest())
        if others := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
            raise ValueError(f"Rank {others[0]} and rank 0 have different {what}. Every rank must pass the same.")

    def progress(self, action: str, total: int) -> tqdm:
        """A bar for rank 0's share of the bytes, which shows only if the work is long."""
        return tqdm(
            desc=action,
            total=total,
            unit="B",
            unit_scale=True,
            delay=_QUIET_SECONDS,
            mininterval=1,
            disable=self.rank > 0,
        )
