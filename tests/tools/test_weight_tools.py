"""Tools that write, compare, patch or share a table's `.weight` and its state get stock's result, or are told."""

import weakref
from unittest import mock

import pytest
import torch
from torch import nn
from torch.func import functional_call

import torch_tpu_embed as te
from tests.support import small
from tests.support.small import flat
from tests.tools.twins import recorded_warnings
from torch_tpu_embed._modules.table_module import table_ref

ONE, ALL = torch.tensor([1]), torch.arange(6)


def make(device, rule=small.SGD):
    return te.Embedding.from_pretrained(small.values(), freeze=False, optimizer=rule, device=device)


@pytest.mark.parametrize(
    "write",
    [
        "torch._foreach_mul_([m.weight.data], 2)",
        "torch._foreach_lerp_([m.weight.data, new], [new, m.weight.data * 0], 0.25)",
        "torch._foreach_mul_([m.weight.data[:2], m.weight.data[1:]], [2, 3])",
        "with torch.no_grad(): torch._foreach_copy_([m.weight], [new])",
        "torch._foreach_addcmul_([m.weight.data], [new], [new], [2.0])",
    ],
)
def test_writes_by_foreach_land(device, write):
    ours, stock = make(device), nn.Embedding.from_pretrained(small.values(), freeze=False)
    for module, where in [(ours, device), (stock, "cpu")]:
        exec(write, {"m": module, "torch": torch, "new": -small.values().to(where)})
    assert flat(ours(ALL)) == stock.weight.flatten().tolist() != small.ROWS


def test_it_is_compared_with_a_parameter(device):
    weight, stock = make(device).weight, nn.Parameter(small.values().to(device))
    torch.testing.assert_close(weight, stock)
    torch.testing.assert_close(stock, weight)
    with pytest.raises(AssertionError, match="not close"):
        torch.testing.assert_close(weight, nn.Parameter(stock + 1))
    assert not isinstance(weight, nn.Parameter)


def test_a_parameter_is_made_of_it_or_a_copy_is_named(device):
    table = make(device)
    share, take_data = (
        lambda: nn.Embedding.from_pretrained(table.weight).weight,
        lambda: nn.Parameter(table.weight.data),
    )
    works, is_refused = (take_data, share) if device == "cpu" else (share, take_data)
    assert flat(works()) == small.ROWS
    for make_parameter in (is_refused, lambda: nn.Parameter(table.weight)):
        with pytest.raises(RuntimeError, match=r"\.weight\.detach\(\)\.clone\(\)"):
            make_parameter()
    assert flat(nn.Embedding.from_pretrained(table.weight.detach().clone()).weight) == small.ROWS


def test_tying_a_head_names_the_fix(device):
    table, head = make(device), nn.Linear(1, 6)
    own = head.weight
    with pytest.raises(TypeError, match="F.linear.*before convert"):
        head.weight = table.weight
    with pytest.raises(TypeError, match="F.linear"):
        head.register_parameter("tied", table.weight)
    head.kept = table.weight
    assert head.weight is own and len(list(head.parameters())) == 2


@pytest.mark.parametrize("kind", ["tensor", "frozen", "table"])
def test_a_patch_is_undone(device, kind):
    table, zeros = make(device), torch.zeros(6, 1, device=device)
    optimizer = te.EmbeddingOptimizer(table)
    other = te.Embedding.from_pretrained(zeros, optimizer=small.SGD)
    patch = {"tensor": zeros, "frozen": nn.Parameter(zeros, False), "table": other.weight}[kind]
    with mock.patch.object(table, "weight", patch):
        assert flat(table(ALL)) == [0] * 6
    table(ONE).sum().backward()
    optimizer.step()
    assert small.weights(table) == [1, 1.9, 3, 4, 5, 6]


def test_a_refused_patch_changes_nothing(device):
    table = make(device)
    with pytest.raises(ValueError, match="shape"), mock.patch.object(table, "weight", torch.zeros(2, 2)):
        pass
    assert flat(table(ALL)) == small.ROWS


def test_a_deleted_weight_is_not_looked_up(device):
    table = make(device)
    del table.weight
    with pytest.raises(AttributeError, match="was deleted"):
        table(ONE)
    table.weight = nn.Parameter(-small.values())
    assert flat(table(ONE)) == [-2]


def test_another_models_parameters_in_a_functional_call_are_told(device):
    table, other = make(device), make(device)
    with recorded_warnings() as texts:
        functional_call(table, dict(table.named_parameters()), ONE)
    assert texts == []
    with pytest.warns(UserWarning, match="functional_call.*state_dict"):
        functional_call(table, dict(other.named_parameters()), ONE)


def test_an_optimizer_over_the_weight_is_told(device):
    table = make(device)
    te.EmbeddingOptimizer(table)
    optimizer = torch.optim.SGD([table.weight], 1.0)
    with recorded_warnings() as texts:
        for _ in range(2):
            table(ONE).sum().backward()
            optimizer.step()
    assert ["only its EmbeddingOptimizer applies" in text for text in texts] == [True]


def test_the_name_among_the_parameters_is_handle(device):
    model = nn.ModuleDict({"m": make(device)})
    assert [name for name, _ in model.named_parameters()] == ["m.handle"]
    model.get_parameter("m.handle").requires_grad_(False)
    assert not model["m"](ONE).requires_grad


@pytest.mark.parametrize("field", ["weight", "accumulators"])
def test_a_write_to_the_state_lands_or_is_told(device, field):
    embedding = small.embedding(device, te.Adagrad())

    def read():
        return embedding.state_dict()["tables.t.weight"] if field == "weight" else embedding.slots("t")[field]

    with recorded_warnings() as texts:
        for _ in range(2):
            read()[1:].zero_()
            embedding(ONE)
    if device == "cpu":
        assert texts == [] and not read()[1:].any()
    else:
        assert [f"{field!r}" in text and "load_state_dict" in text for text in texts] == [True]


@pytest.mark.xla
@pytest.mark.parametrize("when", ["at once", "while held", "after a lookup"])
@pytest.mark.parametrize(
    ("dtype", "alias"), [(torch.bfloat16, lambda tensor: tensor.data), (torch.float32, torch.Tensor.numpy)]
)
def test_a_write_that_torch_does_not_count_is_told(dtype, alias, when):
    table = make("xla").to(dtype)
    state = table.state_dict()
    with recorded_warnings() as texts:
        if when == "after a lookup":
            table(ONE)
    assert texts == []
    alias(state["weight"])[3] = 0
    if when != "while held":
        del state
    with pytest.warns(UserWarning, match="in-place write to 'weight'.*load_state_dict"):
        table(ONE)


def test_a_state_that_is_changed_and_loaded_is_silent_and_not_kept(device):
    table = make(device)
    with recorded_warnings() as texts:
        with torch.inference_mode():
            table.state_dict()
        state = table.state_dict()
        state["weight"].neg_()
        state["weight"].data[0] = 7
        table.load_state_dict(state)
        assert flat(table(ONE)) == [-2]
    assert texts == []
    if device == "xla":
        memory = weakref.ref(table_ref(table).stored_table.copies._watched[-1]._memory)
        del state
        assert memory() is None
