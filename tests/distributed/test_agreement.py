"""An agreement's messages, over real gloo groups whose ranks are threads."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

from tests.distributed.worlds import LOOPBACK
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
