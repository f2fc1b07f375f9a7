"""Cases that need a process group of their own."""

import datetime
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.distributed as dist

import torch_tpu_embed as te
from tests.distributed.worlds import LOOPBACK
from tests.moments import support
from tests.support.devices import run_child


def _launch(name, folder):
    torch.multiprocessing.start_processes(_rank, (name, folder), 2, start_method="fork")


def _rank(rank, name, folder):
    dist.init_process_group("gloo", f"file://{folder}/store", datetime.timedelta(seconds=120), 2, rank)
    globals()[name](f"{folder}/run")
    dist.barrier()


def train_save_and_load(folder):
    run = support.Run(steps=2, process_group=dist.group.WORLD)
    te.save(run.model, folder)
    te.load(loaded := support.Model(), folder)
    assert support.counts(loaded.counters[0].read_rows(support.ENDS)) == {2}


def save_on_threads_while_training(folder):
    """Tables that are not sharded leave the default group to the saves."""
    run = support.Run(process_group=dist.new_subgroups(1)[0])
    model = torch.nn.Linear(2, 2)
    with ThreadPoolExecutor(2) as pool:
        saves = [pool.submit(te.save, model, folder, number) for number in range(8)]
        while not all(save.done() for save in saves):
            run.step()
    assert [save.result() for save in saves] == [None] * 8 and te.load(model, folder) in range(8)


@pytest.mark.parametrize(
    ("work", "debug"),
    [(train_save_and_load, "DETAIL"), (save_on_threads_while_training, "OFF")],
    ids=["debug", "threads"],
)
def test_two_ranks(work, debug):
    with tempfile.TemporaryDirectory() as folder:
        environment = {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": LOOPBACK, "TORCH_DISTRIBUTED_DEBUG": debug}
        run_child(_launch, work.__name__, folder, **environment)
