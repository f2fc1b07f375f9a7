import math
import pickle

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import fx, nn
from torch.testing import assert_close

from tests.xla_utils import support
from tests.xla_utils.support import nodes, trace, unchanged, xla_activity
from xla_utils import compose_unary, core_of, fuse_unary_chains, set_device

REFERENCE = {
    **{name: getattr(np, name.lower()) for name in ["Abs", "Ceil", "Cos", "Cosh", "Exp", "Expm1", "Floor"]},
    **{name: getattr(np, name.lower()) for name in ["Log", "Log1p", "Reciprocal", "Rint", "Round", "Sin"]},
    **{name: getattr(np, name.lower()) for name in ["Sinh", "Sqrt", "Square", "Tan", "Tanh"]},
    **{name: getattr(np, "arc" + name[1:]) for name in ["Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh"]},
    "Elu": lambda x: np.where(x > 0, x, np.expm1(x)),
    "Inv": lambda x: 1 / x,
    "Neg": lambda x: -x,
    "Relu": lambda x: np.maximum(x, 0),
    "Relu6": lambda x: np.clip(x, 0, 6),
    "Rsqrt": lambda x: x**-0.5,
    "Selu": lambda x: 1.0507009873554805 * np.where(x > 0, x, 1.6732632423543772 * np.expm1(x)),
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
}
SIX = ["Abs", "Sqrt", "Sin", "Exp", "Tanh", "Neg"]


def six(x):
    return x.abs().sqrt().sin().exp().tanh().neg()


@pytest.mark.parametrize(
    ("names", "value", "expected", "dtype"),
    [
        (["Sqrt", "Sqrt"], 81, 3, torch.float32),
        (["Sqrt", "Sqrt"], 81, 3, torch.float64),
        (["Sqrt", "Sin"], 81, math.sin(9), torch.float32),
        (["Cos", "Acos"], 0.5, math.acos(math.cos(0.5)), torch.float32),
        (["Tanh", "Relu"], 0.5, math.tanh(0.5), torch.float32),
        (["Tanh", "Relu"], 0.5, math.tanh(0.5), torch.float64),
        (["Relu6"], 11, 6, torch.float32),
    ],
)
def test_compositions(device, names, value, expected, dtype):
    result = compose_unary(names)(torch.tensor(value, dtype=dtype).to(device))
    assert result.device.type == device
    assert_close(result.cpu(), torch.tensor(expected, dtype=dtype), atol=1e-5, rtol=1e-5)


def apply_all(x):
    return torch.stack([compose_unary([name])(row) for name, row in zip(REFERENCE, x)])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64], ids=str)
def test_all_32_names(device, dtype):
    x = np.array([-2.5, -0.5, 0.25, 0.5, 1.5, 2.5, 7.0])
    with np.errstate(invalid="ignore"):
        expected = torch.tensor(np.stack([reference(x) for reference in REFERENCE.values()]))
    assert len(expected) == 32
    result = apply_all(torch.tensor(x, dtype=dtype).repeat(32, 1).to(device)).cpu()
    tolerance = 16 * torch.finfo(dtype).eps
    assert result.dtype == dtype
    assert_close(result.double(), expected, atol=tolerance, rtol=tolerance, equal_nan=True)


def test_all_32_gradients(device):
    points = {"Acosh": [1.3, 2.2], **dict.fromkeys(["Log", "Sqrt", "Rsqrt"], (0.3, 0.7))}
    x = np.array([points.get(name, [-0.3, 0.7]) for name in REFERENCE])
    slopes = [(f(row + 1e-6) - f(row - 1e-6)) / 2e-6 for f, row in zip(REFERENCE.values(), x)]
    leaf = torch.tensor(x).to(device).requires_grad_()
    apply_all(leaf).sum().backward()
    assert_close(leaf.grad.cpu(), torch.tensor(np.stack(slopes)), atol=1e-6, rtol=1e-6)


def test_second_derivatives_transforms_hooks_and_integers():
    chain, x = compose_unary(SIX), torch.rand(3, dtype=torch.float64).add(0.1).requires_grad_()
    assert torch.autograd.gradgradcheck(chain, x)
    assert_close(torch.func.jacrev(chain)(x), torch.func.jacrev(six)(x))
    assert_close(chain(torch.arange(3)), six(torch.arange(3)))
    calls = []
    x.register_hook(calls.append)
    chain(x).sum().backward()
    assert len(calls) == 1


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "at least one op"),
        (["Sin", "sin"], "'sin' is not supported in _UnaryOpsComposition"),
        ("Sin", "a list"),
    ],
)
def test_names_are_checked_at_construction(names, message):
    with pytest.raises(ValueError, match=message):
        compose_unary(names)


def test_one_saved_tensor_instead_of_five(device):
    def count_saved(function):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            function(torch.ones(3, device=device, requires_grad=True))
        return len(saved)

    assert (count_saved(six), count_saved(compose_unary(SIX))) == (5, 1)


@pytest.mark.xla
def test_one_lazy_node_instead_of_six():
    import torch_xla

    def count_nodes(function):
        text = torch_xla._XLAC._get_xla_tensors_text([function(torch.rand(3).to("xla"))])
        return sum(" = " in line and "device_data" not in line for line in text.splitlines())

    assert (count_nodes(six), count_nodes(compose_unary(SIX))) == (6, 1)
    assert [name for name in REFERENCE if count_nodes(compose_unary([name, "Sin"])) != 1] == []


