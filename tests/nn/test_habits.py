"""What PyTorch users do with any module."""

import copy
import io
import pickle

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import torch_tpu_embed as te
from tests.support import small
from tests.support.devices import Counters, sync
from tests.support.small import flat

IDS = torch.tensor([1, 1, 3])
STEPPED = [1, 1.8, 3, 3.9, 5, 6]


@pytest.fixture(params=["TPUEmbedding", "Embedding"])
def make(request):
    def make(device="cpu", rule=small.SGD):
        if request.param == "TPUEmbedding":
            return small.embedding(device, rule)
        return te.Embedding.from_pretrained(small.values(), freeze=False, optimizer=rule, device=device)

    return make


def train(module, forward=None):
    optimizer = te.EmbeddingOptimizer(module)
    (forward or module)(IDS).sum().backward()
    optimizer.step()


def slots(module):
    return flat(te.EmbeddingOptimizer(module).state_dict()["state"][0]["accumulators"])


def test_a_table_is_one_parameter_and_no_buffer(make, device):
    module = make(device)
    assert [(p.shape, p.device.type) for p in module.parameters()] == [((6, 1), device)] and not list(module.buffers())
    assert [name for name, _ in module.named_parameters()] == list(module.state_dict())
    assert [type(p) for p in make(device, None).parameters()] == [nn.Parameter]


def test_eval_trains_and_no_grad_does_not(make, device):
    module = make(device).eval()
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            assert not (output := module(IDS)).requires_grad and flat(output) == [2, 2, 4]
    train(module)
    assert small.weights(module) == STEPPED


def test_outputs_can_be_changed_in_place(device):
    embedding = te.TPUEmbedding([te.FeatureConfig(small.table())] * 2, small.SGD, device=device)

    def forward(ids):
        first, second = embedding([ids, ids])
        squares = first * first
        return 0 * squares + second.mul_(2).add_(1) / 2

    train(embedding, forward)
    assert small.weights(embedding) == STEPPED


def test_autocast_keeps_float32(make, device):
    module = make(device)
    with torch.autocast(device, torch.bfloat16):
        assert module(IDS).dtype == torch.float32
        train(module)
    assert small.weights(module) == STEPPED


def test_to_moves_weights_and_slots_and_keeps_the_optimizer(make, device):
    module = make("cpu", te.Adagrad(0.0))
    optimizer = te.EmbeddingOptimizer(module)
    train(module)
    module.to(device).bfloat16()(IDS).sum().backward()
    module.float().bfloat16()  # The gradient moves too.
    optimizer.step()
    with pytest.raises(ValueError, match="float32 or bfloat16"):
        module.double()
    assert module(IDS).dtype == torch.bfloat16 and module(IDS).device.type == device
    assert small.weights(module.cpu().float()) == small.ROWS
    assert slots(module) == [0.1, 8.1, 0.1, 2.1, 0.1, 0.1]


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), saved_and_loaded])
def test_copies_are_whole_and_independent(make, device, duplicate):
    module = make(device, te.Adagrad(0.1))
    train(module)
    before, twin = copy.deepcopy(module.state_dict()), duplicate(module)
    train(twin)
    torch.testing.assert_close(module.state_dict(), before)
    train(module)
    torch.testing.assert_close(module.state_dict(), twin.state_dict())
    assert slots(twin) == [0.1, 8.1, 0.1, 2.1, 0.1, 0.1]


def test_a_model_and_its_optimizer_copy_together(make):
    module = make()
    module, optimizer = copy.deepcopy((module, te.EmbeddingOptimizer(module)))
    module(IDS).sum().backward()
    optimizer.step()
    assert small.weights(module) == STEPPED


@pytest.mark.parametrize("rule", [None, te.Adagrad()])
def test_meta_tables_take_no_memory_until_they_are_placed(device, rule):
    with torch.device("meta"):
        huge = te.TPUEmbedding(te.FeatureConfig(te.TableConfig(10**9, 128)), rule)
    assert huge.state_dict()["tables.table_0.weight"].shape == (10**9, 128)
    with pytest.raises(RuntimeError, match="to_empty"):
        huge(IDS)
    assert small.weights(small.embedding("meta", rule).to_empty(device=device)) == small.ROWS
    module = te.Embedding(6, 1, optimizer=rule, device="meta")
    module.load_state_dict({"weight": small.values().to(device)}, assign=True)
    assert flat(module(IDS)) == [2, 2, 4]


