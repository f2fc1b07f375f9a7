"""`Embedding` and `EmbeddingBag` against `torch.nn`'s."""

import inspect
import warnings

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from torch import nn

import torch_tpu_embed as te
from tests.support import small
from tests.support.devices import Counters, sync
from tests.support.small import flat

SIZE = 7
RULES = {
    "none": (None, torch.optim.SGD),
    "sgd": (te.SGD(0.1), torch.optim.SGD),
    "adagrad": (
        te.Adagrad(0.1, epsilon=1e-10),
        lambda parameters, rate: torch.optim.Adagrad(parameters, rate, initial_accumulator_value=0.1),
    ),
}
many = settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
common = {
    "rule": st.sampled_from(sorted(RULES)),
    "padding_idx": st.sampled_from([None, 0, -1]),
    "on_device": st.booleans(),
    "seed": st.integers(0, 1000),
}


def train_both(name, options, rule, device, on_device, make_inputs):
    rule, make_optimizer = RULES[rule]
    stock = getattr(nn, name)(SIZE, 3, **options)
    nn.init.normal_(stock.weight)  # the padding row too
    ours = getattr(te, name)(SIZE, 3, **options, optimizer=rule, device=device)
    ours.load_state_dict(stock.state_dict())
    optimizers = [
        make_optimizer(stock.parameters(), 0.1),
        te.EmbeddingOptimizer(ours) if rule else make_optimizer(ours.parameters(), 0.1),
    ]
    for _ in range(3):
        inputs = make_inputs()
        where = device if on_device else "cpu"
        copies = [x if x is None else x.detach().to(where).requires_grad_(x.requires_grad) for x in inputs]
        expected, actual = stock(*inputs), ours(*copies)
        gradient = torch.randn_like(expected)
        expected.backward(gradient)
        actual.backward(gradient.to(device))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
        sync(device)
        torch.testing.assert_close(actual.cpu(), expected)
        if inputs[-1] is not None and inputs[-1].requires_grad:
            torch.testing.assert_close(copies[-1].grad.cpu(), inputs[-1].grad)
    torch.testing.assert_close(ours.state_dict()["weight"].cpu(), stock.weight.detach())
    stock.load_state_dict(ours.state_dict())


@many
@given(shape=st.lists(st.integers(0, 3), max_size=3), dtype=st.sampled_from([torch.int32, torch.int64]), **common)
def test_embedding(device, shape, dtype, rule, padding_idx, on_device, seed):
    torch.manual_seed(seed)
    make_inputs = lambda: [torch.randint(SIZE, shape, dtype=dtype)]  # noqa: E731
    train_both("Embedding", {"padding_idx": padding_idx}, rule, device, on_device, make_inputs)


@settings(many, max_examples=60)
@given(
    mode=st.sampled_from(["sum", "weighted", "learned", "mean", "max"]),
    form=st.sampled_from(["offsets", "last offset", "matrix"]),
    count=st.integers(1, 9),
    **common,
)
def test_embedding_bag(device, mode, form, count, rule, padding_idx, on_device, seed):
    torch.manual_seed(seed)

    def make_inputs():
        ids, offsets = torch.randint(SIZE, (3, count) if form == "matrix" else (count,)), None
        if form != "matrix":
            inner = torch.randint(count + 1, (3,)).sort().values.tolist()
            offsets = torch.tensor([0, *inner, count][: 5 if form == "last offset" else 4])
        weighs = mode in ("weighted", "learned")
        return [ids, offsets, torch.randn(ids.shape, requires_grad=mode == "learned") if weighs else None]

    options = {"mode": mode if mode in ("mean", "max") else "sum", "include_last_offset": form == "last offset"}
    train_both("EmbeddingBag", {**options, "padding_idx": padding_idx}, rule, device, on_device, make_inputs)


def small_bag(device, mode="sum", rule=small.SGD, sign=1):
    return te.EmbeddingBag.from_pretrained(sign * small.values(), False, mode=mode, optimizer=rule, device=device)


