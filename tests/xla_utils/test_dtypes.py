"""Operators on every dtype, in exports and under `shape_checked` on XLA: eager's result, or a refusal by name."""

import functools
import itertools
import math
import operator
import re
from typing import Any, NamedTuple

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from torch.utils import _pytree as pytree

from tests.support.devices import run_child, sync
from tests.xla_utils.support import export_outputs, trace, xla_activity
from xla_utils import shape_checked

pytestmark = pytest.mark.xla

INTEGERS = [1, 7, -3, 0, 100, -128, 45, 2, 255, 2**24 + 1, -(2**40) - 3, 5]
FLOATS = [0.5, 7.0, -2.5, 0.0, 100.25, -0.0, 0.1, 1.0, math.inf, math.nan, -6.0, 3.0]
DTYPES = "bool uint8 int8 int32 int64 float16 bfloat16 float32 float64"
NUMBERS = [True, 3, -2, 300, 2**33 + 6, 0.5, -2.5, 1e5]


def values(name):
    dtype = getattr(torch, name)
    return torch.tensor(FLOATS if dtype.is_floating_point else INTEGERS).to(dtype)


# Second operands have no 0, since eager PyTorch refuses to divide integers by it.
FIRST = {name: values(name) for name in DTYPES.split()}
SECOND = {f"other {name}": value.masked_fill(value == 0, 3).roll(3) for name, value in FIRST.items()}
SCALARS = {"int64 scalar": torch.tensor(300), "float64 scalar": torch.tensor(2.5, dtype=torch.float64)}
TENSORS = FIRST | SECOND | SCALARS


def named(module, names):
    return {name: getattr(module, name) for name in names.split()}


UNARY = {
    **named(torch, "abs acos acosh angle asin asinh atan atanh bitwise_not ceil clone cos cosh deg2rad digamma erf"),
    **named(torch, "erfc erfinv exp exp2 expm1 floor frac isfinite isinf isnan isneginf isposinf lgamma log log10"),
    **named(torch, "log1p log2 logical_not logit nan_to_num neg reciprocal relu round rsqrt sgn sigmoid sign signbit"),
    **named(torch, "sin sinc sinh sqrt square tan tanh trunc"),
    **named(F, "celu elu hardshrink hardsigmoid hardswish hardtanh leaky_relu logsigmoid mish relu6 selu silu"),
    **named(F, "softplus softshrink softsign tanhshrink"),
    "gelu": lambda x: F.gelu(x.clamp(max=1000)),  # eager's result for infinity depends on the dtype
    "logit with eps": lambda x: (x.logit(eps=0.2), torch.special.logit(x, 1e-3)),
    "round with decimals": lambda x: x.round(decimals=1),
    "threshold": lambda x: F.threshold(x, 0.5, 2),
    "hardtanh with fractions": lambda x: F.hardtanh(x, -0.5, 2.5),
    "casts": lambda x: (x.bool(), x.double(), x.half(), x.nan_to_num().clamp(0, 100).to(torch.uint8)),
}
ALONG_A_DIM = named(torch, "sum nansum prod mean any all cumsum cumprod count_nonzero logsumexp var softmax")
REDUCTIONS = {
    **{name: functools.partial(function, dim=0) for name, function in ALONG_A_DIM.items()},
    **{f"{name} of all": getattr(torch, name) for name in ("sum", "prod", "any", "all")},
    "extremes": lambda x: [reduce(x.nan_to_num()) for reduce in (torch.amax, torch.amin, torch.max, torch.min)],
    "argmax": lambda x: (x.nan_to_num().argmax(), x.nan_to_num().argmin(0)),
    "sort": lambda x: x.nan_to_num().sort().values,
    "sum as int32": lambda x: x.nan_to_num().clamp(0, 100).sum(0, dtype=torch.int32),
    "mean as float32": lambda x: x.mean(0, dtype=torch.float32),
}
BINARY = {
    **named(operator, "add sub mul truediv floordiv mod pow eq ne lt le gt ge and_ or_ xor lshift rshift"),
    **named(torch, "atan2 copysign floor_divide fmax fmin fmod heaviside hypot logaddexp maximum minimum remainder"),
    **named(torch, "logical_and logical_or logical_xor xlogy float_power isclose bitwise_left_shift"),
    **named(torch, "divide multiply subtract greater less_equal not_equal"),
    "max": lambda a, b: torch.max(a, other=b),
    "add with alpha": lambda a, b: torch.add(a, b, alpha=3),
    "div towards zero": lambda a, b: torch.div(a, b, rounding_mode="trunc"),
    "clamp from below": lambda a, b: torch.clamp(a, min=b),
    "clamp from above": lambda a, b: torch.clamp_max(a, b),
    "where": lambda a, b: torch.where(a > 1, a, b),
    "masked_fill": lambda a, b: torch.masked_fill(a, a > 1, b),
    "lerp": lambda a, b: torch.lerp(a, a * 2, b),
    "addcmul": lambda a, b: torch.addcmul(a, a, b, value=2),
    "stack": lambda a, b: torch.stack([a, b], 1),
    **{
        f"{name} in place": lambda a, b, name=name: getattr(operator, f"i{name}")(a.clone(), b)
        for name in ("add", "mul", "floordiv", "mod", "rshift", "or")
    },
}
OPERATORS = UNARY | REDUCTIONS | BINARY
# torch-xla runs these on the host, so an export refuses them.
ON_THE_HOST = {
    "angle",
    "copysign",
    "digamma",
    "exp2",
    "fmax",
    "fmin",
    "hypot",
    "lgamma",
    "round with decimals",
    "signbit",
}
TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 1e-5, torch.float64: 1e-6}


