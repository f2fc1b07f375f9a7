"""`extra` comes back with its types, or is refused before anything is written."""

import collections
import math
import random
import tempfile
from collections import Counter, OrderedDict

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.optim import lr_scheduler

import torch_tpu_embed as te
from torch_tpu_embed._checkpoint.manifest import DTYPES
from torch_tpu_embed._checkpoint.values import MAX_DEPTH


def round_trip(extra):
    with tempfile.TemporaryDirectory() as folder:
        te.save(nn.Identity(), folder, extra)
        return te.load(nn.Identity(), folder)


def assert_identical(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert_identical(list(actual.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for one, other in zip(actual, expected, strict=True):
            assert_identical(one, other)
    elif isinstance(expected, torch.Tensor):
        assert (actual.dtype, actual.shape, actual.layout) == (expected.dtype, expected.shape, expected.layout)
        assert repr(actual.to_dense().tolist()) == repr(expected.to_dense().tolist())
    elif isinstance(expected, np.ndarray | np.generic):
        np.testing.assert_array_equal(actual, expected, strict=True)
    elif isinstance(expected, float):
        assert repr(actual) == repr(expected)
    else:
        assert actual == expected


EXAMPLES = {
    "scalars": [None, True, False, 0, 1, 1.0, -0.0, 5e-324, math.inf, -math.inf, math.nan, "", "é\n\0\ud800", b"\xff"],
    "big ints": [2**53, -(2**64) - 1, 10**5000],
    "keys": {1: "int", "1": "str", (1, "a"): "tuple", None: 0, 2.5: 1, False: 2},
    "keys that look like tags": [{"tensor": 0}, {"dict": []}, {"float": "inf"}],
    "containers": [(), [], {}, ((1,), [2]), OrderedDict(b=1, a=2), Counter([3, 3, 7]), {1, 2}, torch.Size([2, 3])],
    "dtypes": [torch.arange(6.0).reshape(2, 3).to(dtype) for dtype in DTYPES.values()],
    "shapes": [torch.tensor(2.5), torch.zeros(0), torch.zeros(2, 0, 3), torch.ones(1).expand(700, 2), torch.eye(3).T],
    "lazy views": [torch.tensor([1 + 2j]).conj(), torch.tensor([1 + 2j]).conj().imag],
    "sparse": [torch.eye(3).to_sparse(), torch.sparse_coo_tensor([[1, 1]], [[1.0], [2.0]], (3, 1))],
    "numpy": [np.float64(0.1), np.int32(3), np.bool_(True), np.arange(6).reshape(2, 3).T[::-1], np.array(1.5)],
    "generators": [torch.get_rng_state(), random.getstate(), np.random.get_state(), np.random.PCG64(0).state],
}


@pytest.mark.parametrize("name", EXAMPLES)
def test_examples(name):
    assert_identical(round_trip(EXAMPLES[name]), EXAMPLES[name])


_SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text() | st.binary()
_TENSORS = st.lists(st.integers(0, 9), max_size=4).map(torch.randn)


def _containers(inner):
    mappings = st.dictionaries(st.text() | st.integers() | st.tuples(st.integers()), inner)
    return st.lists(inner) | st.lists(inner).map(tuple) | mappings | mappings.map(OrderedDict)


@given(st.recursive(_SCALARS | _TENSORS, _containers, max_leaves=12))
def test_any_nesting(extra):
    assert_identical(round_trip(extra), extra)


@pytest.mark.parametrize("name", ["SGD", "Adam", "AdamW", "Adagrad", "Adadelta", "RMSprop", "NAdam", "ASGD", "LBFGS"])
def test_stock_optimizers(name):
    parameter = nn.Parameter(torch.randn(3))
    optimizer = getattr(torch.optim, name)([parameter], lr=0.1)

    def closure():
        (loss := parameter.pow(4).sum()).backward()
        return loss.item()

    optimizer.step(closure)
    assert_identical(round_trip(optimizer.state_dict()), optimizer.state_dict())


SCHEDULERS = {
    "MultiStepLR": lambda o: lr_scheduler.MultiStepLR(o, [2, 4, 4]),
    "LambdaLR": lambda o: lr_scheduler.LambdaLR(o, lambda step: np.float64(0.9) ** step),
    "OneCycleLR": lambda o: lr_scheduler.OneCycleLR(o, 1.0, 10, cycle_momentum=False),
    "CyclicLR": lambda o: lr_scheduler.CyclicLR(o, 0.1, 1.0, 2, cycle_momentum=False),
    "CosineAnnealingWarmRestarts": lambda o: lr_scheduler.CosineAnnealingWarmRestarts(o, 4),
    "ReduceLROnPlateau": lambda o: lr_scheduler.ReduceLROnPlateau(o, patience=1),
    "SequentialLR": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 5)], [4]
    ),
}


@pytest.mark.parametrize("name", SCHEDULERS)
def test_stock_schedulers_go_on_with_the_tables_rates(name, tmp_path):
    def start():
        model = te.Embedding(2, 1, optimizer=te.SGD(0.5))
        return model, SCHEDULERS[name](te.EmbeddingOptimizer(model))

    def rates(scheduler, steps):
        for _ in range(steps):
            yield scheduler.optimizer.param_groups[0]["lr"]
            scheduler.optimizer.step()
            scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))

    (model, scheduler), (other, resumed) = start(), start()
    list(rates(scheduler, 3))
    te.save(model, tmp_path, scheduler.state_dict())
    resumed.load_state_dict(te.load(other, tmp_path))
    assert list(rates(resumed, 5)) == list(rates(scheduler, 5))


def test_a_state_dict_keeps_its_module_versions():
    state = nn.BatchNorm1d(2).state_dict()
    assert_identical(round_trip(state)._metadata, state._metadata)


def test_tensors_come_back_on_the_cpu_with_no_history(device):
    parameter = nn.Parameter(torch.arange(3.0).to(device))
    loaded = round_trip([parameter, parameter * 2])
    assert_identical(loaded, [torch.arange(3.0), torch.arange(3.0) * 2])
    assert all(tensor.is_cpu and not tensor.requires_grad for tensor in loaded)


@pytest.mark.parametrize(
    "value",
    [
        object(),
        len,
        collections.namedtuple("Point", "x")(1),
        collections.defaultdict(list),
        np.array(["text"]),
        np.array([None]),
        torch.nested.nested_tensor([torch.ones(1)], layout=torch.jagged),
        torch.empty(1, dtype=torch.bits8),
        {frozenset(): 1},
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_types_are_refused_before_anything_is_written(value, tmp_path):
    with pytest.raises(TypeError, match=r"extra\['loader'\]\[1\] .*a checkpoint cannot hold"):
        te.save(nn.Linear(1, 1), tmp_path / "new", {"loader": [0, value]})
    assert not list(tmp_path.iterdir())


def test_nesting_has_a_limit():
    extra = 1
    for _ in range(MAX_DEPTH):
        extra = {0: extra}
    assert round_trip(extra) == extra
    loop = []
    loop += [loop, loop]
    for value in ([extra], loop):
        with pytest.raises(ValueError, match="nested more than 64 deep, or holds itself"):
            round_trip(value)
