import copy
import io
import warnings

import pytest
import torch
from torch import nn

import torch_tpu_embed as te
from tests.support import small
from tests.support.devices import sync
from tests.support.small import flat
from torch_tpu_embed._tensors.gradient import rows_in

IDS = torch.tensor([1, 1, 3])
STEPPED = [1, 1.8, 3, 3.9, 5, 6]


def two_tables(device, first=small.SGD, second=small.SGD):
    """Two tables that share a stack."""
    tables = [small.table("a", optimizer=first), small.table("b", optimizer=second)]
    return te.TPUEmbedding([te.FeatureConfig(table) for table in tables], device=device)


def with_head(device, rule=small.SGD):
    torch.manual_seed(0)
    return nn.Sequential(small.embedding(rule=rule), nn.Linear(1, 1)).to(device)


def test_rows_step_in_step_and_only_once(device):
    embedding = small.embedding(device)
    optimizer = te.EmbeddingOptimizer(embedding)
    embedding(torch.tensor([5]))
    embedding(IDS).sum().backward()
    assert small.weights(embedding) == small.ROWS
    assert [flat(p.grad) for p in embedding.parameters()] == [[0, 2, 0, 1, 0, 0]]
    optimizer.step()
    optimizer.step()
    assert small.weights(embedding) == STEPPED


def test_backwards_merge_into_one_update(device):
    embedding = small.embedding(device, te.Adagrad(0.1, initial_accumulator_value=0, epsilon=1e-10))
    optimizer = te.EmbeddingOptimizer(embedding)
    for _ in range(2):
        embedding(torch.tensor([0])).sum().backward()
        sync(device)
    optimizer.step()
    assert small.weights(embedding) == [0.9, *small.ROWS[1:]]


def test_features_of_one_table_differ_in_batch_size_and_merge(device):
    table = small.table()
    embedding = te.TPUEmbedding([te.FeatureConfig(table)] * 2, te.Adagrad(1.0), device=device)
    optimizer = te.EmbeddingOptimizer(embedding)
    users, items = embedding([torch.tensor([0, 1]), torch.tensor([1, 2, 2, 2])])
    assert (len(users), len(items)) == (2, 4)
    (users.sum() + items.sum()).backward()
    optimizer.step()
    assert flat(embedding.slots("t")["accumulators"]) == [1.1, 4.1, 9.1, 0.1, 0.1, 0.1]


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("holder", ["optimizer", "module", "dense", "foreach"])
def test_any_zero_grad_discards(device, holder, set_to_none):
    model = with_head(device)
    dense = torch.optim.SGD(model.parameters(), 0.0, foreach=holder == "foreach")
    optimizer = te.EmbeddingOptimizer(model, dense=dense)
    zeroes = {"optimizer": optimizer, "module": model}.get(holder, dense)
    model[0](IDS).sum().backward()
    zeroes.zero_grad(set_to_none)
    with warnings.catch_warnings(record=True, action="always") as caught:
        optimizer.step()
    assert any("discarded" in str(warning.message) for warning in caught) == (holder != "optimizer")
    assert small.weights(model[0]) == small.ROWS

    model[0](torch.tensor([0])).sum().backward()
    zeroes.zero_grad(set_to_none)
    model[0](IDS).sum().backward()
    with warnings.catch_warnings(action="error"):
        optimizer.step()
    assert small.weights(model[0]) == STEPPED


def test_freezing_one_table_of_a_stack(device):
    rule = te.Adam(0.1, weight_decay_factor=0.1)
    embedding = two_tables(device, rule, rule)
    optimizer = te.EmbeddingOptimizer(embedding)
    sum(embedding([IDS, IDS])).sum().backward()
    optimizer.step()
    before = copy.deepcopy(embedding)
    embedding.tables["a"].requires_grad_(False)
    frozen, live = embedding([IDS, IDS])
    assert not frozen.requires_grad
    (frozen + live).sum().backward()
    optimizer.step()
    assert torch.equal(embedding.state_dict()["tables.a.weight"], before.state_dict()["tables.a.weight"])
    assert all(torch.equal(slot, before.slots("a")[name]) for name, slot in embedding.slots("a").items())
    assert not torch.equal(embedding.slots("b")["momenta"], before.slots("b")["momenta"])


