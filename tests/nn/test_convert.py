import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import torch_tpu_embed as te
from tests.support import small
from tests.support.devices import sync
from tests.support.small import flat

ID = torch.tensor([0])


def stock():
    return nn.Embedding.from_pretrained(small.values(), freeze=False)


class NextItem(nn.Module):
    """The habits of sequence recommenders: a padding row, `apply` to initialise, and scores from `.weight`."""

    def __init__(self):
        super().__init__()
        self.items, self.positions = nn.Embedding(20, 8, padding_idx=0), nn.Embedding(5, 8)
        self.mix = nn.Sequential(nn.LayerNorm(8), nn.Linear(8, 8), nn.Tanh())
        self.apply(lambda module: isinstance(module, nn.Embedding) and module.weight.data.normal_(0, 0.5))

    def forward(self, ids):
        positions = torch.arange(5, device=ids.device).expand_as(ids)
        hidden = self.mix(self.items(ids) + self.positions(positions)).mean(1)
        return F.cross_entropy(hidden @ self.items.weight.transpose(0, 1), ids[:, 0])


class Factorization(nn.Module):
    """The habits of click models: one table for all fields, offsets added on the device, a table of width 1."""

    def __init__(self):
        super().__init__()
        self.linear, self.factors = nn.Embedding(100, 1), nn.Embedding(100, 6)
        self.bias = nn.Parameter(torch.zeros(1))
        nn.init.xavier_uniform_(self.factors.weight.data)

    def forward(self, ids):
        ids = ids + ids.new_tensor([0, 20, 40, 60, 80])
        factors = self.factors(ids)
        pairs = (factors.sum(1) ** 2 - (factors**2).sum(1)).sum(1)
        return (self.linear(ids).sum((1, 2)) + self.bias + pairs).sigmoid().mean()


@pytest.mark.parametrize("kind", [NextItem, Factorization])
def test_a_converted_model_reaches_the_stock_weights(device, kind):
    reference = kind()
    model = te.convert(copy.deepcopy(reference), te.SGD(0.1)).to(device)
    optimizer = te.EmbeddingOptimizer(model, dense=torch.optim.SGD(model.parameters(), 0.1))
    runs = [(reference, torch.optim.SGD(reference.parameters(), 0.1), "cpu"), (model, optimizer, device)]
    for ids in torch.randint(20, (4, 6, 5)):
        for net, steps, where in runs:
            net.zero_grad()
            net(ids.to(where)).backward()
            steps.step()
        sync(device)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), check_device=False)
    assert list(model.state_dict()) == list(reference.state_dict())


@pytest.mark.parametrize("rule", [None, small.SGD])
def test_ties_survive_conversion_and_moves(device, rule):
    model = nn.ModuleDict({"a": stock(), "bag": nn.EmbeddingBag(6, 1, mode="sum")})
    model["bag"].weight, model["again"] = model["a"].weight, model["a"]
    model = copy.deepcopy(te.convert(model, rule)).to(device)
    assert len(list(model.parameters())) == 1 and model["again"] is model["a"]
    optimizer = te.EmbeddingOptimizer(model) if rule else torch.optim.SGD(model.parameters(), 0.1)
    (model["a"](ID) + model["bag"](ID[None])).sum().backward()
    optimizer.step()
    assert small.weights(model["a"]) == [0.8, *small.ROWS[1:]]
    assert small.weights(model["bag"]) == [0.8, *small.ROWS[1:]]


def test_hooks_freezing_and_mode_carry_over():
    model = nn.Sequential(stock().requires_grad_(False).eval())
    hook = model[0].register_forward_hook(lambda module, inputs, output: -output)
    assert te.convert(model, small.SGD) is model and type(model[0]) is te.Embedding
    assert flat(model(ID)) == [-1] and not model(ID).requires_grad and not model[0].training
    hook.remove()
    assert flat(model(ID)) == [1]


class Scaled(nn.Embedding):
    def forward(self, ids):
        return 2 * super().forward(ids)


class Vocabulary(nn.Embedding):
    def __init__(self):
        super().__init__(6, 1, _weight=small.values())
        self.scale = nn.Parameter(torch.ones(()))

    def first(self):
        return self(ID) * self.scale


def test_what_cannot_be_converted_stays_with_a_warning():
    model = nn.ModuleDict({"ok": stock(), "own": Scaled(6, 1), "norm": nn.Embedding(6, 1, max_norm=1), "tied": stock()})
    model["head"], model["kept"] = nn.Linear(1, 6), nn.Sequential(stock())
    model["head"].weight = model["tied"].weight
    with pytest.warns(UserWarning) as caught:
        te.convert(model, small.SGD, skip=["kept"])
    assert [name for name, module in model.named_modules() if isinstance(module, te.Embedding)] == ["ok"]
    for fragments, warning in zip([("'own'", "forward"), ("'norm'", "max_norm"), ("'tied'", "head.weight")], caught):
        assert all(fragment in str(warning.message) for fragment in fragments)
    assert len(caught) == 3


def test_a_subclass_keeps_its_methods_and_parameters(device):
    module = pickle.loads(pickle.dumps(te.convert(Vocabulary(), small.SGD))).to(device)
    assert isinstance(module, Vocabulary) and isinstance(module, te.Embedding)
    assert flat(module.first()) == [1] and set(module.state_dict()) == {"weight", "scale"}


def test_converting_nothing_or_skipping_a_stranger_raises():
    with pytest.raises(ValueError, match="nothing to convert"):
        te.convert(nn.Linear(1, 1), small.SGD)
    model = nn.Sequential(stock())
    with pytest.raises(ValueError, match=r"skip names '\*'"):
        te.convert(model, small.SGD, skip=["*"])
    assert type(model[0]) is nn.Embedding


def test_a_gradient_to_the_replaced_parameter_raises():
    model = nn.Sequential(stock())
    old = model[0].weight
    te.convert(model, small.SGD)
    with pytest.raises(RuntimeError, match="Parameter that table '0' replaced"):
        old.sum().backward()


def test_load_hooks_get_the_new_module():
    model, seen = nn.Sequential(stock()), []
    model[0].register_load_state_dict_pre_hook(lambda module, *_: seen.append(module))
    te.convert(model, small.SGD).load_state_dict(model.state_dict())
    assert seen == [model[0]]
