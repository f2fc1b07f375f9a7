"""`convert` on this library's own modules that were made with no rule."""

import copy

import pytest
import torch
from torch import nn

import torch_tpu_embed as te
from tests.support.devices import sync

IDS = torch.tensor([0, 2, 2, 5])


class Model(nn.Module):
    def __init__(self, rule=None):
        super().__init__()
        self.rows, self.tied = (te.Embedding(6, 2, padding_idx=0, optimizer=rule) for _ in range(2))
        self.tied.weight = self.rows.weight
        self.frozen = te.EmbeddingBag(6, 2, optimizer=rule).requires_grad_(False)
        self.many = te.TPUEmbedding([te.FeatureConfig(te.TableConfig(6, 2, name=name)) for name in "ab"], rule)

    def forward(self, ids):
        first, second = self.many([ids, 5 - ids])
        return (self.rows(ids) * self.tied(5 - ids) + self.frozen(ids[:, None]) * first * second).sum()


def rules(model):
    return {name: figures["rule"] for name, figures in te.summary(model).tables.items()}


def test_they_train_as_if_they_had_been_made_with_it(device, tmp_path):
    saved, rule = Model(te.SGD()), te.Adagrad(0.5)
    te.save(saved, tmp_path)
    model, expected = Model().to(device), Model(rule)
    model.tied.weight = model.rows.weight  # As in torch, a move to XLA unties ordinary Parameters.
    te.load(model, tmp_path)
    expected.load_state_dict(saved.state_dict())
    assert te.convert(model, rule) is model
    for one, where in [(model, device), (expected, "cpu")]:
        optimizer = te.EmbeddingOptimizer(one)
        one(IDS).backward()
        optimizer.step()
        sync(where)
    assert not torch.equal(expected.rows.weight.detach(), saved.rows.weight.detach())
    assert model.tied.weight is model.rows.weight and model.rows.weight.device.type == device
    torch.testing.assert_close(dict(copy.deepcopy(model).state_dict()), dict(expected.state_dict()), check_device=False)


def test_on_the_meta_device_they_keep_their_initializers():
    config = te.TableConfig(3, 2, initializer=nn.init.ones_, name="t")
    model = nn.ModuleList([te.TPUEmbedding(te.FeatureConfig(config), device="meta")])
    model.append(te.Embedding(3, 2, padding_idx=1, device="meta"))
    te.convert(model, te.SGD()).to_empty(device="cpu")
    assert model[0].tables["t"].weight.eq(1).all() and model[1].weight.ne(0).all(1).tolist() == [True, False, True]


def test_beside_a_stock_module_they_stay_with_one_warning(device):
    model = Model()
    model.stock = nn.Embedding(6, 2)
    model.to(device)
    model.tied.weight = model.rows.weight
    with pytest.warns(UserWarning, match="'rows', .* with no rule.*call it again") as caught:
        te.convert(model, te.SGD())
    assert len(caught) == 1 and [name for name, rule in rules(model).items() if rule != "none"] == ["stock"]
    te.convert(model, te.Adagrad(), skip=["many"])
    assert list(rules(model).values()) == ["Adagrad", "Adagrad", "none", "none", "SGD"]


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model: setattr(model, "head", nn.ParameterList([model.rows.weight])), "tied to 'head.0'"),
        (lambda model: model.rows.double(), "float32 or bfloat16"),
    ],
)
def test_one_that_cannot_have_a_rule_is_named(change, reason):
    change(model := Model())
    with pytest.warns(UserWarning, match=f"leaves 'rows' alone.*{reason}"):
        te.convert(model, te.SGD())
    assert list(rules(model).values()) == ["none", "none", "SGD", "SGD", "SGD"]


def test_a_tpu_embedding_that_has_some_rules_keeps_its_slots():
    tables = [te.TableConfig(6, 2, optimizer=te.Adagrad()), te.TableConfig(6, 2)]
    with pytest.raises(ValueError, match="nothing to convert.*get a rule together"):
        te.convert(te.TPUEmbedding(list(map(te.FeatureConfig, tables))), te.SGD())


def test_the_parameter_stays_with_its_hooks():
    table = te.Embedding.from_pretrained(torch.ones(2, 1), freeze=False)
    old = table.weight
    old.register_hook(lambda gradient: 2 * gradient)
    optimizer = te.EmbeddingOptimizer(te.convert(table, te.SGD(0.25)))
    old[torch.tensor([1])].backward()
    optimizer.step()
    assert table.weight is old and old.tolist() == [[1], [0.5]]


@pytest.mark.parametrize("keys", [te.Hashed(), te.Vocabulary()])
def test_keys_keep_their_rows(keys):
    trained, table = (te.Embedding(1000, 2, keys=keys, optimizer=rule) for rule in (te.SGD(), None))
    ids = torch.tensor([2**40, -7])
    expected = trained(ids).detach()
    table.load_state_dict(trained.state_dict())
    optimizer = te.EmbeddingOptimizer(te.convert(table, te.SGD(0.5)))
    table(ids[0]).sum().backward()
    optimizer.step()
    torch.testing.assert_close(table(ids), expected - torch.tensor([[0.5], [0]]))
    assert table(torch.tensor(99)).ne(0).all()