def test_freezing_a_parent_and_thawing(device):
    model = with_head(device).requires_grad_(False)
    optimizer = te.EmbeddingOptimizer(model)
    assert not model(IDS).requires_grad
    model[0].requires_grad_(True)(IDS).sum().backward()
    optimizer.step()
    assert small.weights(model[0]) == STEPPED


def test_each_table_has_its_own_scheduled_rate(device):
    embedding = two_tables(device, te.SGD(0.1), te.SGD(0.2))
    optimizer = te.EmbeddingOptimizer(embedding)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1, gamma=0.1)
    for _ in range(2):
        sum(embedding([torch.tensor([5]), torch.tensor([0])])).sum().backward()
        optimizer.step()
        scheduler.step()
    assert small.weights(embedding, "a") == [1, 2, 3, 4, 5, 5.89]
    assert small.weights(embedding, "b") == [0.78, 2, 3, 4, 5, 6]
    assert [group["lr"] for group in te.EmbeddingOptimizer(embedding).param_groups] == pytest.approx([0.001, 0.002])


def test_a_callable_rate_is_called_once_a_step_and_excludes_a_scheduler():
    rates = iter([0.1, 0.2])
    rule = te.SGD(lambda: next(rates))
    embedding = two_tables("cpu", rule, rule)
    optimizer = te.EmbeddingOptimizer(embedding)
    sum(embedding([IDS, IDS])).sum().backward()
    optimizer.step()
    assert small.weights(embedding, "b") == STEPPED and optimizer.param_groups[1]["lr"] == 0.1
    optimizer.param_groups[1]["lr"] = 0.5
    sum(embedding([IDS, IDS])).sum().backward()
    with pytest.raises(RuntimeError, match="callable learning rate"):
        optimizer.step()
    assert small.weights(embedding, "a") == STEPPED


@pytest.mark.parametrize(("rule", "rate"), [(small.SGD, float("nan")), (te.FTRL(), 0.0)])
def test_a_refused_step_keeps_its_gradients_and_the_dense_weights(rule, rate):
    model = with_head("cpu", rule)
    optimizer = te.EmbeddingOptimizer(model, dense=torch.optim.SGD(model.parameters(), 0.1))
    model(IDS).sum().backward()
    bias, optimizer.param_groups[0]["lr"] = model[1].bias.item(), rate
    with pytest.raises(ValueError, match="learning rate"):
        optimizer.step()
    assert model[1].bias.item() == bias and small.weights(model[0]) == small.ROWS
    optimizer.param_groups[0]["lr"] = 0.1
    optimizer.step()
    assert small.weights(model[0]) != small.ROWS


def test_dense_parameters_need_an_optimizer():
    with pytest.raises(ValueError, match=r"'1.weight'.*dense="):
        te.EmbeddingOptimizer(with_head("cpu"))
    with pytest.raises(TypeError, match="dense must be"):
        te.EmbeddingOptimizer(with_head("cpu"), dense=True)
    with pytest.raises(ValueError, match="no table with an update rule"):
        te.EmbeddingOptimizer(small.embedding(rule=None))
    assert len(te.EmbeddingOptimizer(with_head("cpu"), dense=False).param_groups) == 1


def test_a_torch_optimizer_refuses_a_table_that_nothing_would_step():
    model = with_head("cpu")
    dense, before = torch.optim.SGD(model.parameters(), 0.1), copy.deepcopy(model.state_dict())
    dense.step()
    model(IDS).sum().backward()
    with pytest.raises(RuntimeError, match="SGD cannot step table 't'.*EmbeddingOptimizer"):
        dense.step()
    torch.testing.assert_close(model.state_dict(), before)
    assert model[0].tables["t"].weight.grad is not None


def test_any_number_of_backwards_add_up_in_bounded_memory():
    embedding = small.embedding(rule=te.SGD(0.001))
    for _ in range(1100):
        embedding(IDS).sum().backward()
    assert len(rows_in(embedding.tables["t"].weight.grad).terms) <= 256
    te.EmbeddingOptimizer(embedding).step()
    assert small.weights(embedding) == [1, -0.2, 3, 2.9, 5, 6]


