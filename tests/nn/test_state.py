"""State dicts reach the right table, or say that they may not."""

import copy
import io
import warnings

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.nn.utils import prune

import torch_tpu_embed as te
from tests.support import small
from tests.support.devices import run_child
from tests.support.small import flat


def stacked(rule=small.SGD, names="ab", **placement):
    return te.TPUEmbedding([te.FeatureConfig(small.table(name)) for name in names], rule, **placement)


def test_a_table_loads_without_its_parent(device):
    embedding = stacked(device=device)
    nn.ModuleDict({"held": embedding.tables["a"]}).load_state_dict({"held.weight": torch.zeros(6, 1)})
    assert (small.weights(embedding, "a"), small.weights(embedding, "b")) == ([0] * 6, small.ROWS)


@pytest.mark.parametrize("keys", [None, te.Vocabulary()])
def test_a_drop_in_loads_its_own_live_weight(device, keys):
    table = te.Embedding(4, 1, optimizer=te.SGD(), keys=keys, device=device)
    table.write_rows([1, 2], [[10.0], [20.0]])
    table.load_state_dict(table.state_dict(keep_vars=True))
    assert flat(table.read_rows([1, 2])) == [10, 20]


@pytest.mark.parametrize("view", [lambda weight: weight, lambda weight: weight.data, lambda weight: weight[:]])
def test_a_table_loads_the_live_weight_of_its_neighbour(device, view):
    embedding = stacked(device=device)
    embedding.tables["a"].write_rows([0], [[9.0]])
    embedding.load_state_dict(
        embedding.state_dict(keep_vars=True) | {"tables.b.weight": view(embedding.tables["a"].weight)}
    )
    assert [small.weights(embedding, name) for name in "ab"] == [[9, *small.ROWS[1:]]] * 2


@pytest.mark.parametrize("rule", [small.SGD, None])
def test_a_sparse_entry_is_refused_before_any_table_changes(rule):
    embedding = stacked(rule)
    with pytest.raises(RuntimeError, match=r"table 'b'.*to_dense"):
        embedding.load_state_dict(
            {"tables.a.weight": torch.ones(6, 1), "tables.b.weight": torch.ones(6, 1).to_sparse()}
        )
    assert [small.weights(embedding, name) for name in "ab"] == [small.ROWS] * 2


