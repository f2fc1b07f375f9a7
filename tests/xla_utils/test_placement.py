import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import fx, nn
from torch.testing import assert_close

from tests.xla_utils import support
from tests.xla_utils.support import nodes, trace, unchanged, xla_activity
from xla_utils import core_of, place_from_neighbors, place_graph, set_device, split_by_core

DEVICES = [f"xla:{core}" for core in range(4)]


def pinned(module, **cores):
    for name, core in cores.items():
        set_device(nodes(module)[name], f"xla:{core}")
    return module


def cores_of(module):
    return {name: core_of(node, 4) for name, node in nodes(module).items() if node.op != "output"}


def test_the_one_hop_rule():
    a, b, c, _ = fx.symbolic_trace(lambda a, b: a + b).graph.nodes
    set_device(a, "foo")
    with pytest.raises(ValueError, match="Malformed assigned device 'foo' on node a"):
        place_from_neighbors(c)

    set_device(a, "/device:TPU_REPLICATED_CORE:2")
    place_from_neighbors(c)
    assert (core_of(b, 4), core_of(c, 4)) == (None, 2)

    set_device(b, "/device:TPU_REPLICATED_CORE:1")
    place_from_neighbors(c)
    assert core_of(c, 4) == 1

    place_from_neighbors(a, out_edges=True)
    assert core_of(a, 4) == 1
    assert a.meta["custom"]["device"] == "/device:TPU_REPLICATED_CORE:1"


def test_distant_nodes_and_control_edges_place_nothing():
    x, sin, cos, _ = fx.symbolic_trace(lambda x: x.sin().cos()).graph.nodes
    set_device(x, "xla:1")
    set_device(sin, "/device:CPU:0")
    cos.meta["custom"] = {"control_inputs": ["x"]}
    place_from_neighbors(cos)
    assert core_of(cos, 4) is None
    set_device(cos, "xla:3")
    place_from_neighbors(cos)
    assert core_of(cos, 4) == 3


@pytest.mark.parametrize(
    ("device", "core"),
    [
        ("xla:2", 2),
        (torch.device("xla:3"), 3),
        ("/job:worker/replica:0/task:1/device:TPU_REPLICATED_CORE:0", 0),
        ("/device:TPU_REPLICATED_CORE", None),
        ("/device:TPU_REPLICATED_CORE:*", None),
        ("/device:TPU:1", None),
        ("/cpu:0", None),
        ("cpu", None),
        ("xla", None),
        ("", None),
        (None, None),
    ],
)
def test_device_names(device, core):
    node = fx.Graph().placeholder("x")
    set_device(node, device)
    assert core_of(node, 4) == core


@pytest.mark.parametrize("device", ["xla:-1", "xla:two", "/device:", "/core:1", "xla:1\n"])
def test_malformed_device_names(device):
    node = fx.Graph().placeholder("x")
    set_device(node, device)
    with pytest.raises(ValueError, match="Malformed assigned device"):
        core_of(node, 4)


def test_only_parsing_bounds_the_core():
    module = pinned(fx.symbolic_trace(lambda x: x.sin()), x=4)
    place_from_neighbors(nodes(module)["sin"])
    assert core_of(nodes(module)["sin"], 5) == 4
    with pytest.raises(ValueError, match="Invalid replicated core id 4"):
        place_graph(module, 4)
    with pytest.raises(ValueError, match="num_cores must be a positive integer, got 0"):
        place_graph(module, 0)


def test_a_graph_is_filled_around_its_pins():
    module = fx.symbolic_trace(lambda x, w, z: ((x.sin().cos() * w.exp()).tanh(), w.neg(), z.abs()))
    pinned(module, sin=1, mul=3)
    with unchanged(module):
        placed = place_graph(module, 4)
    expected = {
        "x": 1,
        "sin": 1,
        "cos": 1,
        "w": 3,
        "exp": 3,
        "mul": 3,
        "tanh": 3,
        "neg": 3,
        "z": 0,
        "abs_1": 0,
    }
    assert cores_of(placed) == expected


def test_pins_survive_export_and_save(tmp_path):
    program = torch.export.export(support.Function(torch.sin), (torch.ones(1),))
    torch.export.save(pinned(program, sin=2), tmp_path / "model.pt2")
    assert cores_of(torch.export.load(tmp_path / "model.pt2"))["sin"] == 2


@pytest.mark.parametrize(
    ("devices", "message"),
    [
        ([], "one device per core"),
        ("xla:0", "one device per core"),
        (["tpu"], "'tpu' is not a device"),
        (["cpu"], "Invalid replicated core id 1"),
        pytest.param(["xla:0", "xla:99"], "there is no device xla:99", marks=pytest.mark.xla),
    ],
)
def test_bad_devices(devices, message):
    with pytest.raises(ValueError, match=message):
        split_by_core(pinned(fx.symbolic_trace(lambda x: x.sin()), sin=1), devices)


