"""Copies on one thread while another trains."""

import copy
import multiprocessing
import sys
import threading
from concurrent.futures import ThreadPoolExecutor, wait
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import pytest
import torch

import torch_tpu_embed as te
from tests.moments import support
from tests.moments.support import COPIES, Model, Run, counts
from torch_tpu_embed._checkpoint.folder import DiskFolder
from torch_tpu_embed._core import device_lock, transfer
from torch_tpu_embed._modules.table_module import TableModule

PATIENCE = 120  # seconds after which a thread counts as hung
A_WHILE = 0.2  # seconds in which a thread that should be waiting must not finish


@pytest.fixture
def pool(monkeypatch):
    """Threads that take turns often, and copies that take many blocks."""
    monkeypatch.setattr(transfer, "BLOCK_BYTES", 16 * 512)
    interval, threads = sys.getswitchinterval(), ThreadPoolExecutor(4)
    sys.setswitchinterval(1e-5)
    yield threads
    sys.setswitchinterval(interval)
    threads.shutdown(wait=False)


def copy_while_training(pool, run, take_copy, count):
    has_stepped = threading.Event()

    def take_copies():
        checks = []
        for _ in range(count):
            has_stepped.clear()
            assert has_stepped.wait(PATIENCE)
            checks.append(take_copy(run))
        return checks

    copying = pool.submit(take_copies)
    while not copying.done():
        run.step()
        has_stepped.set()
    for check in copying.result():
        check()
    support.assert_one_moment(run.model)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 10))])
@pytest.mark.parametrize("take_copy", COPIES)
def test_a_copy_is_of_one_moment(pool, take_copy, seed):
    copy_while_training(pool, Run(seed, steps=4, min_count=1 + seed % 2), take_copy, 15)


@pytest.mark.xla
@pytest.mark.parametrize("take_copy", [support.save, support.unconvert, support.state_dict, support.read_rows])
def test_a_copy_on_xla_is_of_one_moment(pool, take_copy, monkeypatch):
    monkeypatch.setattr(device_lock, "IDLE_SECONDS", PATIENCE)  # A compile may be slow on a busy machine.
    copy_while_training(pool, Run(steps=4, device="xla"), take_copy, 5)


@pytest.mark.xla
@pytest.mark.parametrize("take_copy", [support.save, support.unconvert])
def test_a_copy_of_host_tables_below_dense_layers_on_xla_is_of_one_moment(pool, take_copy, monkeypatch):
    monkeypatch.setattr(device_lock, "IDLE_SECONDS", PATIENCE)
    copy_while_training(pool, Run(steps=4, dense_device="xla"), take_copy, 10)


@pytest.mark.xla
@pytest.mark.parametrize("take_copy", [support.deepcopy, support.pickled, support.torch_save])
def test_a_deepcopy_or_a_pickle_on_xla_is_refused_beside_training(pool, take_copy, monkeypatch):
    monkeypatch.setattr(device_lock, "IDLE_SECONDS", PATIENCE)
    run = Run(steps=4, device="xla")
    with pytest.raises(RuntimeError, match="Use torch_tpu_embed.save or unconvert"):
        copy_while_training(pool, run, take_copy, 1)
    monkeypatch.setattr(device_lock, "IDLE_SECONDS", A_WHILE)
    pool.submit(take_copy, run).result(PATIENCE)()


def test_a_copy_of_a_part_that_refers_to_the_whole_does_not_deadlock(pool):
    def unconvert_a_part(run):
        served = te.unconvert(run.model.counters[1])
        return lambda: counts(served.weight[support.ENDS]).pop()

    run = Run(steps=1)
    run.model.counters[1].register_forward_hook(run.model.ignore)
    copy_while_training(pool, run, unconvert_a_part, 40)


