"""`Adam(bias_correction=True)`, against torch's optimizers, and its count of steps wherever tables are saved."""

import copy
import json
import pickle
from pathlib import Path

import pytest
import torch
from torch import nn

import torch_tpu_embed as te
from tests.support.devices import Counters, sync

SPARSE_ADAM = {"epsilon": 1e-8, "sum_inside_sqrt": False, "bias_correction": True}
BATCHES = [[1, 1, 3], [0, 3, 4], [5, 5, 5], [1, 2, 3], [4, 0, 0], [2, 2, 1]]
START = torch.linspace(-1, 1, 18).view(6, 3)


def make(device="cpu", rate=0.1, **options):
    rule = te.Adam(rate, **SPARSE_ADAM | options)
    table = te.Embedding.from_pretrained(START.clone(), freeze=False, optimizer=rule, device=device)
    return table, te.EmbeddingOptimizer(table)


def train(table, optimizer, batches, scheduler=None):
    for ids in batches:
        optimizer.zero_grad()
        table(torch.tensor(ids)).sin().sum().backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
        sync(table.weight.device)
    return table.state_dict()["weight"].clone()


def reference(batches):
    stock = nn.Embedding.from_pretrained(START.clone(), freeze=False, sparse=True)
    return train(stock, torch.optim.SparseAdam(stock.parameters(), 0.1), batches)


def count(optimizer, number=0):
    return optimizer.state_dict()["state"][number]["step"]


def test_it_gives_sparse_adams_numbers(device):
    table, optimizer = make(device)
    torch.testing.assert_close(train(table, optimizer, BATCHES), reference(BATCHES))
    assert optimizer.param_groups[0]["lr"] == 0.1 and count(optimizer) == len(BATCHES)


def test_it_combines_with_the_sum_inside_the_root():
    table, optimizer = make(rate=lambda: 0.1, sum_inside_sqrt=True, epsilon=0.1)
    gradient = START[2].cos()
    step = 0.1 * (0.001**0.5 / 0.1) * (0.1 * gradient) / (0.001 * gradient**2 + 0.01).sqrt()
    torch.testing.assert_close(train(table, optimizer, [[2]])[2], START[2] - step)


def test_a_decay_that_follows_the_rate_is_adamws(device):
    decay = {"weight_decay_factor": 0.5, "multiply_weight_decay_factor_by_learning_rate": True}
    stock = nn.Embedding.from_pretrained(START.clone(), freeze=False)
    pairs = (
        make(device, lazy_adam=False, **decay),
        (stock, torch.optim.AdamW(stock.parameters(), 0.1, weight_decay=0.5)),
    )
    ours, theirs = (
        train(table, optimizer, BATCHES, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 4))
        for table, optimizer in pairs
    )
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=1e-5)


def test_each_table_of_a_stack_has_its_own_count_and_decay(device):
    decay = {"weight_decay_factor": 0.5, "multiply_weight_decay_factor_by_learning_rate": True}
    options = {"a": decay, "b": {}, "c": {"bias_correction": False}}
    tables = {k: te.TableConfig(6, 3, START, te.Adam(0.1, **SPARSE_ADAM | v), name=k) for k, v in options.items()}
    embedding = te.TPUEmbedding({name: te.FeatureConfig(table) for name, table in tables.items()}, device=device)
    optimizer = te.EmbeddingOptimizer(embedding)
    for step, ids in enumerate(BATCHES[:4]):
        embedding.tables["b"].requires_grad_(step >= 2)
        sum(one.sin().sum() for one in embedding(dict.fromkeys("abc", torch.tensor(ids))).values()).backward()
        optimizer.step()
        optimizer.step()  # It has no gradients, so it is not counted.
        sync(device)
    assert [state.get("step") for state in optimizer.state_dict()["state"].values()] == [4, 2, None]
    for name, batches in {"a": BATCHES[:4], "b": BATCHES[2:4], "c": BATCHES[:4]}.items():
        alone = train(*make(**options[name]), batches)
        torch.testing.assert_close(embedding.state_dict()[f"tables.{name}.weight"], alone)
    assert torch.equal(train(*make(**decay), [[1]])[2:], START[2:])