class Case(NamedTuple):
    """An operator, and its operands: numbers, or names in `TENSORS`."""

    name: str
    operands: tuple[Any, ...]

    def __call__(self, tensors):
        operands = [tensors[operand] if isinstance(operand, str) else operand for operand in self.operands]
        return pytree.tree_leaves(OPERATORS[self.name](*operands))


def cases_of(name):
    """Every combination of operands that eager PyTorch takes."""
    combinations = [(first,) for first in FIRST]
    if name in BINARY:
        combinations = [*itertools.product(FIRST, [*SECOND, *SCALARS, *NUMBERS]), *itertools.product([3, 0.5], SECOND)]
    return [case for operands in combinations if runs_eagerly(case := Case(name, operands))]


def runs_eagerly(case):
    try:
        case(TENSORS)
    except (RuntimeError, TypeError, AttributeError):
        return False
    return True


def exported(cases):
    used = {name: value for name, value in TENSORS.items() if any(name in case.operands for case in cases)}

    def function(*tensors):  # returning them keeps the inputs that an operator does not read
        return [case(dict(zip(used, tensors))) for case in cases], tensors

    results = iter(export_outputs(trace("export", function, *used.values()), *used.values())(*used.values()))
    return [[next(results) for _ in case(TENSORS)] for case in cases]


def checked(cases, is_padded):
    """Each vector follows two rows of padding, or is as it is."""

    @shape_checked
    def function(tensors, keep):
        tensors = {name: value[keep] if is_padded and value.dim() else value for name, value in tensors.items()}
        return [case(tensors) for case in cases]

    longer = {name: torch.cat([x[-2:], x]) if is_padded and x.dim() else x for name, x in TENSORS.items()}
    tensors, keep = pytree.tree_map(lambda value: value.to("xla"), (longer, torch.arange(len(FLOATS) + 2) >= 2))
    results, structure = pytree.tree_flatten(function(tensors, keep))
    sync()
    return pytree.tree_unflatten([result.cpu() for result in results], structure)


PATHS = {
    "export": exported,
    "padded": lambda cases: checked(cases, is_padded=True),
    "not padded": lambda cases: checked(cases, is_padded=False),
}


def faults(path, cases):
    """A line for each result that differs from eager's."""
    found = []
    for case, results in zip(cases, PATHS[path](cases), strict=True):
        for result, expected in zip(results, case(TENSORS), strict=True):
            tolerance = TOLERANCES.get(expected.dtype, 0)
            try:
                assert_close(result, expected, rtol=tolerance, atol=tolerance / 10, equal_nan=True)
            except AssertionError:
                found.append(f"{case} gives {result}, not {expected}")
    return found


def torch_export_takes(case):
    """It refuses to shift booleans, and takes a boolean to the power of True for an integer."""
    has_boolean = any(operand is True or operand in ("bool", "other bool") for operand in case.operands)
    return not (has_boolean and re.match("[lr]shift", case.name)) and case != Case("pow", ("bool", True))


