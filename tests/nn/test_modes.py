"""Tables under torch's global modes, in several threads, and when a step is interrupted."""

import copy
import pickle
import tempfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import torch_tpu_embed as te
from tests.support import small
from tests.support.devices import Counters, run_child
from tests.support.small import flat
from torch_tpu_embed._core.row_stack import RowStack

ONE = torch.tensor([1])


def drop_in(device="cpu", rule=small.SGD):
    return te.Embedding.from_pretrained(small.values(), freeze=False, optimizer=rule, device=device)


@pytest.mark.parametrize("way", ["autograd", "queue"])
def test_no_row_steps_twice_after_an_interrupted_step(way, device, monkeypatch):
    rules = [small.SGD, te.SGD(0.1, clipvalue=9)]
    features = [te.FeatureConfig(small.table(name, optimizer=rule)) for name, rule in zip("ab", rules)]
    embedding = te.TPUEmbedding(features, device=device)
    optimizer, update = te.EmbeddingOptimizer(embedding), RowStack.update

    def interrupted(*arguments):
        update(*arguments)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RowStack, "update", interrupted)
        if way == "autograd":
            sum(embedding([ONE, ONE])).backward()
            optimizer.step()
        else:
            embedding.enqueue([ONE, ONE])
            embedding.apply_gradients([torch.ones_like(one) for one in embedding.dequeue()])
    with pytest.warns(UserWarning, match="was interrupted"):
        optimizer.step()
    assert small.weights(embedding, "a") == [1, 1.9, 3, 4, 5, 6]
    assert small.weights(embedding, "b") == [1, 1.9 if way == "autograd" else 2, 3, 4, 5, 6]


def test_an_interrupted_step_counts_once_for_each_table(monkeypatch):
    rules = [te.Adam(0.1, bias_correction=True, epsilon=epsilon) for epsilon in (1e-7, 1e-8)]
    embedding = te.TPUEmbedding([te.FeatureConfig(small.table(name, optimizer=one)) for name, one in zip("ab", rules)])
    optimizer, merge = te.EmbeddingOptimizer(embedding), RowStack.merge_for_update

    def interrupted(stack, contributions):
        if stack.plan.tables == (1,):
            raise KeyboardInterrupt
        return merge(stack, contributions)

    sum(embedding([ONE, ONE])).backward()
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(RowStack, "merge_for_update", interrupted)
        optimizer.step()
    with pytest.warns(UserWarning, match="was interrupted"):
        optimizer.step()
    assert [state["step"] for state in optimizer.state_dict()["state"].values()] == [1, 1]
    assert small.weights(embedding, "a") == [1, 1.9, 3, 4, 5, 6] == small.weights(embedding, "b")


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda one: pickle.loads(pickle.dumps(one))], ids=["copy", "pickle"])
def test_a_copy_from_inference_mode_trains(copied):
    table = drop_in()
    with torch.inference_mode():
        twin = copied(table)
    optimizer = te.EmbeddingOptimizer(twin.requires_grad_(False).requires_grad_(True))
    twin(ONE).sum().backward()
    optimizer.step()
    assert small.weights(twin) == [1, 1.9, 3, 4, 5, 6] and small.weights(table) == small.ROWS


@pytest.mark.parametrize("rule", [None, small.SGD])
def test_a_table_is_made_of_a_tensor_from_inference_mode(rule):
    with torch.inference_mode():
        values = small.values()
    assert small.weights(te.Embedding.from_pretrained(values, optimizer=rule)) == small.ROWS


def test_a_parameter_from_inference_mode_is_assigned():
    table = drop_in()
    with torch.inference_mode():
        table.weight = nn.Parameter(torch.zeros(6, 1))
    assert small.weights(table) == [0] * 6


@pytest.mark.parametrize("rule", [small.SGD, None])
def test_a_table_that_went_to_meta_starts_as_one_made_there(rule):
    def filled(table):
        torch.manual_seed(1)
        return table.to_empty(device="cpu").weight.detach()

    moved, made = (te.Embedding(50, 4, padding_idx=2, optimizer=rule, device=where) for where in ("cpu", "meta"))
    values = filled(moved.to("meta"))
    assert torch.equal(values, filled(made)) and not values[2].any() and 0.8 < values.std() < 1.2


def test_a_view_keeps_the_index_that_it_was_taken_with(device):
    table, index = drop_in(device), torch.tensor(1)
    optimizer, view = te.EmbeddingOptimizer(table), table.weight[index]
    index.fill_(4)
    view.sum().backward()
    optimizer.step()
    assert small.weights(table) == [1, 1.9, 3, 4, 5, 6]


