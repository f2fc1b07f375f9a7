"""A dense optimizer over `model.parameters()` holds the tables too. Tools must meet each of them once."""

import copy
import pickle

import pytest
import torch
from torch import nn

import torch_tpu_embed as te


@pytest.fixture
def parts():
    tables = [te.Embedding(6, 2, optimizer=te.Adagrad(0.1, weight_decay_factor=decay)) for decay in (None, 0.25)]
    model = nn.ModuleList([tables[0], nn.Linear(2, 1), tables[1]])
    dense = torch.optim.Adam(model.parameters())
    optimizer = te.EmbeddingOptimizer(model, dense=dense)
    model[1](model[0](torch.tensor([1])) * model[2](torch.tensor([2]))).sum().backward()
    optimizer.step()
    return model, dense, optimizer


def identities(parameters):
    return list(map(id, parameters))


def test_each_parameter_is_in_one_group(parts):
    model, dense, optimizer = parts
    listed = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    assert identities(listed) == identities([model[0].weight, model[2].weight, model[1].weight, model[1].bias])
    assert identities(dense.param_groups[0]["params"]) == identities(model.parameters())
    saved = optimizer.state_dict()
    assert [group["params"] for group in saved["param_groups"]] == [[0], [1], [2, 3]]
    assert saved["state"][2]["exp_avg"] is dense.state[model[1].weight]["exp_avg"]


def test_changes_to_a_dense_group_reach_its_optimizer(parts):
    model, dense, optimizer = parts
    group, extra = optimizer.param_groups[2], nn.Parameter(torch.ones(1))
    group["lr"] = 0.5
    group.setdefault("initial_lr", 0.25)
    group["params"].append(extra)
    assert (dense.param_groups[0]["lr"], dense.param_groups[0]["initial_lr"]) == (0.5, 0.25)
    assert identities(dense.param_groups[0]["params"]) == identities([*model.parameters(), extra])
    group["params"] = group["params"][:2]
    assert identities(dense.param_groups[0]["params"]) == identities(model.parameters())


def test_copies_of_the_groups_and_the_state_are_plain(parts):
    _, _, optimizer = parts
    group = optimizer.param_groups[2]
    for copied in (copy.deepcopy(group), pickle.loads(pickle.dumps(group))):
        assert type(copied) is dict and type(copied["params"]) is list and copied["lr"] == 0.001
    assert (group | {"lr": 1})["lr"] == 1 and "'lr': 0.001" in repr(group) and "lr: 0.001" in repr(optimizer)
    assert b"torch_tpu_embed" not in pickle.dumps([optimizer.param_groups, optimizer.state])


def test_a_tables_state_is_given_when_asked_for(parts):
    model, _, optimizer = parts
    assert len(optimizer.state) == 2 and optimizer.state.get(torch.ones(1)) is None
    state = optimizer.state[model[2].weight]
    assert list(state) == ["accumulators"]
    assert torch.equal(state["accumulators"], optimizer.state_dict()["state"][1]["accumulators"])
    state["note"] = 1
    assert optimizer.state[model[2].weight]["note"] == 1


def test_the_releases_numbering_loads(parts):
    model, dense, optimizer = parts
    saved, own = copy.deepcopy((optimizer.state_dict(), dense.state_dict()))
    saved["param_groups"][2]["params"] = [2, 3, 4, 5]
    saved["state"] = {0: saved["state"][0], 1: saved["state"][1], 3: own["state"][1], 4: own["state"][2]}
    dense.state.clear()
    optimizer.load_state_dict(saved)
    torch.testing.assert_close(dense.state[model[1].bias], own["state"][2])


def test_groups_have_what_loggers_read(parts):
    _, _, optimizer = parts
    shown = [(group.get("name"), group["weight_decay"]) for group in optimizer.param_groups]
    assert shown == [("Embedding-0", 0), ("Embedding-1", 0.25), (None, 0)]
    saved = optimizer.state_dict()
    saved["param_groups"][:2] = saved["param_groups"][1::-1]
    optimizer.load_state_dict(saved)
    assert [(group.get("name"), group["weight_decay"]) for group in optimizer.param_groups] == shown
