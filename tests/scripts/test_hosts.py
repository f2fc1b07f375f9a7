"""The DLRM script in several processes. Launches on loopback stand for hosts."""

import contextlib
import os
import signal
import socket
import sys
from itertools import islice
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from dlrm import click_log
from training import cli, ranks, runtime
from training.checkpoints import Checkpoints
from training.errors import UserError
from training.rows import join

from tests.distributed.worlds import LOOPBACK
from tests.scripts.support import batches, cells, clicks, dlrm_trainer, finish, launch, logits, run, score, text
from tests.support.devices import run_child

QUICK = ["--max_rows=1000", "--planted_rows=50000"]


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


@contextlib.contextmanager
def ending(processes):
    try:
        yield processes
    finally:
        for process in processes:
            process.terminate()  # which torchrun passes on to its workers
            process.wait()


def torchrun(hosts, ranks_per_host, *flags):
    common = ["-m", "torch.distributed.run", f"--nnodes={hosts}", f"--nproc-per-node={ranks_per_host}"]
    common += ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    return ending(
        [
            launch("train_dlrm.py", *flags, launcher=[*common, f"--node-rank={host}"], GLOO_SOCKET_IFNAME=LOOPBACK)
            for host in range(hosts)
        ]
    )


def printed(process):
    """The script's own lines. gloo prints some too, which run into each other."""
    return [
        line for line in finish(process) if line.startswith(("No --", "Training", "Resum", "step", "Saved", "test"))
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="finds torchrun's worker in /proc")
@pytest.mark.exhaustive
def test_two_hosts_survive_a_kill_and_resume_on_three_ranks(tmp_path):
    flags = ["--device=cpu"]
    alone = score(run("train_dlrm.py", *flags), "test AUC")
    flags += ["--checkpoint_dir", tmp_path, "--checkpoint_every=20"]
    with torchrun(2, 1, *flags) as (first, second):
        assert any(line.startswith("Saved") for line in first.stdout), first.stderr.read()
        (worker,) = Path(f"/proc/{second.pid}/task/{second.pid}/children").read_text().split()
        os.kill(int(worker), signal.SIGKILL)
        assert first.wait(120) and second.wait(120)
    with torchrun(1, 3, *flags) as (process,):
        lines = printed(process)
    print(f"AUC {alone} in one process, and {score(lines, 'test AUC')} on two hosts and then three ranks")
    assert "in 3 processes" in lines[1] and lines[2].startswith("Resuming after step") and len(set(lines)) == len(lines)
    assert alone > 0.70 and score(lines, "test AUC") == pytest.approx(alone, abs=0.005)


@pytest.mark.exhaustive
def test_two_hosts_reach_the_auc_of_one_process_and_one_prints():
    alone = score(run("train_dlrm.py", "--device=cpu"), "test AUC")
    with torchrun(2, 1) as (first, second):
        together = score(printed(first), "test AUC")
        assert printed(second) == []
    print(f"AUC {alone} in one process, and {together} on two hosts")
    assert together == pytest.approx(alone, abs=0.005)


# XLA's CPU device cannot span processes. Each of these has a whole mesh, and is told that it is one of two hosts.
TPU_HOST = """
import os, runpy, sys, torch_xla.runtime as xr
xr.process_count, xr.process_index = lambda: 2, lambda: int(os.environ["HOST"])
sys.argv.pop(0)
sys.path.insert(0, os.path.dirname(sys.argv[0]))
runpy.run_path(sys.argv[0], run_name="__main__")
"""


@pytest.mark.xla
@pytest.mark.exhaustive
def test_the_hosts_of_a_mesh_find_each_other_and_share_a_checkpoint(tmp_path):
    alone = score(run("train_dlrm.py", "--device=cpu", *QUICK), "test AUC")
    for more in (["--max_steps=30"], []):
        shared = {"launcher": ["-c", TPU_HOST], "MASTER_PORT": free_port(), "GLOO_SOCKET_IFNAME": LOOPBACK}
        flags = ["train_dlrm.py", *QUICK, *more, "--checkpoint_dir", tmp_path]
        with ending([launch(*flags, devices=2, HOST=host, **shared) for host in "01"]) as (first, second):
            lines = printed(first)
            assert printed(second) == []
    assert "on 2 hosts" in lines[1] and lines[2].startswith("Resuming after step 30,")
    assert score(lines, "test AUC") == pytest.approx(alone, abs=0.005)
    assert {file.name[:5] for file in tmp_path.rglob("*.safetensors")} == {"00000", "00001"}