@pytest.mark.parametrize("read", [lambda table: table(ONE), lambda table: table.weight[1]], ids=["lookup", "weight"])
def test_a_table_that_is_frozen_during_backward_gets_nothing(read, device):
    table = drop_in(device)
    optimizer, row = te.EmbeddingOptimizer(table), read(table)
    table.requires_grad_(False)
    row.sum().backward()
    table.requires_grad_(True)
    optimizer.step()
    assert small.weights(table) == small.ROWS


@pytest.mark.parametrize("read", [lambda table: table(ONE), lambda table: table.weight[1]], ids=["lookup", "weight"])
def test_the_gradients_of_all_threads_arrive(read):
    table = drop_in(rule=te.SGD(1.0))
    optimizer = te.EmbeddingOptimizer(table)
    with ThreadPoolExecutor(4) as threads:
        list(threads.map(lambda _: read(table).sum().backward(), range(1000)))
    optimizer.step()
    assert small.weights(table) == [1, -998, 3, 4, 5, 6]


def test_threads_with_a_model_each_do_not_meet():
    def work(number):
        table = drop_in()
        for step in range(100):
            held = [table.weight for _ in range(5)]
            table.weight.data = torch.full((6, 1), float(number + step))
            assert all(one[0] == number + step for one in held)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(work, range(4)))


def build_under_a_default_device():
    with torch.device("xla"):
        tables = [te.Embedding(6, 1, optimizer=small.SGD), te.Embedding(6, 1), te.EmbeddingBag(6, 1, padding_idx=0)]
        tables.append(te.TPUEmbedding(te.FeatureConfig(te.TableConfig(6, 1)), small.SGD))
    for table in tables:
        rows = table(torch.tensor([[1]]))
        assert rows.device.type == "xla" and flat(rows) == next(iter(table.state_dict().values()))[1].tolist()
    torch.set_default_device("xla")
    for rule in (
        small.SGD,
        te.CustomRule(lambda rows, slots, gradient, rate: (rows - rate * gradient, slots), {}, 0.1),
    ):
        table = drop_in("xla", rule=rule)
        optimizer = te.EmbeddingOptimizer(table, max_grad_norm=2.0)
        (table(ONE) + table(torch.tensor([2])) * 0).sum().backward()
        optimizer.step()
        with tempfile.TemporaryDirectory() as folder:
            te.save(table, folder)
            te.load(loaded := drop_in("xla", rule=rule), folder)
        assert small.weights(loaded) == [1, 1.9, 3, 4, 5, 6]
        assert flat(loaded.top_k(torch.ones(1, 1), 2)[1]) == [5, 4] and flat(loaded.read_rows([0])) == [1]
    torch.set_default_device(None)
    assert te.Embedding(6, 1, optimizer=small.SGD).weight.device.type == "cpu"


@pytest.mark.xla
def test_a_default_device_in_a_fresh_process():
    run_child(build_under_a_default_device)


@pytest.mark.parametrize("default", [torch.float16, torch.float64])
def test_the_default_dtype_reaches_no_slot_rate_or_sum(default, device):
    values, gradient = small.values(), torch.tensor([[0.0], [1e-4]])
    torch.set_default_dtype(default)
    try:
        rule = te.Adagrad(0.1001, initial_accumulator_value=1e-8)
        table = te.Embedding.from_pretrained(values, freeze=False, optimizer=rule, device=device)
        optimizer = te.EmbeddingOptimizer(table)
        table(torch.tensor([0, 1])).backward(gradient.to(device))
        norm = te.clip_grad_norm_(table, 1.0)
        optimizer.step()
    finally:
        torch.set_default_dtype(torch.float32)
    assert small.weights(table) == [1, 2 - 0.1001 / 2**0.5, 3, 4, 5, 6] and flat(1e4 * norm) == [1]


@pytest.mark.xla
@pytest.mark.parametrize("where", ["cpu", "xla"], ids=["host ids", "device ids"])
def test_evaluation_with_no_sync_stops_compiling(where):
    model = nn.Sequential(te.Embedding(100, 4, optimizer=small.SGD), nn.Linear(4, 1)).to("xla")
    counters = Counters()
    with torch.no_grad():
        for _ in range(30):
            model(torch.randint(100, (8,)).to(where)).sum().item()
    assert counters.compiles <= 2


@pytest.mark.xla
@pytest.mark.parametrize("count", [60, pytest.param(1000, marks=pytest.mark.exhaustive)])
def test_the_memory_of_small_tables_grows_with_their_data(count):
    from torch_tpu_embed._modules.table_module import table_ref

    tables = [te.Embedding(100, 16, optimizer=te.Adagrad(), device="xla") for _ in range(count)]
    stores = [table_ref(table).stored_table.rows.stack.store for table in tables]
    assert sum(one.nbytes for store in stores for one in store.tensors()) <= 2 * count * (100 * 16 * 4 * 2)