def test_two_copies_that_wait_for_each_other_do_not_deadlock(pool):
    tables, both_are_inside = [te.Embedding(2, 1, optimizer=te.SGD()) for _ in range(2)], threading.Barrier(2)

    class Reader:
        def __init__(self, other):
            self.other = other

        def __deepcopy__(self, memo):
            both_are_inside.wait(PATIENCE)
            return self.other.read_rows([0])

    tables[0].reader, tables[1].reader = Reader(tables[1]), Reader(tables[0])
    errors = [future.exception(PATIENCE) for future in [pool.submit(te.unconvert, table) for table in tables]]
    assert sorted("Run one at a time" in str(error) for error in errors) == [False, True] and None in errors


@pytest.mark.parametrize("take_copy", [te.unconvert, copy.deepcopy])
def test_tables_with_no_rule_are_copied_between_steps(pool, monkeypatch, take_copy):
    model = torch.nn.ModuleList([te.Embedding(2, 1, optimizer=te.SGD()), te.Embedding(2, 1, _weight=torch.zeros(2, 1))])
    optimizer = te.EmbeddingOptimizer(model, dense=torch.optim.Adagrad(model[1].parameters(), lr=1.0))
    model[1](torch.arange(2)).sum().backward()
    pause = Pause(monkeypatch, torch.optim.Adagrad, "step")
    stepping = pool.submit(optimizer.step)
    pause.wait()
    copying = pool.submit(take_copy, model[1])
    assert not wait([copying], A_WHILE).done
    pause.go()
    stepping.result(PATIENCE)
    assert counts(copying.result(PATIENCE).weight) == {-1}


@pytest.mark.parametrize("rule", [None, te.SGD()])
def test_a_deepcopy_beside_a_load_has_the_loaded_rows_and_the_hooks(pool, monkeypatch, rule):
    embedding, seen = te.TPUEmbedding([te.FeatureConfig(te.TableConfig(2, 1, name="a"))], rule), []
    embedding.tables["a"].register_load_state_dict_pre_hook(lambda *_: seen.append("hook"))
    pause = Pause(monkeypatch, TableModule, "_load_from_state_dict")
    loading = pool.submit(embedding.load_state_dict, {"tables.a.weight": torch.ones(2, 1)})
    pause.wait()
    copying = pool.submit(copy.deepcopy, embedding)
    assert not wait([copying], A_WHILE).done
    pause.go()
    loading.result(PATIENCE)
    twin = copying.result(PATIENCE)
    twin.load_state_dict(twin.state_dict())
    assert counts(twin.tables["a"].weight) == {1} and seen == ["hook"] * 2


@pytest.mark.parametrize("rule", [None, te.SGD()])
def test_a_vocabulary_that_is_sent_to_another_process_shares_no_rows(rule):
    table = te.Embedding(2, 1, optimizer=rule, keys=te.Vocabulary())
    table.write_rows([1, 2], [[1.0], [2.0]])
    message = ForkingPickler.dumps(table)
    table.write_rows([100, 200], [[100.0], [200.0]])
    for one in (ForkingPickler.loads(message), table):
        assert one.read_rows(one.keys()).flatten().tolist() == one.keys().tolist()


@pytest.mark.xla
def test_a_copy_on_xla_does_not_wait_for_a_thread_that_has_stopped_training(pool, monkeypatch):
    monkeypatch.setattr(device_lock, "IDLE_SECONDS", A_WHILE)
    pool.submit(support.save, Run(steps=1, device="xla")).result(PATIENCE)()


@pytest.mark.parametrize("take_copy", [copy.deepcopy, lambda table: table.state_dict()])
def test_a_vocabulary_with_no_rule_is_copied_with_its_rows(pool, take_copy):
    def make():
        return te.Embedding(8, 2, keys=te.Vocabulary())

    table, first = make(), 1
    copying = pool.submit(lambda: [take_copy(table) for _ in range(40)])
    while not copying.done():
        keys = torch.arange(first := first + 5, first + 5)
        table.write_rows(keys, keys[:, None].expand(-1, 2))
    for taken in copying.result():
        (twin := make()).load_state_dict(taken if isinstance(taken, dict) else taken.state_dict())
        assert twin.read_rows(twin.keys())[:, 0].tolist() == twin.keys().tolist()