@pytest.mark.parametrize("name", ["Embedding", "EmbeddingBag"])
def test_signatures_types_and_initial_values_are_torchs(device, name):
    stock, ours = getattr(nn, name), getattr(te, name)
    for theirs, mine in [(stock, ours), (stock.from_pretrained, ours.from_pretrained), (stock.forward, ours.forward)]:
        expected, found = (
            [(p.name, p.default) for p in inspect.signature(f).parameters.values()] for f in (theirs, mine)
        )
        assert found[: len(expected)] == expected
    for rule in (None, te.Adagrad()):
        torch.manual_seed(0)
        module = ours(50, 8, padding_idx=-2, optimizer=rule).to(device)
        torch.manual_seed(0)
        assert torch.equal(module.weight.cpu(), stock(50, 8, padding_idx=-2).weight)
    assert isinstance(module, stock) and repr(module).endswith("padding_idx=48, optimizer=Adagrad)")
    assert not ours.from_pretrained(small.values(), optimizer=small.SGD).weight.requires_grad


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"scale_grad_by_freq": True}, "scale_grad_by_freq"),
        ({"sparse": True, "keys": te.Hashed()}, "needs an update rule"),
        ({"padding_idx": 6}, "padding_idx"),
        ({"mode": "min"}, "mode"),
        ({"dtype": torch.float64, "optimizer": small.SGD}, "float32 or bfloat16"),
    ],
)
def test_unsupported_options_raise(options, message):
    with pytest.raises(ValueError, match=message):
        te.EmbeddingBag(6, 1, **options)


def test_sparse_is_what_a_rule_does():
    module = te.Embedding.from_pretrained(small.values(), freeze=False, sparse=True, optimizer=small.SGD)
    optimizer = te.EmbeddingOptimizer(module)
    module(torch.tensor([1, 1, 3])).sum().backward()
    optimizer.step()
    assert small.weights(module) == [1, 1.8, 3, 3.9, 5, 6]


def test_the_maximum_of_negative_rows_is_negative(device):
    for ids in (torch.tensor([[1, 2], [4, 4]]), torch.tensor([[1, 2], [4, 4]]).to(device)):
        assert flat(small_bag(device, "max", sign=-1)(ids)) == [-2, -5]


def test_ragged_input_and_no_input(device):
    module, nothing = small_bag(device), torch.zeros(0, dtype=torch.int64)
    nested = torch.nested.nested_tensor([torch.tensor([1, 2]), torch.tensor([4])], layout=torch.jagged)
    assert flat(module(nested)) == [5, 5]
    assert flat(module(small.bags([1, 2], [4]), per_sample_weights=small.bags([1.0, 2.0], [3.0]))) == [8, 15]
    for where in ("cpu", device):
        for mode in ("mean", "max"):
            assert flat(small_bag(device, mode)(nothing.to(where), torch.tensor([0, 0]).to(where))) == [0, 0]
        assert module(nothing.to(where), nothing.to(where)).shape == (0, 1)


BAD_OFFSETS = [([0, 2, 0], r"offsets\[2\] is 0"), ([1, 2], r"offsets\[0\] is 1"), ([0, 5], r"offsets\[1\] is 5.* 3 ")]


@pytest.mark.parametrize(("offsets", "message"), BAD_OFFSETS)
def test_malformed_offsets(device, offsets, message):
    with pytest.raises(ValueError, match=message):
        small_bag(device)(torch.tensor([1, 2, 4]), torch.tensor(offsets))


@pytest.mark.parametrize("mode", ["sum", "max"])
@pytest.mark.parametrize("bad", [6, -1, 2**32 + 1])
def test_bad_host_ids_raise_at_once(device, mode, bad):
    with pytest.raises(te.InvalidIdError, match=f"sample 1: id {bad} "):
        small_bag(device, mode)(torch.tensor([1, 2, bad]), torch.tensor([0, 2]))
    with pytest.raises(te.InvalidIdError, match=f"sample 1: id {bad} "):
        te.Embedding(6, 1, device=device)(torch.tensor([[1, 2], [3, bad]]))


