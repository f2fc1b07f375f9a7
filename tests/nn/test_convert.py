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
    model = nn.ModuleDict({"ok": stock(), "own": stock(), "freq": nn.Embedding(6, 1, scale_grad_by_freq=True)})
    model["tied"], model["head"], model["kept"] = stock(), nn.Linear(1, 6), nn.Sequential(stock())
    model["head"].weight, model["own"].forward = model["tied"].weight, print
    with pytest.warns(UserWarning) as caught:
        te.convert(model, small.SGD, skip=["kept"])
    assert [name for name, module in model.named_modules() if isinstance(module, te.Embedding)] == ["ok"]
    reasons = [("'own'", "forward"), ("'freq'", "scale_grad_by_freq"), ("'tied'", "parameters=['head.weight']")]
    for fragments, warning in zip(reasons, caught, strict=True):
        assert all(fragment in str(warning.message) for fragment in fragments)


class Unusual(nn.Module):
    """A subclass with a forward, `max_norm`, a gradient hook, a bare Parameter, and a table that is tied to a head."""

    def __init__(self):
        super().__init__()
        self.scaled, self.bounded = Scaled(6, 2), nn.EmbeddingBag(6, 2, max_norm=0.7, norm_type=1)
        self.bare, self.tied, self.head = nn.Parameter(torch.randn(6, 2)), nn.Embedding(6, 2), nn.Linear(2, 6)
        self.head.weight = self.tied.weight

    def forward(self, ids):
        hidden = self.scaled(ids) * self.bounded(ids[:, None]) + self.bare[ids] * self.tied(ids)
        return self.head(hidden).logsumexp(1).sum()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rule", [None, small.SGD])
@pytest.mark.parametrize(
    "copied", [lambda model: model, copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))]
)
def test_subclasses_and_named_parameters_reach_the_stock_weights(device, rule, copied):
    reference = Unusual()
    model = te.convert(copy.deepcopy(reference), rule, sparse=True, parameters=["bare", "head.weight"])
    model = copied(model).to(device)
    assert len(te.table_parameters(model)) == 4 and te.dense_parameters(model) == [model.head.bias]
    assert model.head.weight is model.tied.weight and isinstance(model.scaled, Scaled)
    dense = torch.optim.SGD(model.parameters(), 0.1)
    runs = [(reference, torch.optim.SGD(reference.parameters(), 0.1))]
    runs.append((model, te.EmbeddingOptimizer(model, dense) if rule else dense))
    for ids in torch.randint(6, (3, 4)):
        for net, optimizer in runs:
            optimizer.zero_grad()
            net(ids).backward()
            optimizer.step()
        sync(device)
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), check_device=False)
    assert {type(value) for value in model.state_dict().values()} == {torch.Tensor}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"parameters": ["bear"], "sparse": True}, "'bear', which is no Parameter.*'bare'"),
        ({"parameters": ["head.bias"], "sparse": True}, r"shape \[6\].* 2-D"),
        ({"parameters": ["bare"]}, "only with sparse=True or an optimizer"),
    ],
)
def test_a_parameter_that_cannot_be_a_table_is_refused(options, message):
    model = Unusual()
    with pytest.raises(ValueError, match=message):
        te.convert(model, **options)
    assert te.table_parameters(model) == [] and type(model.scaled) is Scaled


def test_a_bare_table_is_saved_and_loaded(device, tmp_path):
    saved, loaded = (te.convert(Unusual(), sparse=True, parameters=["bare", "tied.weight"]).to(device) for _ in "ab")
    te.save(saved, tmp_path)
    te.load(loaded, tmp_path)
    torch.testing.assert_close(loaded.state_dict(), saved.state_dict())
    torch.testing.assert_close(te.unconvert(loaded)(ID), saved(ID), check_device=False)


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


@pytest.mark.parametrize("rule", [None, small.SGD])
def test_the_parameter_keeps_its_identity_its_memory_and_its_hooks(rule):
    model = nn.Sequential(stock())
    old, memory, dense = model[0].weight, model[0].weight.detach(), torch.optim.SGD(model.parameters(), 0.1)
    old.register_hook(lambda gradient: 2 * gradient)
    te.convert(model, rule, sparse=True)
    optimizer = te.EmbeddingOptimizer(model) if rule else dense
    model(ID).backward()
    optimizer.step()
    assert model[0].weight is old and flat(memory) == [0.8, *small.ROWS[1:]]


def test_from_pretrained_shares_its_tensor():
    values = small.values()
    table = te.Embedding.from_pretrained(values, freeze=False, sparse=True)
    table(ID).backward()
    torch.optim.SGD(table.parameters(), 0.1).step()
    assert flat(values) == [0.9, *small.ROWS[1:]]


def test_a_forward_from_before_the_conversion_raises():
    model = nn.Sequential(stock())
    output = model(ID)
    te.convert(model, small.SGD)
    with pytest.raises(RuntimeError, match="converted or moved after this forward"):
        output.backward()


def test_load_hooks_get_the_new_module():
    model, seen = nn.Sequential(stock()), []
    model[0].register_load_state_dict_pre_hook(lambda module, *_: seen.append(module))
    te.convert(model, small.SGD).load_state_dict(model.state_dict())
    assert seen == [model[0]]


@pytest.mark.parametrize(("name", "value"), [("_table", 1), ("keys", nn.Parameter(torch.ones(1)))])
def test_a_module_that_uses_a_name_of_the_drop_ins_stays(name, value):
    setattr(module := Scaled(6, 1), name, value)
    with pytest.raises(ValueError, match=f"needs the name '{name}'"):
        te.convert(module, sparse=True)


def test_a_model_copies_after_its_bare_table_was_replaced():
    model = te.convert(Unusual(), sparse=True, parameters=["bare", "head.weight"])
    model.bare = nn.Parameter(torch.ones(6, 2))
    torch.testing.assert_close(copy.deepcopy(model)(ID), model(ID))
