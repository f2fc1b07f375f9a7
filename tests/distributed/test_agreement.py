"""An agreement's messages, over real gloo groups whose ranks are threads."""

import atexit
import math
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import torch_tpu_embed as te
from tests.distributed.worlds import LOOPBACK
from tests.support.devices import run_child
from torch_tpu_embed._exchange.ranks import GroupRanks


class Counted:
    """A gloo group that counts the messages sent, and has none of the collectives, whose hops cannot be seen."""

    def __init__(self, gloo):
        self._gloo, self.recv, self.sent = gloo, gloo.recv, 0

    def send(self, *arguments):
        self.sent += 1
        return self._gloo.send(*arguments)


def gloo_group(store, rank, size):
    group = dist.ProcessGroup(store, rank, size)
    backend = dist.ProcessGroupGloo(store, rank, size)
    group._register_backend(torch.device("cpu"), group.BackendType.GLOO, backend)
    group._set_default_backend(group.BackendType.GLOO)
    return group


@pytest.mark.parametrize("size", [2, 3, 5, 8, 9, 16])
def test_its_hops_grow_with_the_logarithm_of_the_ranks(size, monkeypatch):
    """Each rank has one number that is the largest, so every rank must have heard of every other."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", LOOPBACK)
    store = dist.HashStore()

    def agree(rank):
        ranks = GroupRanks(gloo_group(store, rank, size))
        counted = ranks.gloo = Counted(ranks.gloo)
        return ranks.agree([int(other == rank) for other in range(size)], None, "looking up"), counted

    with ThreadPoolExecutor(size) as pool:
        results = list(pool.map(agree, range(size)))
    assert [(agreed, counted.sent) for agreed, counted in results] == [([1] * size, math.ceil(math.log2(size)))] * size


def look_up_and_run_the_exit_handlers():
    store, is_open = dist.HashStore(), []

    def look_up(group):
        table = te.Embedding(10, 2, optimizer=te.SGD(), process_group=group)
        table(torch.arange(4))
        return table

    with ThreadPoolExecutor(2) as pool:
        groups = list(pool.map(lambda rank: gloo_group(store, rank, 2), range(2)))
        _tables = list(pool.map(look_up, groups))
    own = [weakref.ref(GroupRanks.of(group).gloo) for group in groups]
    atexit.register(lambda: is_open.extend(gloo() is not None for gloo in own))
    atexit._run_exitfuncs()
    assert is_open == [True, True] and [gloo() for gloo in own] == [None, None]


def test_the_tables_gloo_group_closes_after_the_users_exit_handlers():
    """If its threads outlived those handlers, the process could abort as it exits."""
    run_child(look_up_and_run_the_exit_handlers, GLOO_SOCKET_IFNAME=LOOPBACK)