def test_gradients_of_other_inputs_leave_the_tables_alone():
    model = with_head("cpu")
    optimizer = te.EmbeddingOptimizer(model, dense=False)
    torch.autograd.grad(model(IDS).sum(), model[1].weight)
    model(IDS).sum().backward(inputs=[model[1].weight])
    torch.autograd.grad(model(IDS).sum(), list(model.parameters()))
    optimizer.step()
    assert small.weights(model[0]) == small.ROWS


def test_clip_grad_norm_covers_dense_and_merged_row_gradients(device):
    model = with_head(device)
    stock = nn.Sequential(nn.Embedding.from_pretrained(small.values(), freeze=False), copy.deepcopy(model[1]).cpu())
    optimizers = te.EmbeddingOptimizer(model, torch.optim.SGD(model.parameters(), 0.1))
    for net in (model, stock):
        for _ in range(2):
            net(IDS).square().sum().backward()
    assert flat(te.clip_grad_norm_(model, 0.5)) == [nn.utils.clip_grad_norm_(stock.parameters(), 0.5).item()]
    for net in (model, stock):
        net(torch.tensor([1, 2])).sum().backward()
    optimizers.step()
    torch.optim.SGD(stock.parameters(), 0.1).step()
    assert small.weights(model[0]) == stock[0].weight.flatten().tolist()
    assert flat(model[1].weight) == [stock[1].weight.item()]


def test_a_run_resumes_exactly_from_state_dicts(device):
    def start():
        model = with_head(device, te.Adam(0.1))
        optimizer = te.EmbeddingOptimizer(model, dense=torch.optim.Adam(model.parameters(), 0.05))
        return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.7)

    def train(model, optimizer, scheduler):
        for _ in range(2):
            optimizer.zero_grad()
            optimizer.step(lambda: model(IDS).square().sum().backward())
            scheduler.step()
            sync(device)

    first, second, file = start(), start(), io.BytesIO()
    train(*first)
    torch.save([part.state_dict() for part in first], file)
    file.seek(0)
    for part, state in zip(second, torch.load(file, weights_only=True)):
        part.load_state_dict(state)
    train(*first)
    train(*second)
    torch.testing.assert_close(first[0].state_dict(), second[0].state_dict(), rtol=0, atol=0)
    assert [g["lr"] for g in second[1].param_groups] == pytest.approx([0.1 * 0.7**4, 0.05 * 0.7**4])
    assert len(second[1].state) == 2  # the dense optimizer never stepped the table


def test_another_rules_state_is_refused():
    state = te.EmbeddingOptimizer(small.embedding(rule=te.Adam())).state_dict()
    with pytest.raises(ValueError, match="accumulators.*momenta"):
        te.EmbeddingOptimizer(small.embedding(rule=te.Adagrad())).load_state_dict(state)
    state = te.EmbeddingOptimizer(small.embedding(rule=te.RowwiseAdagrad())).state_dict()
    with pytest.raises(ValueError, match="size mismatch for accumulators"):
        te.EmbeddingOptimizer(small.embedding(rule=te.Adagrad())).load_state_dict(state)


def test_old_habits_on_the_handles_gradient(device):
    model = with_head(device)
    optimizer = te.EmbeddingOptimizer(model, dense=False)
    model(IDS).sum().backward()
    assert flat(nn.utils.clip_grad_norm_(model.parameters(), 1)) == [(73 + 5 * model[1].weight.item() ** 2) ** 0.5]
    for parameter in model.parameters():
        parameter.grad.data.zero_()
    with pytest.warns(UserWarning, match="discarded"):
        optimizer.step()


def test_part_of_a_module_and_lbfgs_are_refused():
    with pytest.raises(ValueError, match="step together"):
        te.EmbeddingOptimizer(two_tables("cpu").tables["a"])
    model = with_head("cpu")
    with pytest.raises(ValueError, match="LBFGS"):
        te.EmbeddingOptimizer(model, dense=torch.optim.LBFGS(model.parameters()))