def test_apply_gradients_counts_too():
    embedding = te.TPUEmbedding(te.FeatureConfig(te.TableConfig(6, 3, START)), te.Adam(0.1, **SPARSE_ADAM))
    for ids in BATCHES:
        embedding.enqueue(torch.tensor(ids))
        embedding.apply_gradients(embedding.dequeue().detach().cos())
    torch.testing.assert_close(embedding.state_dict()["tables.table_0.weight"], reference(BATCHES))


@pytest.mark.xla
def test_the_count_and_the_decay_compile_nothing():
    table, optimizer = make("xla", weight_decay_factor=0.5, multiply_weight_decay_factor_by_learning_rate=True)
    train(table, optimizer, BATCHES[:2])
    counters = Counters()
    train(table, optimizer, BATCHES, torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 4))
    assert (counters.compiles, counters.fallbacks) == (0, [])


def through_state_dicts(table, optimizer, path, **options):
    new, new_optimizer = make(**options)
    new.load_state_dict(table.state_dict())
    new_optimizer.load_state_dict(optimizer.state_dict())
    return new, new_optimizer


def through_a_checkpoint(table, optimizer, path, **options):
    new, new_optimizer = make(**options)
    train(new, new_optimizer, BATCHES[:1])
    te.save(table, path)
    te.load(new, path)
    return new, new_optimizer


@pytest.mark.parametrize(
    "resume",
    [
        through_state_dicts,
        through_a_checkpoint,
        pytest.param(lambda table, optimizer, path: pickle.loads(pickle.dumps((table, optimizer))), id="pickle"),
        pytest.param(lambda table, optimizer, path: copy.deepcopy((table, optimizer)), id="deepcopy"),
        pytest.param(lambda table, optimizer, path: (table, te.EmbeddingOptimizer(table)), id="new optimizer"),
    ],
)
def test_a_run_resumes_exactly(resume, tmp_path):
    table, optimizer = make()
    train(table, optimizer, BATCHES[:3])
    assert torch.equal(train(*resume(table, optimizer, tmp_path), BATCHES[3:]), train(*make(), BATCHES))


def test_a_stored_checkpoint_resumes():
    table, optimizer = make()
    te.load(table, Path(__file__).parent / "checkpoint" / "counted_steps")
    torch.testing.assert_close(train(table, optimizer, BATCHES[3:]), reference(BATCHES))


@pytest.mark.parametrize("resume", [through_state_dicts, through_a_checkpoint])
def test_state_with_no_count_starts_it_afresh(resume, tmp_path):
    table, optimizer = make(bias_correction=False)
    train(table, optimizer, BATCHES[:3])
    with pytest.warns(UserWarning, match="no count of steps"):
        _, resumed = resume(table, optimizer, tmp_path)
    assert count(resumed) == 0


@pytest.mark.parametrize("resume", [through_state_dicts, through_a_checkpoint])
def test_without_it_no_count_is_kept_or_saved(resume, tmp_path):
    table, optimizer = make()
    train(table, optimizer, BATCHES[:3])
    table, optimizer = resume(table, optimizer, tmp_path, bias_correction=False)
    te.save(table, tmp_path)
    assert list(optimizer.state_dict()["state"][0]) == ["momenta", "velocities"]
    assert "steps" not in json.loads((tmp_path / "te-manifest.json").read_text())["tables"][0]


def test_the_count_restarts_with_the_slots(tmp_path):
    table, optimizer = make()
    te.save(nn.Embedding(6, 3), tmp_path)

    def load_weights():
        with pytest.warns(UserWarning, match="start afresh"):
            te.load(table, tmp_path)

    for restart in (table.reset_parameters, load_weights, lambda: table.to("meta").to_empty(device="cpu")):
        train(table, optimizer, BATCHES[:1])
        restart()
        assert count(optimizer) == 0


@pytest.mark.parametrize("step", [-1, 1.5, "3", torch.tensor(1.5), torch.ones(2)])
def test_a_bad_count_changes_nothing(step):
    table, optimizer = make()
    saved = copy.deepcopy(optimizer.state_dict())
    train(table, optimizer, BATCHES[:3])
    saved["state"][0]["step"] = step
    with pytest.raises(ValueError, match="count of steps of table 'Embedding'"):
        optimizer.load_state_dict(saved)
    assert torch.equal(train(table, optimizer, BATCHES[3:]), train(*make(), BATCHES))


def test_it_must_be_a_boolean():
    with pytest.raises(ValueError, match="bias_correction must be a boolean"):
        te.Adam(bias_correction=1)