def check_every_dtype(path, names):
    sync()  # this loads torch-xla in the child
    found = []
    for name in names:
        cases = [case for case in cases_of(name) if path != "export" or torch_export_takes(case)]
        assert cases
        if path == "export" and name in ON_THE_HOST:
            with pytest.raises(ValueError, match=f"{name.split()[0]}.* is not capturable"):
                exported(cases)
        else:
            found += faults(path, cases)
    assert not found, "\n".join(found)


@pytest.mark.exhaustive
@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("part", range(4))
def test_every_dtype(part, path):
    """In parts, since XLA's CPU device maps memory for each kernel, and the whole grid passes Linux's limit on maps."""
    run_child(check_every_dtype, path, list(OPERATORS)[part::4])


# Some of each kind that torch-xla gets wrong, or fails on.
SAMPLE = [
    *(Case(name, ("bool",)) for name in ("sign", "isnan", "isneginf", "cumsum", "count_nonzero", "logsumexp")),
    *(Case(name, ("float32",)) for name in ("logit with eps", "elu", "threshold", "hardtanh with fractions")),
    *(Case(name, ("int64", 0.5)) for name in ("clamp from below", "mod", "floordiv", "gt")),
    *(Case(name, ("int64", "other int64")) for name in ("floordiv", "pow", "rshift", "mod in place")),
    *(Case(name, ("float32", "other float32")) for name in ("floordiv", "mod", "maximum", "clamp from above")),
    *(Case(name, ("uint8", number)) for name in ("gt", "eq") for number in (300, -2, "int64 scalar")),
    Case("nan_to_num", ("bfloat16",)),
    Case("softsign", ("int32",)),
    Case("truediv", ("float16", 1e5)),
    Case("mod", (3, "other int64")),
    Case("xlogy", ("float32", 3)),
]


@pytest.mark.parametrize("path", PATHS)
def test_a_sample_of_dtypes(path):
    assert faults(path, SAMPLE) == []


@pytest.mark.parametrize("divide", [operator.floordiv, operator.mod, torch.fmod])
def test_integers_cannot_be_divided_by_zero(divide):
    a, b = torch.tensor([7, 8]), torch.tensor([2, 0])
    program = export_outputs(trace("export", divide, a, a.clone()), a, a)
    selected = shape_checked(lambda a, b, least: divide(a[b >= least], b[b >= least]))
    assert_close(selected(a.to("xla"), b.to("xla"), 1), divide(a[:1], b[:1]))
    for call in (lambda: program(a, b), lambda: selected(a.to("xla"), b.to("xla"), 0)):
        with pytest.raises(RuntimeError, match="divides integers by 0"):
            call()
    assert shape_checked(lambda a: divide(a[a > 9], (a > 9).sum()))(a.to("xla")).tolist() == []


@pytest.mark.parametrize("is_padded", [True, False])
def test_gradients_at_corners_and_bounds(is_padded):
    def function(x):
        x = x[x < 9] if is_padded else x
        activations = (F.relu6, F.hardtanh, F.hardswish, F.elu, F.selu, F.celu, lambda x: F.relu6(x + 0, inplace=True))
        bounded = (
            x.clamp(0, 1),
            x.clamp(min=torch.ones_like(x)),
            x.logit(0.25),
            x % 0.75,
            x.div(0.75, rounding_mode="floor"),
        )
        return [*(activation(x) for activation in activations), *bounded, torch.maximum(x, x * x)]

    def gradients(function, device):
        x = torch.tensor([-3.0, -1.0, -0.5, 0.0, 0.25, 0.5, 1.0, 3.0, 6.0, 7.0]).to(device).requires_grad_()
        return torch.stack([torch.autograd.grad(y.sum(), x, retain_graph=True)[0] for y in function(x)]).cpu()

    assert_close(gradients(shape_checked(function), "xla"), gradients(function, "cpu"))


