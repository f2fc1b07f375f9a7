"""The processes that save or load one checkpoint together."""

import json
from typing import Any

import torch.distributed as dist
from torch import nn
from tqdm.std import TqdmDefaultWriteLock, tqdm

from torch_tpu_embed._checkpoint.folder import Folder, Path, open_folder
from torch_tpu_embed._core.locking import take_turn
from torch_tpu_embed._exchange.base import ONE_PROCESS
from torch_tpu_embed._exchange.ranks import GroupRanks, Ranks
from torch_tpu_embed._modules.table_module import tables_in
from torch_tpu_embed._runtime import host_count

_QUIET_SECONDS = 3.0


def ranks_of(model: nn.Module) -> Ranks:
    """Those of the process group of the model's tables, or else of the default group, or else this process alone."""
    all_ranks = [ref.collection.placement.exchange.ranks for ref in tables_in(model)]
    groups = [ranks for ranks in all_ranks if ranks is not ONE_PROCESS]
    if len(sizes := {ranks.size for ranks in groups}) > 1:
        raise ValueError(
            f"The model's tables are on process groups of different sizes, {sorted(sizes)}. Give the modules "
            "of each group a checkpoint of their own."
        )
    if not groups and dist.is_available() and dist.is_initialized():
        groups = [GroupRanks.of(dist.group.WORLD, "checkpoints")]
    ranks = groups[0] if groups else ONE_PROCESS
    if host_count() not in (1, ranks.size):
        raise RuntimeError(
            f"This SPMD program runs in {host_count()} processes, which need a process group to share a "
            "checkpoint. Call torch.distributed.init_process_group('gloo', init_method='xla://') first."
        )
    return ranks


def open_in_turn(path: Path, ranks: Ranks) -> Folder:
    """Opens a folder once this process's other saves and loads are done with it, and with the other ranks."""
    if ranks.size > 1:
        take_turn(ranks)
    with ranks.together():
        folder = open_folder(path)
    if ranks.rank == 0:  # Ranks may be threads of one process.
        take_turn(folder.identity())
    return folder


def require_same(ranks: Ranks, value: Any, what: str, fix: str = "Every rank must pass the same.") -> None:
    if others := ranks.differing_from(0, json.dumps(value)):
        raise ValueError(f"Rank {others[0]} and rank 0 have different {what}. {fix}")


class _Bar(tqdm):
    """tqdm's own lock is shared with forks, and one that is killed while it holds it would block every later bar.

    So this bar takes only the lock among threads, and starts no thread that could hold it during a fork.
    """

    monitor_interval = 0


_Bar.set_lock(TqdmDefaultWriteLock.th_lock)


def progress_bar(ranks: Ranks, action: str, total: int) -> tqdm:
    """A bar for rank 0's share of the bytes, which shows only if the work is long."""
    options = {"unit": "B", "unit_scale": True, "delay": _QUIET_SECONDS, "mininterval": 1}
    return _Bar(desc=action, total=total, disable=ranks.rank > 0, **options)