@pytest.mark.xla
def test_eager_mode_and_other_devices():
    from torch_xla.experimental import eager_mode_context

    x = torch.rand(11)
    with eager_mode_context(True), xla_activity() as activity:
        assert_close(compose_unary(SIX)(x.to("xla")).cpu(), six(x))
    assert activity.fallbacks == []
    result = compose_unary(SIX)(x.to("xla:2"))
    assert str(result.device) == "xla:2"
    assert_close(result.cpu(), six(x))


def chains(module):
    return {name: node.kwargs["names"] for name, node in nodes(module).items() if "names" in node.kwargs}


@pytest.mark.parametrize("tracer", ["symbolic", "export"])
def test_a_chain_becomes_one_node(tracer, device):
    x = torch.randn(5)
    module = trace(tracer, six, x)
    with unchanged(module):
        fused = fuse_unary_chains(module)
    assert chains(fused) == {"neg": tuple(SIX)}
    assert len(module.graph.nodes) - len(fused.graph.nodes) == 5
    assert_close(fused(x.to(device)).cpu(), six(x))
    assert str(fuse_unary_chains(fused).graph) == str(fused.graph)


def test_modules_functions_and_operators_fuse_and_the_result_can_be_stored():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(nn.ELU(), nn.ReLU6(), nn.Tanh())

        def forward(self, x):
            return -F.selu(self.layers(x))

    fused, x = fuse_unary_chains(fx.symbolic_trace(Model())), torch.randn(4)
    for module in (fused, pickle.loads(pickle.dumps(fused))):
        assert list(chains(module).values()) == [("Elu", "Relu6", "Tanh", "Selu", "Neg")]
    assert_close(torch.export.export(fused, (x,)).module()(x), Model()(x))


def test_shared_and_fetched_values_end_a_chain():
    def function(x):
        shared = x.sin().cos()
        fetched = shared.exp().tanh()
        return fetched, fetched.neg(), shared + 1

    fused, x = fuse_unary_chains(fx.symbolic_trace(function)), torch.randn(3)
    assert chains(fused) == {"cos": ("Sin", "Cos"), "tanh": ("Exp", "Tanh")}
    assert_close(fused(x), function(x))


def overwritten(x):
    y = x.exp().tanh()
    x.add_(1)
    return y


def hooked():
    model = nn.Sequential(nn.Tanh(), nn.Sigmoid())
    model[0].register_forward_hook(lambda module, inputs, result: result + 1)
    return model


@pytest.mark.parametrize(
    "model",
    [
        lambda x: x.sin(),
        lambda x: F.elu(x.sin(), alpha=2.0),
        lambda x: x.sin().round(decimals=1),
        lambda x: F.relu(x.sin(), inplace=True),
        lambda x: -(-x.size(0)),  # noqa: B002
        nn.Sequential(nn.Tanh(), nn.ELU(2.0)),
        nn.Sequential(nn.Tanh(), nn.ReLU(inplace=True)),
        overwritten,
        hooked(),
    ],
)
def test_what_is_not_a_plain_chain_is_left_alone(model):
    module = fx.symbolic_trace(model)
    assert str(fuse_unary_chains(module).graph) == str(module.graph)


def test_a_chain_has_one_dtype_one_device_and_no_control_edges():
    assert chains(fuse_unary_chains(trace("export", six, torch.arange(3)))) == {"neg": tuple(SIX[2:])}

    module = fx.symbolic_trace(six)
    for name in ("exp", "tanh", "neg"):
        set_device(nodes(module)[name], "xla:1")
    fused = fuse_unary_chains(module)
    assert chains(fused) == {"sin": tuple(SIX[:3]), "neg": tuple(SIX[3:])}
    assert core_of(nodes(fused)["neg"], 2) == 1

    module = fx.symbolic_trace(six)
    nodes(module)["neg"].meta["custom"] = {"control_inputs": ["abs_1"]}
    assert chains(fuse_unary_chains(module)) == {"tanh": tuple(SIX[1:5])}


def check_random_fusion(tracer, program, device):
    module = trace(tracer, program.module(), *support.random_inputs())
    inputs = support.random_inputs()
    expected = support.with_gradients(module(*inputs), [*inputs, module.weight])
    with unchanged(module):
        fused = fuse_unary_chains(module)
    if any(name == "chain" for name, _, _ in program.steps):
        assert len(fused.graph.nodes) < len(module.graph.nodes)
    fused, inputs = fused.to(device), support.random_inputs(device)
    assert_close(support.with_gradients(fused(*inputs), [*inputs, fused.weight]), expected, atol=1e-4, rtol=1e-4)


@settings(max_examples=50)
@given(support.programs, st.sampled_from(["symbolic", "symbolic", "export"]))
def test_random_graphs(program, tracer):
    check_random_fusion(tracer, program, "cpu")


@pytest.mark.xla
@settings(max_examples=8)
@given(support.programs)
def test_random_graphs_on_xla(program):
    check_random_fusion("symbolic", program, "xla")