class Pause:
    """Holds a thread inside a method until `go`."""

    def __init__(self, monkeypatch, owner, name):
        self._arrived, self._may_go, method = threading.Event(), threading.Event(), getattr(owner, name)

        def paused(*args, **kwargs):
            if not self._arrived.is_set():
                self._arrived.set()
                assert self._may_go.wait(PATIENCE)
            return method(*args, **kwargs)

        monkeypatch.setattr(owner, name, paused)

    def wait(self):
        assert self._arrived.wait(PATIENCE)

    def go(self):
        self._may_go.set()


def test_a_save_holds_up_training_but_not_evaluation_or_other_models(pool, monkeypatch, tmp_path):
    run, other, pause = Run(steps=3), Run(), Pause(monkeypatch, DiskFolder, "write")
    keys = run.table.keys()
    saving = pool.submit(te.save, run.model, tmp_path)
    pause.wait()
    stepping = pool.submit(run.step)
    assert not wait([stepping], A_WHILE).done
    assert pool.submit(torch.no_grad()(run.model.keyed), [keys, keys]).result(PATIENCE)[0][:, 0].equal(keys.float())
    pool.submit(other.step).result(PATIENCE)
    pause.go()
    saving.result(PATIENCE), stepping.result(PATIENCE)
    te.load(loaded := Model(), tmp_path)
    assert counts(loaded.dense) == {3} and counts(run.model.dense) == {4}


def test_training_goes_on_while_a_save_removes_older_files(pool, monkeypatch, tmp_path):
    te.save((run := Run(steps=1)).model, tmp_path)
    pause = Pause(monkeypatch, DiskFolder, "remove")
    saving = pool.submit(te.save, run.model, tmp_path)
    pause.wait()
    pool.submit(run.step).result(PATIENCE)
    pause.go()
    saving.result(PATIENCE)
    assert len(list(tmp_path.iterdir())) == 2


def test_saves_and_loads_take_turns_at_a_folder_under_any_name(pool, monkeypatch, tmp_path):
    (folder := tmp_path / "run").mkdir()
    (tmp_path / "link").symlink_to(folder)
    pause, loaded = Pause(monkeypatch, DiskFolder, "publish"), Model()
    first = pool.submit(te.save, Run(steps=1).model, folder)
    pause.wait()
    later = [pool.submit(te.save, Run(steps=2).model, f"file://{tmp_path}/link/"), pool.submit(te.load, loaded, folder)]
    assert not wait(later, A_WHILE).done
    pause.go()
    for future in (first, *later):
        future.result(PATIENCE)
    assert counts(loaded.dense) in ({1}, {2})
    te.load(loaded, folder)
    assert counts(loaded.dense) == {2}


def test_a_lookup_waits_for_a_load(pool, monkeypatch, tmp_path):
    te.save(Run(steps=2).model.counters, tmp_path)
    counters, pause = Model().counters, Pause(monkeypatch, transfer, "write_rows")
    loading = pool.submit(te.load, counters, tmp_path)
    pause.wait()
    looking_up = pool.submit(counters[1], support.ENDS)
    assert not wait([looking_up], A_WHILE).done
    pause.go()
    loading.result(PATIENCE)
    assert counts(looking_up.result(PATIENCE)) == {2}


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_child_that_is_forked_during_a_save_can_use_the_tables(pool, monkeypatch, tmp_path):
    run, pause = Run(steps=3), Pause(monkeypatch, DiskFolder, "write")
    saving = pool.submit(te.save, run.model, tmp_path)
    pause.wait()
    child = multiprocessing.get_context("fork").Process(target=lambda: support.state_dict(run)())
    child.start()
    pause.go()
    saving.result(PATIENCE)
    child.join(PATIENCE)
    child.kill()
    assert child.exitcode == 0


def test_a_deepcopy_copies_a_table_no_more_often_than_it_must():
    table = te.Embedding(1000, 8, optimizer=te.SGD())
    with mock.patch.object(
        torch.Tensor, "__deepcopy__", autospec=True, side_effect=torch.Tensor.__deepcopy__
    ) as copies:
        twin = copy.deepcopy(table)
    assert not [call for call in copies.call_args_list if call.args[0].numel()] and twin.weight.equal(table.weight)
