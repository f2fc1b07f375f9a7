"""`CustomRule` on every backend."""

import copy
import functools
import itertools
import pickle
import re

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import torch_tpu_embed as te
from tests.fused.support import compare, kernels_of, make, train
from tests.support.devices import Counters, sync
from torch_tpu_embed._rules import Formula
from torch_tpu_embed._rules.trace import sample_operands
from torch_tpu_embed._tpu import rules


def adagrad(rows, slots, gradient, rate):
    total = slots["accumulators"] + gradient * gradient
    return rows - rate * gradient / total.sqrt(), {"accumulators": total}


def lion(rows, slots, gradient, rate):
    direction = torch.lerp(gradient, slots["m"], 0.9).sign()
    return rows - rate * direction, {"m": 0.99 * slots["m"] + 0.01 * gradient}


def on_the_ball(rows, slots, gradient, rate):
    rows = rows - rate * gradient
    return rows / rows.norm(dim=1, keepdim=True).clamp(min=1), {"m": slots["m"]}


def everything(rows, slots, gradient, rate):
    scale = gradient.abs().amax(1)[:, None] - gradient.amin(-1, keepdim=True) + gradient.sum(1, keepdim=True).square()
    step = F.normalize(gradient, dim=1) + torch.sigmoid(rows) * (-gradient).exp() + (1 + rows**2).log() ** 1.5
    agrees = ((gradient * slots["m"] > 0) & ~(rows <= -1)) | rows.isnan()
    step = torch.where(agrees, step, 0.5 * step).masked_fill(rows > 2, 0) * (rows != 0).float()
    step = step.clone().div_(1 + scale).sub_(2 ** (1 - rows.relu()), alpha=0.1)
    floor = torch.maximum(slots["m"], torch.tensor(0.2)).minimum(torch.ones_like(rows))
    return rows - rate.sqrt() * step / rows.shape[1], {"m": floor + torch.zeros_like(rows).clamp_max(3)}


ADAGRAD = te.CustomRule(adagrad, {"accumulators": 0.1}, 0.1)
COLUMNS = torch.linspace(0, 1, 5)


@pytest.mark.parametrize("step", [lion, on_the_ball, everything])
@pytest.mark.parametrize("dim", [1, 3, 40])
def test_it_is_fused(step, dim):
    rule = te.CustomRule(step, {"m": 0.5}, 0.1, clipvalue=0.9, weight_decay_factor=0.1)
    assert kernels_of(compare(rule, dim, [4, 300], longest=9)) == "fused"


@pytest.mark.parametrize(
    ("direction", "reason"),
    [
        (lambda g: g.cumsum(1), "uses cumsum"),
        (lambda g: g * COLUMNS, "reads a tensor"),
        (lambda g: g - g[:, :1], "uses slice"),
        (lambda g: g.double().sqrt().nan_to_num().float(), "float64"),
        (lambda g: g if g.isfinite().all() else 0 * g, "reads the value|uses"),
        (lambda g: torch.from_numpy(np.tanh(g.numpy())), "reads a tensor"),
        (lambda g: g.clone().apply_(np.tanh), "memory, with apply_"),
        (lambda g: g if np.isfinite(g.numpy()).all() else 0 * g, "memory, with numpy"),
        (lambda g: g if all(max(row) < 1e9 for row in g.tolist()) else 0 * g, "memory, with tolist"),
        (lambda g: g.div(0.3, rounding_mode="floor"), "rounding_mode"),
    ],
)
def test_what_cannot_be_fused_runs_as_torch_ops(direction, reason):
    rule = te.CustomRule(lambda rows, slots, gradient, rate: (rows - rate * direction(gradient), {}), None, 0.1)
    assert re.search(f"torch ops: it .*({reason})", kernels_of(compare(rule, 5, [300], longest=9)))


def test_a_long_function_is_fused():
    def step(rows, slots, gradient, rate):
        return functools.reduce(lambda rows, _: rows - gradient, range(600), rows), {}

    assert kernels_of(compare(te.CustomRule(step), 3, [300], steps=1, longest=1)) == "fused"


