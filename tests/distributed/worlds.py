"""Runs scenarios on a mesh, on gloo processes or on XLA replicas, many in one child process.

A scenario is a module-level function of a `World`. Every rank runs it.
"""

import dataclasses
import datetime
import gc
import importlib
import inspect
import itertools
import json
import os
import sys
import tempfile
import threading
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from tests.support import devices

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_TIMEOUT = datetime.timedelta(seconds=120)

GLOO, MESH, REPLICAS = ["gloo2", "gloo4"], ["mesh2", "mesh4", "mesh8"], ["replicas4"]
EVERYWHERE = GLOO + MESH + REPLICAS


def scenario(worlds, sampled_in=()):
    """Says where a function runs. Every world but the quickest, `gloo2`, is `exhaustive` unless `sampled_in`."""

    def mark(function):
        function.is_exhaustive_in = {world: world not in ("gloo2", *sampled_in) for world in worlds}
        return function

    return mark


@dataclasses.dataclass
class World:
    kind: str
    shards: int
    placement: dict
    alone: dict = dataclasses.field(default_factory=dict)  # the placement of an unsharded reference on the CPU
    rank: int = 0
    sync: Callable[[], None] = lambda: None

    @property
    def ranks(self):
        return 1 if self.kind == "mesh" else self.shards

    @property
    def device(self):
        return self.placement["device"]

    def share(self, count):
        """This rank's samples of a global batch."""
        return slice(count * self.rank // self.ranks, count * (self.rank + 1) // self.ranks)

    def batch_size(self, wanted):
        """XLA's CPU device matches collectives by program, so its replicas need batches of one size."""
        return wanted + -wanted % self.ranks if self.kind == "replicas" else wanted


def as_under_torchrun(world):
    """A context with the variables by which a trainer finds that the ranks have been started."""
    ranks = dict.fromkeys(["RANK", "LOCAL_RANK"], str(world.rank))
    return mock.patch.dict(os.environ, ranks | dict.fromkeys(["WORLD_SIZE", "LOCAL_WORLD_SIZE"], str(world.ranks)))


def make_mesh(*shape):
    from torch_xla.distributed.spmd import Mesh

    return Mesh(np.arange(np.prod(shape)), shape, ("data", "model")[: len(shape)])


def _run_all(world, names, folder):
    for name in names:
        module, function = name.split(":")
        try:
            getattr(importlib.import_module(module), function)(world)
            world.sync()
            failure = ""
        except (Exception, pytest.fail.Exception):
            failure = traceback.format_exc()
        with open(Path(folder) / f"{world.rank}.jsonl", "a") as results:
            print(json.dumps([name, failure]), file=results)


def mesh(shards, names, folder):
    import torch_xla

    torch_xla.runtime.use_spmd()
    torch_xla.device()
    placement = {"device": "xla", "mesh": make_mesh(2, 2) if shards == 4 else make_mesh(shards)}
    _run_all(World("mesh", shards, placement, sync=devices.sync), names, folder)


def gloo(shards, names, folder):
    for name in names:
        importlib.import_module(name.split(":")[0])
    importlib.import_module("torch._dynamo")  # once, instead of by every rank's first optimizer
    gc.freeze()  # A rank's collections would otherwise copy every page of the imported modules.
    torch.multiprocessing.start_processes(_gloo_rank, (shards, names, folder), shards, start_method="fork")


def _gloo_rank(rank, shards, names, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", _TIMEOUT, shards, rank)
    placement = {"device": "cpu", "process_group": dist.group.WORLD}
    _run_all(World("gloo", shards, placement, {"process_group": dist.new_subgroups(1)[0]}, rank), names, folder)
    dist.barrier()


_in_step = []  # a global, because the arguments of a launch are pickled


def replicas(shards, names, folder):
    import torch_xla
    from torch.testing._internal.distributed import multi_threaded_pg

    # Each thread gets its own view of torch.distributed, as torch-xla arranges on a TPU v2 or v3.
    multi_threaded_pg._install_threaded_pg()
    torch._C._distributed_c10d._set_thread_isolation_mode(True)
    _in_step.append(_InStep(shards))
    torch_xla.launch(_replica, (shards, names, folder), start_method="fork")


class _InStep:
    """`torch_xla.sync` for replicas that are threads on the CPU device, which deadlock unless they share one
    compiled program. Rank 0 compiles it. The rest follow once it is cached, since rank 0 may wait for them."""

    def __init__(self, ranks):
        self._barrier = threading.Barrier(ranks, self._begin, _TIMEOUT.seconds)
        self._launched = threading.Barrier(ranks, timeout=_TIMEOUT.seconds)
        self._returned = threading.Event()
        # A pending tensor is an output of the graph, so garbage must go at the same point for every rank.
        gc.disable()
        gc.freeze()

    def _begin(self):
        gc.collect()
        self._returned.clear()
        self._before = self._progress()

    def _progress(self):
        import torch_xla.debug.metrics as metrics
        import torch_xla.runtime as xr

        return xr.get_num_cached_compilation_graph(), metrics.counter_value("CachedCompile")

    def sync(self, rank):
        import torch_xla

        # Freeing an input of the running program waits for it, and holds the GIL that the other ranks need.
        token = torch_xla._XLAC._get_all_reduce_token(str(torch_xla.device()))
        self._barrier.wait()
        while rank and self._progress() == self._before and not self._returned.wait(0.01):
            pass
        torch_xla.sync(wait=False)
        self._returned.set()
        self._launched.wait()
        torch_xla.core.xla_model.wait_device_ops()
        del token


def _replica(rank, shards, names, folder):
    import torch_xla.distributed.xla_backend  # noqa: F401

    dist.init_process_group("xla", init_method="xla://", timeout=_TIMEOUT)
    placement = {"device": "xla", "process_group": dist.group.WORLD}
    alone = {"process_group": [dist.new_group([one]) for one in range(shards)][rank]}
    _run_all(World("replicas", shards, placement, alone, rank, lambda: _in_step[0].sync(rank)), names, folder)


def _name(scenario):
    path = Path(scenario.__code__.co_filename).relative_to(devices.ROOT)
    return f"{'.'.join(path.with_suffix('').parts)}:{scenario.__name__}"


def _failures(launch, shards, names):
    """What each rank reported for each scenario, and why the child died if it did."""
    with tempfile.TemporaryDirectory() as folder:
        environment = {
            "OMP_NUM_THREADS": "1",
            "PYTHONFAULTHANDLER": "1",
            "TF_CPP_MIN_LOG_LEVEL": "2",
            "XLA_THREAD_POOL_SIZE": "16",
            # Dispatched asynchronously, one replica can be queued behind another that is waiting for it.
            "PJRT_CPU_ASYNC_CLIENT": "false" if launch is replicas else "true",
            "GLOO_SOCKET_IFNAME": LOOPBACK,
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": "0",
            "XLA_FLAGS": os.environ.get("XLA_FLAGS", ""),
        }
        if any("programs" in name for name in names):
            environment["HLO_DUMP"] = f"{folder}/hlo"
            environment["XLA_FLAGS"] += f" --xla_dump_to={folder}/hlo --xla_dump_hlo_as_text"
        death = ""
        try:
            devices.run_child(launch, shards, names, folder, devices=shards, **environment)
        except AssertionError as error:
            death = str(error)
        files = [path.read_text().splitlines() for path in Path(folder).glob("*.jsonl")]
    return [dict(map(json.loads, lines)) for lines in files], death


class Case(NamedTuple):
    world: str
    name: str
    batch: str  # Cases of one world and batch share a child process.


def cases(*namespaces):
    """A pytest parameter for each scenario in the namespaces, and each of its worlds."""
    functions = dict.fromkeys(one for names in namespaces for one in names.values() if inspect.isfunction(one))
    parameters = []
    for world, function in itertools.product(EVERYWHERE, functions):
        if (is_exhaustive := getattr(function, "is_exhaustive_in", {}).get(world)) is not None:
            marks = [pytest.mark.xla] * (world not in GLOO) + [pytest.mark.exhaustive] * is_exhaustive
            case = Case(world, _name(function), function.__module__ if is_exhaustive else "")
            parameters.append(pytest.param(case, marks=marks, id=f"{world}-{function.__name__}"))
    return parameters


class Results:
    """The first case of a batch to be checked runs all of that batch's selected cases."""

    def __init__(self, selected):
        self._selected, self._failures = selected, {}

    def check(self, case):
        while case not in self._failures:
            same_batch = (one for one in self._selected if (one.world, one.batch) == (case.world, case.batch))
            self._run([one for one in same_batch if one not in self._failures])
        if failure := self._failures[case]:
            pytest.fail(failure, pytrace=False)

    def _run(self, batch):
        """If the child dies, the case that it was in fails, and those after it are left for another child."""
        kind, shards = batch[0].world[:-1], int(batch[0].world[-1])
        ranks, death = _failures(globals()[kind], shards, tuple(case.name for case in batch))
        for case in batch:
            reports = [rank[case.name] for rank in ranks if case.name in rank]
            self._failures[case] = max(reports, default="")
            if len(reports) < (1 if kind == "mesh" else shards):
                self._failures[case] += f"Not every rank finished. {death}"
                return
        self._failures[batch[-1]] += death