def test_scalars_on_the_host_and_complex_numbers():
    def function(x):
        z, two = torch.complex(x, x), torch.tensor(2.0)
        return torch.maximum(x, two), two % x, x[x > 0].clamp(max=two), z.abs(), z * 2, z == 1, z.sum()

    x = torch.tensor([-1.5, 0.5, 3.0])
    assert_close([result.cpu() for result in shape_checked(function)(x.to("xla"))], function(x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_still_chooses_dtypes(dtype):
    def function(x):
        return x.pow(2), x.exp(), x.sum(), x + 1, x.clamp(0, 1), x.prod(), x * 2

    x = torch.rand(4).to("xla", dtype)
    with torch.autocast("xla", dtype):
        assert [y.dtype for y in shape_checked(function)(x)] == [y.dtype for y in function(x)]


def test_new_numbers_compile_nothing():
    function = shape_checked(lambda x, scale: (x[x > 0] % scale).clamp(min=scale / 2).sum() + (x // scale).sum())
    x = torch.arange(-3, 9)
    function(x.to("xla"), 1.25).cpu()
    with xla_activity() as activity:
        for scale in (1.5, 2.75, 3.5):
            assert_close(function(x.to("xla"), scale).cpu(), function.__wrapped__(x, scale))
    assert (activity.compiles, activity.fallbacks) == (0, [])


def assert_as_in_eager(function, *inputs):
    results = shape_checked(function)(*(value.to("xla") for value in inputs))
    assert_close(pytree.tree_map(torch.Tensor.cpu, results), function(*inputs))


@pytest.mark.parametrize("is_padded", [True, False])
def test_a_tensor_that_stands_for_a_number_is_read(is_padded):
    def function(x, number):
        ids = x.long()
        x, ids = (x[x < 9], ids[x < 9]) if is_padded else (x, ids)
        results = x.clamp(0.1, number), ids.clamp(0.1, max=number), torch.add(x, x, alpha=number)
        return *results, F.leaky_relu(x, number), F.hardtanh(x, -number, number), torch.addcmul(x, x, x, value=number)

    for number in (0.5, 2.5):
        assert_as_in_eager(function, torch.tensor([-1.5, 0.25, 3.0]), torch.tensor(number))


def test_a_tensor_may_name_a_dimension_but_not_lose_its_gradient():
    assert_as_in_eager(lambda x: (x.cumsum(torch.tensor(0)), x[0].cumsum(torch.tensor(0))), torch.rand(2, 3))
    x = torch.ones(2, device="xla", requires_grad=True)
    with pytest.raises(TypeError, match="clamp"):
        shape_checked(lambda x: x.clamp(0.1, x.sum()))(x)


def test_a_result_shares_no_memory_with_its_operand():
    assert_as_in_eager(lambda x: (x.cumprod(0).add_(1), (x**1).add_(1), x), torch.tensor([[2, 3]]))


def test_function_transforms():
    """No other test has these dtypes and ranks, so the calls are first recorded inside the transforms."""

    def function(x, ids):
        slopes = torch.func.grad(lambda x: F.elu(x, 0.75).sum())(x)
        return slopes, torch.vmap(lambda ids: 7 // ids + ids % 2.5)(ids)

    x, ids = torch.tensor([[[-1.5, 0.5]]]), torch.tensor([[[2], [3]]], dtype=torch.int16)
    assert_as_in_eager(function, x, ids)
    with pytest.raises(RuntimeError, match="divides integers by 0"):
        shape_checked(function)(x.to("xla"), (ids - 2).to("xla"))


def test_other_spellings_of_an_operator():
    """A graph from `torch.export` calls overloads."""

    def function(ids):
        out = torch.zeros(3, device=ids.device)
        assert torch.clamp(ids, 0.5, out=out) is out
        resized = torch.remainder(ids, 1.5, out=out.new_empty(0))
        return out, resized, torch.ops.aten.clamp.default(ids, 0.5), torch.ops.aten.remainder_.Scalar(ids - 9, 4)

    assert_as_in_eager(function, torch.arange(3))
    with pytest.raises(RuntimeError, match="can't be cast"):
        shape_checked(lambda ids: torch.add(ids, 0.5, out=ids))(torch.arange(3, device="xla"))


def test_inference_mode_takes_tensors_from_before_it():
    """torch-xla can make no view of those."""
    ids = torch.tensor([[2, 3], [4, 5]])
    moved, function = ids.to("xla"), lambda ids: (ids.cumprod(0), ids.masked_scatter(ids > 3, ids))
    with torch.inference_mode():
        assert_close([result.cpu() for result in shape_checked(function)(moved)], function(ids))


def test_a_namesake_in_another_namespace_is_left_alone():
    """It has no kernel for the host, where calls are recorded."""
    library = torch.library.Library("namesakes", "DEF")
    library.define("clamp(Tensor x) -> Tensor")
    library.impl("clamp", lambda x: x + 1, "XLA")
    op = torch.ops.namesakes.clamp
    assert shape_checked(lambda x: op.default(op(x)))(torch.zeros(1, device="xla")).tolist() == [2]