@pytest.mark.xla
@pytest.mark.parametrize(("kind", "message"), [("CPU", "cannot span"), ("TPU", "once on each, without torchrun")])
def test_xla_refuses_several_workers_on_a_host(kind, message, monkeypatch):
    for name in ("WORLD_SIZE", "LOCAL_WORLD_SIZE", "TORCHELASTIC_RUN_ID"):
        monkeypatch.setenv(name, "2")
    monkeypatch.setattr("torch_xla.runtime.device_type", lambda: kind)
    with pytest.raises(UserError, match=message):
        runtime.start("xla", shard=True)


def test_workers_that_train_apart_may_not_share_a_checkpoint(monkeypatch):
    for name in ("WORLD_SIZE", "TORCHELASTIC_RUN_ID"):
        monkeypatch.setenv(name, "2")
    monkeypatch.setattr(cli, "CHECKPOINT_DIR", SimpleNamespace(value="run"))
    runtime.start("cpu", shard=False)
    with pytest.raises(UserError, match="Start it without torchrun"):
        cli.checkpoints()


def each_block_is_parsed_once(where, folder):
    for length in (0, 1, 7):
        parsed = []

        def block(number, parsed=parsed):
            return lambda: parsed.append(number) or {"x": np.full((number, 2), number)[:, 0]}

        blocks = [rows["x"].tolist() for rows in where.ranks.read(map(block, range(length)))]
        assert blocks == [[number] * number for number in range(length)]
        assert sorted(parsed) == list(range(where.ranks.rank, length, 3))


def a_log_reads_as_in_one_process_and_a_bad_row_stops_all(where, folder):
    click_log.BLOCK_CHARACTERS = 5000
    paths = [f"{folder}/good", f"{folder}/good"]
    np.testing.assert_equal(join(list(click_log.read(paths, where.ranks))), join(list(click_log.read(paths))))
    for name, message in [("bad", "bad, line 101: expected 40 fields"), ("absent", "absent: there is no such file")]:
        with pytest.raises(UserError, match=message):
            list(click_log.read([*paths, f"{folder}/{name}"], where.ranks))


def ranks_that_differ_are_refused(where, folder):
    with pytest.raises(UserError, match="Rank 0 has 0 for --seed, but rank 2 has 1"):
        where.ranks.require_same(lambda: {"--seed": where.ranks.rank // 2})
    with pytest.raises(UserError, match="On rank 1: .*absent: there is no such file"):
        where.ranks.require_same(
            lambda: click_log.check([f"{folder}/{'absent' if where.ranks.rank else 'good'}"]) or {}
        )


def uneven_and_empty_shares_train_as_one_process(where, folder):
    """The batch of 32 does not divide by three, and the last, of 8, leaves two ranks with no sample."""
    trainer = dlrm_trainer(where=where)
    trainer.fit(batches(80), 1, Checkpoints(f"{folder}/run", 9, {}))
    np.testing.assert_allclose(logits(trainer), np.load(f"{folder}/logits.npy"), atol=1e-4)


def on_three_ranks(folder):
    torch.multiprocessing.start_processes(_rank, (folder, free_port()), 3, start_method="fork")


def _rank(rank, folder, port):
    os.environ.update(RANK=str(rank), WORLD_SIZE="3", MASTER_ADDR="127.0.0.1", MASTER_PORT=port, TORCHELASTIC_RUN_ID="")
    where = runtime.start("cpu", shard=True)
    each_block_is_parsed_once(where, folder)
    a_log_reads_as_in_one_process_and_a_bad_row_stops_all(where, folder)
    ranks_that_differ_are_refused(where, folder)
    uneven_and_empty_shares_train_as_one_process(where, folder)
    ranks.disconnect()


def losses(output):
    return [float(line.split()[3]) for line in output.splitlines() if line.startswith("step")]


def test_three_ranks_read_fail_and_train_as_one(tmp_path, capsys):
    (tmp_path / "good").write_text(log := text(cells(clicks(100)), "\t"))
    (tmp_path / "bad").write_text(log + "1\t2\t3\n")
    dlrm_trainer().fit(islice(batches(80), 1), 1, Checkpoints(str(tmp_path / "run"), 9, {}))
    alone = dlrm_trainer()
    alone.fit(batches(80), 1)
    np.save(tmp_path / "logits.npy", logits(alone))
    output = run_child(on_three_ranks, str(tmp_path), timeout=200, OMP_NUM_THREADS="1", GLOO_SOCKET_IFNAME=LOOPBACK)
    assert output.count("Resuming after step 1,") == 1
    assert losses(output) == pytest.approx(losses(capsys.readouterr().out)[-2:], abs=2e-4)