@pytest.mark.xla
class TestDeviceIds:
    @staticmethod
    def step(module, *inputs):
        optimizer = te.EmbeddingOptimizer(module)
        output = module(*(torch.tensor(values).to("xla") for values in inputs))
        output.sum().backward()
        optimizer.step()
        return output.detach()

    def test_the_step_stays_on_the_device(self):
        module, counters = small_bag("xla"), Counters()
        output = self.step(module, [1, 2, 4], [0, 2])
        sync()
        assert (counters.executions, counters.fallbacks) == (1, [])
        assert flat(output) == [5, 5]

    @pytest.mark.parametrize("bad", [6, -1, 2**32 + 1])
    @pytest.mark.parametrize("next_call", ["lookup", "state_dict"])
    def test_a_bad_id_reads_zeros_and_raises_after_the_sync(self, bad, next_call):
        module = small_bag("xla", rule=te.SGD(0.1, weight_decay_factor=0.5))
        assert flat(self.step(module, [[1, 3], [bad, 3]])) == [6, 4]
        with pytest.raises(te.InvalidIdError, match=f"sample 1: id {bad} "):
            module(torch.tensor([[0]])) if next_call == "lookup" else module.state_dict()
        assert small.weights(module) == [1, 0.9, 3, 1.8, 5, 6]

    def test_a_bad_id_raises_by_the_next_step_without_a_sync(self):
        module = te.Embedding(6, 1, optimizer=small.SGD, device="xla")
        self.step(module, [9])
        with pytest.raises(te.InvalidIdError, match="id 9 "):
            self.step(module, [1])

    def test_a_sync_before_the_step_does_not_stop_it(self):
        module = small_bag("xla")
        optimizer = te.EmbeddingOptimizer(module)
        module(torch.tensor([[0, 9]]).to("xla")).sum().backward()
        sync()
        optimizer.step()
        with pytest.raises(te.InvalidIdError):
            module.state_dict()
        assert small.weights(module) == [0.9, *small.ROWS[1:]]

    @pytest.mark.parametrize(("offsets", "message"), BAD_OFFSETS)
    def test_bad_offsets(self, offsets, message):
        module = small_bag("xla")
        assert flat(self.step(module, [1, 2, 4], offsets)) == [0] * len(offsets)
        with pytest.raises(ValueError, match=message):
            module.state_dict()
        assert small.weights(module) == small.ROWS

    def test_inference_mode(self):
        embedding, bag = te.Embedding.from_pretrained(small.values(), device="xla"), small_bag("xla", "mean")
        outside = torch.tensor([[0, 2]]).to("xla")
        with torch.inference_mode():
            for ids in (outside, torch.tensor([[0, 2]]).to("xla")):
                assert embedding(ids).tolist() == [[[1], [3]]] and bag(ids).tolist() == [[2]]

    def test_the_caller_may_reuse_its_gradient(self):
        module = te.Embedding.from_pretrained(small.values(), False, optimizer=small.SGD, device="xla")
        optimizer, gradient = te.EmbeddingOptimizer(module), torch.ones(1, 1, device="xla")
        module(torch.tensor([0]).to("xla")).backward(gradient)
        gradient.fill_(5)
        optimizer.step()
        assert small.weights(module) == [0.9, *small.ROWS[1:]]

    def test_a_bad_weight(self):
        module = small_bag("xla")
        assert flat(self.step(module, [1, 2, 4], [0, 2], [1.0, np.inf, 2.0])) == [2, 10]
        with pytest.raises(ValueError, match="sample 0: a weight is not finite"):
            module.state_dict()
        assert small.weights(module) == [1, 1.9, 3, 4, 4.8, 6]

    def test_changing_lengths_warn_once(self):
        module = small_bag("xla")
        with warnings.catch_warnings(record=True, action="always") as caught:
            for length in range(1, 5):
                self.step(module, [1] * length, [0])
        assert sum("changed length" in str(warning.message) for warning in caught) == 1