def test_lerp_rounds_as_torchs_does():
    rule = te.CustomRule(lambda rows, slots, gradient, rate: (torch.lerp(1e6 * gradient, rows, 1.0), {}))
    assert kernels_of(compare(rule, 3, [300])) == "fused"


def test_a_rule_that_is_first_used_in_inference_mode_is_fused():
    model = make(te.CustomRule(everything, {"m": 0.5}, 0.1, clipvalue=0.9, weight_decay_factor=0.1), 3, [4])
    with torch.inference_mode():
        assert kernels_of(model) == "fused"


@pytest.mark.parametrize(
    "change",
    [
        lambda gradient, number: number * gradient / 1000,
        lambda gradient, number: gradient.clamp(max=number),  # A step of ordinary values would not show these two.
        lambda gradient, number: gradient.minimum(torch.tensor(number)),
    ],
)
def test_a_number_that_the_function_reads_may_change(change):
    number = [1.0]
    rule = te.CustomRule(lambda rows, slots, gradient, rate: (rows - change(gradient, number[0]), {}))
    table = te.Embedding.from_pretrained(torch.zeros(1, 1), False, optimizer=rule)
    optimizer = te.EmbeddingOptimizer(table)
    for number[0] in (100.0, 10.0):
        table(torch.tensor([0])).backward(torch.tensor([[1000.0]]))
        optimizer.step()
    assert table.weight.item() == -110


@pytest.mark.xla
@pytest.mark.parametrize("backend", ["auto", "sparsecore"])
def test_on_xla_it_equals_the_built_in_rule(backend):
    def steps(rule, device, backend="auto"):
        table = te.TableConfig(20, 5, np.arange(100.0).reshape(20, 5) / 100, name="t")
        model = te.TPUEmbedding(te.FeatureConfig(table), rule, device=device, backend=backend)
        optimizer = te.EmbeddingOptimizer(model)
        for step in range(3):
            counters = Counters()
            model(torch.tensor([[1, 2], [2, step]])).square().sum().backward()
            optimizer.step()
            sync(device)
        assert (counters.compiles, counters.fallbacks) == (0, [])
        return model.state_dict(), model.slots("t")

    torch.testing.assert_close(steps(ADAGRAD, "xla", backend), steps(te.Adagrad(0.1), "cpu"))


@pytest.mark.parametrize(
    ("step", "reason"),
    [
        (lion, "uses sign"),
        (on_the_ball, "uses linalg_vector_norm"),
        (lambda rows, slots, gradient, rate: (rows - gradient**3, slots), "a power other than"),
        (lambda rows, slots, gradient, rate: (rows - gradient / rows.shape[1], slots), "depends on the width"),
    ],
)
def test_sparsecore_says_what_it_cannot_express(step, reason):
    table = te.TableConfig(20, 5, optimizer=te.CustomRule(step, {"m": 0}))
    with pytest.raises(ValueError, match=f"sparsecore.*{reason}"):
        te.TPUEmbedding(te.FeatureConfig(table), device="meta", backend="sparsecore")


@pytest.mark.jax
def test_sparsecores_op_is_given_the_function():
    from torch_tpu_embed._xla.sparsecore.rule import step

    def bounded(rows, slots, gradient, rate):
        total = torch.maximum(slots["m"], gradient.abs() ** 2)
        return rows - rate * (1 - rows.relu()) * gradient / total.sqrt(), {"m": total, "n": torch.ones_like(rows)}

    formula = Formula.of(te.CustomRule(bounded, {"m": 0.1, "n": 0}))
    gradient, rows, *slots, rate = operands = sample_operands(formula, 9, 8)
    new_rows, new_slots = formula.step(rows, slots, gradient, rate)
    actual = step(formula, *(one.numpy() for one in operands))
    np.testing.assert_allclose(actual, [new_rows, *new_slots], rtol=1e-5, atol=1e-6)