@pytest.mark.xla
def test_a_transformer_runs_on_four_devices():
    model, x = support.encoder(), torch.randn(2, 5, 16, requires_grad=True)
    module = trace("export", model, x)
    for core in range(4):
        for node in support.layer_nodes(module, f"layers.{core}"):
            set_device(node, f"xla:{core}")
    with unchanged(module):
        split = split_by_core(module, DEVICES)
    weights = dict(split.named_parameters())
    assert {name: str(w.device) for name, w in weights.items()} == {
        name: f"xla:{name.split('.')[1]}" for name, _ in model.named_parameters()
    }

    with xla_activity() as activity:
        result = split(x)
        result.cpu()
    # The four layers are one program, so the devices share a compile.
    assert (str(result.device), activity.compiles, activity.fallbacks) == ("xla:3", 1, [])
    names = [f"layers.{core}.linear1.weight" for core in range(4)]
    assert_close(
        support.with_gradients([result], [x, *(weights[name] for name in names)]),
        support.with_gradients([model(x)], [x, *map(model.get_parameter, names)]),
        atol=1e-5,
        rtol=1e-4,
    )


@pytest.mark.xla
def test_training_matches_one_device_and_stops_compiling():
    import torch_xla

    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 4), nn.Linear(4, 1))
    split = split_by_core(pinned(fx.symbolic_trace(model), _0=0, _2=1, _3=0), DEVICES)
    optimizers = {net: torch.optim.SGD(net.parameters(), lr=0.1) for net in (model, split)}

    def step():
        x = torch.randn(5, 3)
        for net, optimizer in optimizers.items():
            optimizer.zero_grad()
            net(x).square().mean().backward()
            optimizer.step()
        torch_xla.sync()

    for _ in range(3):
        step()
    with xla_activity() as activity:
        for _ in range(3):
            step()
    assert (activity.compiles, activity.fallbacks) == (0, [])
    assert_close({key: value.cpu() for key, value in split.state_dict().items()}, dict(model.state_dict()))


@pytest.mark.xla
def test_tied_weights_stay_tied():
    model = nn.Sequential(nn.Linear(2, 2), nn.Tanh(), nn.Linear(2, 2))
    model[2].weight = model[0].weight
    split = split_by_core(pinned(fx.symbolic_trace(model), _0=1, _1=2, _2=3), DEVICES)
    assert split.get_parameter("0.weight") is split.get_parameter("2.weight")
    assert cores_of(split)["_2"] == 1
    x = torch.randn(3, 2)
    assert_close(split(x).cpu(), model(x))


@pytest.mark.xla
def test_a_tied_weight_of_an_exported_program_lives_where_it_is_used():
    model, x = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2)), torch.randn(3, 2)
    model[1].weight = model[0].weight
    split = split_by_core(pinned(torch.export.export(model, (x,)), linear=1), DEVICES)
    assert {str(weight.device) for weight in split.parameters()} == {"xla:1"}
    assert_close(split(x).cpu(), model(x))


@pytest.mark.xla
@pytest.mark.parametrize("tracer", ["symbolic", "export"])
def test_new_tensors_follow_their_core_and_inputs_are_written_back(tracer):
    def function(x):
        before = x * 2
        x.add_(1)
        return before + x.float() + torch.arange(x.size(0)) + torch.ones(x.shape, device=x.device)

    x, expected = torch.zeros(3), torch.zeros(3)
    module = pinned(trace(tracer, function, x.clone()), mul=1, add_=2, add=1, arange=3)
    split = copy.deepcopy(split_by_core(module, DEVICES))
    assert_close(split(x).cpu(), function(expected))
    assert_close(x, expected)


def check_random_split(tracer, devices, program, data):
    inputs = support.random_inputs()
    module = trace(tracer, program.module(), *inputs)
    for node in module.graph.nodes:
        set_device(node, data.draw(st.sampled_from([None, None, *DEVICES[: len(devices)]])))
    with unchanged(module):
        split = split_by_core(module, devices)
    assert_close(
        support.with_gradients(split(*inputs), [*inputs, split.weight]),
        support.with_gradients(module(*inputs), [*inputs, module.weight]),
        atol=1e-4,
        rtol=1e-4,
    )


@settings(max_examples=100)
@given(support.programs, st.data())
def test_random_splits_on_the_host(program, data):
    # PyTorch copies between these two names for the host.
    check_random_split("symbolic", ["cpu", "cpu:1"], program, data)


@pytest.mark.xla
@pytest.mark.parametrize("tracer", ["symbolic", "export"])
@settings(max_examples=8)
@given(support.programs, st.data())
def test_random_splits_on_xla(tracer, program, data):
    check_random_split(tracer, DEVICES, program, data)
