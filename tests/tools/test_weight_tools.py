"""Tools that write, compare, patch or share a table's `.weight` and its state get stock's result."""

import contextlib
import copy
import gc
import itertools
import pickle
import weakref
from multiprocessing.reduction import ForkingPickler
from unittest import mock

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.autograd import forward_ad
from torch.func import functional_call

import torch_tpu_embed as te
from tests.support import small
from tests.support.devices import run_child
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


def test_a_parameter_is_made_of_it(device):
    table = make(device)
    made = [
        nn.Embedding.from_pretrained(table.weight).weight,
        nn.Parameter(table.weight.data),
        nn.Parameter(table.weight),
    ]
    assert [flat(one) for one in made] == [small.ROWS] * 3
    made[1].data[0] = 7
    assert flat(table(ALL)) == [7, *small.ROWS[1:]]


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
    with pytest.raises(ValueError, match="shape"), mock.patch.object(table, "weight", torch.zeros(2)):
        pass
    assert flat(table(ALL)) == small.ROWS


def test_a_deleted_weight_is_not_looked_up(device):
    table = make(device)
    del table.weight
    with pytest.raises(AttributeError, match="weight"):
        table(ONE)
    table.weight = nn.Parameter(-small.values())
    assert flat(table(ONE)) == [-2]


def test_an_optimizer_over_the_weight_is_told(device):
    table = make(device)
    own, optimizer = te.EmbeddingOptimizer(table), torch.optim.SGD([table.weight], 1.0)
    with recorded_warnings() as texts:
        for _ in range(10):
            optimizer.zero_grad()
            table(ONE).sum().backward()
            optimizer.step()
    assert ["does not train" in text for text in texts] == [True] and flat(table(ALL)) == small.ROWS
    own.step()
    assert flat(table(ONE)) == [1.9]


@pytest.mark.parametrize("field", ["weight", "accumulators"])
def test_a_write_to_the_state_lands(device, field):
    embedding = small.embedding(device, te.Adagrad())

    def read():
        return embedding.state_dict()["tables.t.weight"] if field == "weight" else embedding.slots("t")[field]

    with recorded_warnings() as texts:
        for _ in range(2):
            read()[1:].zero_()
            embedding(ONE)
    assert texts == [] and read()[0] and not read()[1:].any()


@pytest.mark.xla
def test_a_write_to_a_copy_lands_after_a_lookup_and_raises_after_a_step():
    table = make("xla")
    optimizer, state = te.EmbeddingOptimizer(table), table.state_dict()
    table(ONE)
    state["weight"].neg_()
    table(ONE).sum().backward()
    optimizer.step()
    state["weight"].zero_()
    with pytest.raises(RuntimeError, match="cannot reach table.*has changed since.*load_state_dict"):
        table(ONE)
    assert flat(table(ALL)) == [-1, -2.1, -3, -4, -5, -6]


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
        memory = weakref.ref(table_ref(table).stored_table.copies._copies[-1].memory)
        del state
        assert memory() is None


TAKING_MEMORY = [
    "other.data = t",
    "other.data = t.data",
    "with torch.inference_mode(): other.data = t",
    "other.set_(t)",
    "other.set_(t.untyped_storage(), 0, (6, 1))",
    "other = t.as_subclass(torch.Tensor)",
    "other = torch.asarray(t.detach())",
    "other = torch.from_dlpack(t.detach())",
    "other = torch.from_dlpack(torch.utils.dlpack.to_dlpack(t.detach()))",
    "other = t.share_memory_()",
    "t.is_shared(); t.untyped_storage().share_memory_(); other = t",
    "other = torch.tensor(t.untyped_storage().clone().tolist()); other = t",
    "other = pickle.loads(ForkingPickler.dumps(t.detach()))",
    "other = copy.copy(t)",
    "other = nn.Parameter(t)",
    "other = safetensors.torch.load(safetensors.torch.save({'t': t}))['t']",
]


def take_memory(device):
    for code, field in itertools.product(TAKING_MEMORY, ["data", "grad"]):
        table = make(device)
        table(ALL).square().sum().mul(0.5).backward()
        names = {"t": getattr(table.weight, field), "other": torch.zeros(6, 1, device=device)}
        print(code, field, flush=True)
        with contextlib.suppress(RuntimeError, BufferError, TypeError, ValueError):
            exec(code, names := globals() | TOOLS | names)
            assert (names["other"] + 0).cpu().flatten().tolist() == small.ROWS


TOOLS = {"copy": copy, "pickle": pickle, "ForkingPickler": ForkingPickler, "safetensors": safetensors}


def test_taking_the_memory_gives_the_values_or_raises_and_never_ends_the_process(device):
    run_child(take_memory, device)


@pytest.mark.parametrize(
    "use",
    [
        "z.add_(1)",
        "z.data[1:].add_(1)",
        "z.unsqueeze_(0).add_(1)",
        "z.numpy()[0] = 1  # cpu",
        "z.share_memory_().add_(z.is_shared())  # cpu",
        "other = torch.ones(1); other.data = z; other.add_(1)  # cpu",
        "z = nn.Parameter(z); (z - 1).square().sum().backward(); torch.optim.SGD([z], 0.1).step()",
        "m.register_buffer('z', z); z = safetensors.torch.load(safetensors.torch.save(m.state_dict()))['z']  # cpu",
        "m.register_buffer('z', z); te.save(m, folder, torch.zeros_like(m.weight)); z = te.load(m, folder)",
        "z = copy.deepcopy(z) + pickle.loads(pickle.dumps(z))",
    ],
)
def test_a_tensor_like_the_weight_is_an_ordinary_one(use, device, tmp_path):
    found = []
    for table in (make("cpu" if "# cpu" in use else device), nn.Embedding(6, 1)):
        names = {"m": table, "z": torch.full_like(table.weight, 2), "folder": tmp_path}
        exec(use, names := globals() | TOOLS | names)
        found.append((names["z"] + 0).detach().cpu())
    torch.testing.assert_close(*found)


def test_a_load_under_torchs_swapping_of_parameters(device):
    table = make(device)
    torch.__future__.set_swap_module_params_on_conversion(True)
    try:
        table.load_state_dict({"weight": -small.values()})
    finally:
        torch.__future__.set_swap_module_params_on_conversion(False)
    assert flat(table(ONE)) == [-2]


def test_a_loader_makes_a_parameter_of_the_old_ones_class(device):
    table = make(device)
    table.weight = type(table.weight)(-small.values().to(device), requires_grad=False)
    assert flat(table(ONE)) == [-2] and te.table_parameters(table) == [table.weight] and not table.weight.requires_grad


def test_max_norm_is_a_write_that_autograd_sees():
    table = te.Embedding(6, 2, max_norm=0.1, sparse=True)
    penalty = (table.weight * table.weight).sum()
    table(ONE)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        penalty.backward()


def test_a_dual_weight_is_refused():
    with forward_ad.dual_level(), pytest.raises(RuntimeError, match="no forward-mode derivative"):
        functional_call(make("cpu"), {"weight": forward_ad.make_dual(small.values(), small.values())}, ONE)


def test_an_op_on_the_whole_table_leaves_no_garbage(device):
    table = make(device)
    gc.collect()
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        (table(ONE) @ table.weight.T).sum().backward()
        table.weight.data.add_(table.weight.grad)
        gc.collect()
        assert [type(one) for one in gc.garbage if isinstance(one, torch.Tensor) and not one.is_meta] == []
    finally:
        gc.set_debug(0)
        gc.garbage.clear()