def test_it_is_copied_pickled_and_saved(tmp_path):
    model = make(ADAGRAD, 4, [9])
    train(model, [9])
    te.save(model, tmp_path)
    loaded = make(ADAGRAD, 4, [9])
    te.load(loaded, tmp_path)
    others = [loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    expected = train(model, [9], seed=1)
    for other in others:
        torch.testing.assert_close(train(other, [9], seed=1), expected, rtol=0, atol=0)
    with pytest.raises(ValueError, match=r"adagrad.*other"):
        te.load(make(te.CustomRule(adagrad, {"accumulators": 0.1}, name="other"), 4, [9]), tmp_path)


def test_its_name_is_the_functions():
    assert ADAGRAD.name == te.CustomRule(functools.partial(adagrad), {"accumulators": 1}).name == "adagrad"


def test_preflights_child_gets_the_function(tmp_path, device):
    writer, rule = rules.RuleWriter(tmp_path), te.CustomRule(everything, {"m": 0.5}, lambda: 0.1, clipvalue=(-1, 0.5))
    first, second = (Formula.of(rules.rebuild(tmp_path, *writer.describe(rule, 5))) for _ in range(2))
    gradient, rows, *slots, rate = (one.to(device) for one in sample_operands(first, 7, 5))
    assert first == second and first.name == "everything"
    expected = Formula.of(rule).step(rows, slots, gradient, rate)
    torch.testing.assert_close(first.step(rows, slots, gradient, rate), expected)


_COUNTER = itertools.count(1)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda w, s, g, r: (w - r * g / g.norm(), s), "mixes rows"),
        (lambda w, s, g, r: (w - r * g.cumsum(0), s), "mixes rows"),
        (lambda w, s, g, r: (w - r * g / len(g), s), "mixes rows"),
        (lambda w, s, g, r: (w, {"m": s["m"] + g.mean(0)}), "mixes rows"),
        (lambda w, s, g, r: (w.sub_(r * g), s), "in place"),
        (lambda w, s, g, r: (w + torch.randn_like(w), s), "other results"),
        (lambda w, s, g, r: (w - g / next(_COUNTER), s), "other results"),
        (lambda w, s, g, r: w - r * g, "must return (rows, slots)"),
        (lambda w, s, g, r: (w, {}), "returns the slots []"),
        (lambda w, s, g, r: (w, {"m": g.sum(1, keepdim=True)}), "[5, 1] as slot 'm'"),
        (lambda w, s, g, r: (w.double(), s), "float64"),
        (lambda w, s, g, r: (w, {"m": s["v"]}), "KeyError"),
        (lambda w, g, r: w, "TypeError"),
    ],
)
def test_a_trial_run_refuses_a_wrong_function(step, message):
    with pytest.raises(ValueError) as raised:
        te.CustomRule(step, {"m": 0.0})
    assert message in str(raised.value)


def test_a_function_for_one_width_is_refused_by_other_tables():
    rule = te.CustomRule(lambda rows, slots, gradient, rate: (rows - COLUMNS * gradient, {}))
    with pytest.raises(ValueError, match="rows of width 4"):
        te.Embedding(3, 4, optimizer=rule)


@pytest.mark.parametrize("slots", [["m"], {"weight": 0}, {"step": 0}, {1: 0}, {"m": float("nan")}, {"m": "0"}])
def test_bad_slots_are_refused(slots):
    with pytest.raises((ValueError, TypeError), match="slot"):
        te.CustomRule(lambda rows, slots, gradient, rate: (rows, slots), slots)


def test_a_rule_that_makes_a_tensor_is_fused_under_another_default_device():
    rule = te.CustomRule(lambda rows, slots, gradient, rate: (rows - torch.tensor(2.0) * gradient, slots))
    table = te.Embedding.from_pretrained(torch.zeros(3, 2), freeze=False, optimizer=rule)
    optimizer = te.EmbeddingOptimizer(table)
    table(torch.tensor([1])).sum().backward()
    with torch.device("meta"):
        (figures,) = te.summary(table).tables.values()
        optimizer.step()
    assert figures["kernels"] == "fused" and table.weight[:, 0].tolist() == [0, -2, 0]