@pytest.mark.parametrize("rule", [None, te.Adagrad()])
def test_a_meta_model_converts_and_keeps_its_padding_row(device, rule):
    model = te.convert(nn.Sequential(nn.Embedding(6, 2, padding_idx=1, device="meta")), rule)
    weight = model.to_empty(device=device).state_dict()["0.weight"]
    assert (weight != 0).all(1).tolist() == [True, False, True, True, True, True]


def test_activation_checkpointing(make, device):
    module = make(device)
    if device == "xla":
        from torch_xla.utils.checkpoint import checkpoint as xla_checkpoint

        scale = torch.ones((), device=device, requires_grad=True)
        train(module, lambda ids: xla_checkpoint(lambda scale: module(ids) * scale, scale))
    else:
        train(module, lambda ids: checkpoint(lambda: module(ids).exp().log(), use_reentrant=False))
    assert small.weights(module) == STEPPED


def test_torch_compile(make):
    module = make()
    train(module, torch.compile(lambda ids: module(ids + 0).exp().log(), backend="aot_eager"))
    assert small.weights(module) == STEPPED


def test_torch_compile_through_weight():
    module = te.Embedding.from_pretrained(small.values(), freeze=False, optimizer=small.SGD)
    train(module, torch.compile(lambda ids: module(ids).sum() + (module.weight * 2).sum(), backend="aot_eager"))
    assert small.weights(module) == [value - 0.2 for value in STEPPED]


@pytest.mark.xla
@pytest.mark.parametrize("eager", [False, True])
def test_torch_xla_compile_and_eager_mode(make, eager):
    import torch_xla

    module = make("xla", te.SGD(0.025))
    step = torch_xla.compile(lambda: train(module), full_graph=True)
    with torch_xla.experimental.eager_mode_context(eager):
        step()
        counters = Counters()
        step()
        step()
        sync()
        assert (counters.compiles, counters.executions) == (0, 2)
        train(module)
    assert small.weights(module) == STEPPED


NAMES = ["a", "a.weight", "", "../a b", "training"]


@pytest.mark.parametrize("rule", [None, small.SGD])
def test_state_dicts_load_all_or_nothing_under_any_name(device, rule):
    embedding = te.TPUEmbedding([te.FeatureConfig(small.table(name)) for name in NAMES], rule, device=device)
    state = {f"tables.{name}.weight": torch.full((6, 1), float(i)) for i, name in enumerate(NAMES)}
    assert list(embedding.state_dict()) == list(state)
    with pytest.raises(RuntimeError, match="tables.training.weight: size mismatch"):
        embedding.load_state_dict({**state, "tables.training.weight": torch.zeros(7, 1)})
    assert small.weights(embedding, "a") == small.ROWS
    embedding.load_state_dict(state)
    assert [output.item() for output in embedding([IDS[:1]] * 5)] == [0, 1, 2, 3, 4]
    result = embedding.load_state_dict({"tables.b.weight": small.values()}, strict=False)
    assert (result.missing_keys, result.unexpected_keys) == (list(state), ["tables.b.weight"])


def test_repr():
    assert "(t): Table(6, 1, combiner='sum', optimizer=SGD)" in repr(small.embedding())


def test_share_memory_reaches_weights_and_slots(make):
    module = make(rule=te.Adagrad()).share_memory()
    slot = te.EmbeddingOptimizer(module).state_dict()["state"][0]["accumulators"]
    assert slot.is_shared() and all(weight.is_shared() for weight in module.state_dict().values())
    assert small.weights(module) == small.ROWS


def test_a_trace_that_would_be_silently_wrong_is_refused(make):
    with pytest.raises(RuntimeError, match="jit.trace"):
        torch.jit.trace(make().requires_grad_(False), IDS)


@pytest.mark.parametrize("rule", [None, small.SGD])
def test_a_gradient_can_be_differentiated(make, device, rule):
    module = make(device, rule)
    (weight,) = module.parameters()
    (gradient,) = torch.autograd.grad(module(IDS).pow(3).sum(), weight, create_graph=True)
    gradient.sum().backward()
    assert flat(gradient) == [0, 24, 0, 48, 0, 0] and flat(weight.grad) == [0, 24, 0, 24, 0, 0]


def test_a_failed_to_empty_stays_on_the_meta_device():
    module = te.TPUEmbedding(te.FeatureConfig(te.TableConfig(2, 2, torch.zeros_like)), small.SGD, device="meta")
    for _ in range(2):
        with pytest.raises(ValueError, match="in place"):
            module.to_empty(device="cpu")