def test_a_load_reports_the_weights_that_it_leaves_out():
    embedding = stacked(None)
    embedding.tables["a"].register_load_state_dict_pre_hook(lambda _, state, *rest: state.clear())
    prune.identity(embedding.tables["b"], "weight")
    result = embedding.load_state_dict(stacked(None).state_dict(), strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (["tables.a.weight"], ["tables.b.weight"])


def state_with_a_step_in_the_first_table(model):
    optimizer = te.EmbeddingOptimizer(model)
    first = model[0](torch.tensor([1])) if isinstance(model, nn.ModuleList) else model([torch.tensor([1])] * 2)[0]
    first.sum().backward()
    optimizer.param_groups[0]["lr"] = 0.25
    optimizer.step()
    return optimizer.state_dict()


def accumulators_and_rates(model, state):
    optimizer = te.EmbeddingOptimizer(model)
    optimizer.load_state_dict(state)
    loaded = optimizer.state_dict()
    return [(flat(loaded["state"][i]["accumulators"][1]), loaded["param_groups"][i]["lr"]) for i in range(2)]


STEPPED, FRESH = ([1.1], 0.25), ([0.1], 0.5)


@pytest.mark.parametrize(("names", "expected"), [("ba", [FRESH, STEPPED]), ("bc", [STEPPED, FRESH])])
def test_an_optimizers_tables_match_by_name_if_the_names_are_the_same(names, expected):
    state = state_with_a_step_in_the_first_table(stacked(te.Adagrad(0.5)))
    assert accumulators_and_rates(stacked(te.Adagrad(0.5), names), state) == expected


def test_an_optimizers_tables_of_one_name_match_by_position():
    def make():
        return nn.ModuleList(te.Embedding(6, 1, optimizer=te.Adagrad(0.5)) for _ in range(2))

    assert accumulators_and_rates(make(), state_with_a_step_in_the_first_table(make())) == [STEPPED, FRESH]


@pytest.mark.parametrize("way", ["checkpoint", "state dict"])
def test_a_renamed_feature_that_renumbers_unnamed_tables_warns(way, tmp_path):
    def make(item):
        return te.TPUEmbedding({key: te.FeatureConfig(te.TableConfig(6, 1)) for key in ("user", item)}, small.SGD)

    def load(model):
        te.load(model, tmp_path) if way == "checkpoint" else model.load_state_dict(make("item").state_dict())

    te.save(make("item"), tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        load(make("item"))
    with pytest.warns(UserWarning) as caught:
        load(make("video"))
    assert "['user'], but had other features when it was saved: ['item']" in str(caught[0].message)


@pytest.mark.parametrize("steps", [0, 1])
def test_a_callable_rate_does_not_replace_a_number(steps):
    called = small.embedding(rule=te.SGD(lambda: 0.25))
    saved, optimizer = te.EmbeddingOptimizer(called), te.EmbeddingOptimizer(small.embedding(rule=te.SGD(0.5)))
    for _ in range(steps):
        called(torch.tensor([1])).sum().backward()
        saved.step()
    optimizer.load_state_dict(saved.state_dict())
    assert optimizer.param_groups[0]["lr"] == 0.5


def test_a_rate_of_zero_replaces_a_number():
    optimizer = te.EmbeddingOptimizer(small.embedding(rule=te.SGD(0.5)))
    optimizer.load_state_dict(te.EmbeddingOptimizer(small.embedding(rule=te.SGD(0))).state_dict())
    assert optimizer.param_groups[0]["lr"] == 0


def test_a_stacked_table_is_saved_alone_and_shares_its_memory(tmp_path):
    tables = [te.TableConfig(6, 4, name="small"), te.TableConfig(200_000, 4, name="large")]
    embedding = te.TPUEmbedding([te.FeatureConfig(table) for table in tables], te.Adagrad())
    safetensors.torch.save_model(embedding, str(tmp_path / "model.safetensors"))
    values, file = embedding.state_dict()["tables.small.weight"], io.BytesIO()
    torch.save(values, file)
    assert file.tell() < 4000
    assert torch.equal(safetensors.torch.load_file(tmp_path / "model.safetensors")["tables.small.weight"], values)
    values.fill_(7)
    assert flat(embedding([torch.tensor([2])] * 2)[0]) == [7] * 4


def test_assigning_one_table_leaves_the_memory_of_the_others():
    embedding = stacked()
    view, optimizer = embedding.state_dict()["tables.b.weight"], te.EmbeddingOptimizer(embedding)
    embedding.tables["a"].weight.data = torch.zeros(6, 1)
    sum(embedding([torch.tensor([1])] * 2)).backward()
    optimizer.step()
    assert flat(view) == [1, 1.9, 3, 4, 5, 6] and small.weights(embedding, "a") == [0, -0.1, 0, 0, 0, 0]


def test_assigning_under_inference_mode(device):
    table = te.Embedding(6, 1, optimizer=small.SGD, device=device)
    with torch.inference_mode():
        table.weight.data = small.values()
    optimizer = te.EmbeddingOptimizer(table)
    table(torch.tensor([1])).sum().backward()
    optimizer.step()
    assert small.weights(table) == [1, 1.9, 3, 4, 5, 6]


def train_once(_, model):
    optimizer = te.EmbeddingOptimizer(model, dense=torch.optim.SGD(model.parameters(), 0.1))
    model(torch.tensor([1])).sum().backward()
    optimizer.step()


def check_key_7(_, table, wanted):
    optimizer = te.EmbeddingOptimizer(table)
    table(torch.tensor([7])).sum().backward()
    with pytest.raises(RuntimeError, match="would miss this step"):
        optimizer.step()
    assert table.read_rows([7]).tolist() == wanted
    train_once(None, own := copy.deepcopy(table))
    assert sorted(own.keys().tolist()) == [1, 7]


def send_a_vocabulary_to_a_spawned_process():
    table = te.Embedding(8, 2, optimizer=te.Adagrad(), keys=te.Vocabulary())
    torch.multiprocessing.spawn(check_key_7, (table, table(torch.tensor([7])).tolist()))


def test_a_spawned_process_reads_a_vocabulary_and_trains_only_its_own_copy():
    run_child(send_a_vocabulary_to_a_spawned_process)


def train_in_a_spawned_process():
    model = nn.Sequential(small.embedding(rule=te.Adagrad(0.1, initial_accumulator_value=3)), nn.Linear(1, 1, False))
    nn.init.ones_(model[1].weight)
    torch.multiprocessing.spawn(train_once, (model.share_memory(),))
    assert flat(model[1].weight) == [0.8] and small.weights(model[0]) == [1, 1.95, 3, 4, 5, 6]
    assert flat(model[0].slots("t")["accumulators"]) == [3, 4, 3, 3, 3, 3]


@pytest.mark.exhaustive
def test_shared_memory_is_trained_by_a_spawned_process():
    run_child(train_in_a_spawned_process)
