import operator
import pickle

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import fx, nn
from torch.testing import assert_close

from tests.xla_utils import support
from tests.xla_utils.support import nodes, result_name, trace, unchanged
from xla_utils import Config, Feed, Fetch, prune

both_tracers = pytest.mark.parametrize("tracer", ["symbolic", "export"])


def fetching(*names):
    return Config(fetches=[Fetch(name) for name in names])


def diamond(*, with_b=True, with_c=True, with_e=False):
    """`a` reads b:0 and waits for `c`; `b` and `c` read d:1; `e` reads b:2 and waits for `d`."""
    graph = fx.Graph()

    def add(name, function, *args, after=()):
        node = graph.create_node("call_function", function, args, name=name)
        node.meta["custom"] = {"control_inputs": list(after)}
        return node

    d_1 = add("d_1", operator.getitem, add("d", torch.chunk, graph.placeholder("x"), 2), 1)
    b = add("b", torch.chunk, d_1, 3) if with_b else fx.Graph().placeholder("b")
    if with_c:
        add("c", torch.neg, d_1)
    results = [add("a", operator.getitem, b, 0, after=["c"])]
    if with_e:
        results.append(add("e", operator.getitem, b, 2, after=["d"]))
    graph.output(tuple(results))
    return fx.GraphModule(nn.Module(), graph)


@pytest.mark.parametrize(
    ("graph", "fetch", "message"),
    [
        ({}, "missing", "node missing needed"),
        ({"with_b": False, "with_c": False}, "a", "node b needed"),
        ({"with_c": False}, "a", "node c needed"),
    ],
)
def test_missing_nodes(graph, fetch, message):
    with pytest.raises(ValueError, match=message):
        prune(diamond(**graph), fetching(fetch))


def test_a_diamond_comes_back_identical():
    assert str(prune(diamond(), fetching("a")).graph) == str(diamond().graph)


def test_only_what_is_not_fetched_is_dropped():
    module = diamond(with_e=True)
    with unchanged(module):
        assert str(prune(module, fetching("a")).graph) == str(diamond().graph)
        assert str(prune(module, fetching("a", "e")).graph) == str(module.graph)


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(10, 4)
        self.head = nn.Linear(4, 3)
        self.other = nn.Linear(4, 1)
        self.scale = nn.Parameter(torch.ones(1))

    def forward(self, ids, bias):
        torch._assert_async((ids >= 0).all(), "negative id")
        rows = self.table(ids)
        top = torch.topk(self.head(rows) + bias, 2)
        return top.values * 2, top[1], self.other(rows) * self.scale


def two_heads(tracer):
    model, inputs = TwoHeads(), (torch.tensor([1, 2]), torch.randn(3))
    return model, trace(tracer, model, *inputs), inputs, "table" if tracer == "symbolic" else "embedding"


@both_tracers
def test_feeds_come_first_and_unused_weights_go(tracer):
    model, module, (ids, bias), table = two_heads(tracer)
    with unchanged(module):
        pruned = prune(module, Config([Feed(table)], [Fetch("topk", 1), Fetch("topk", 0)]))
    values, indices, _ = model(ids, bias)
    assert_close(pruned(model.table(ids), bias), (indices, values / 2))
    assert set(pruned.state_dict()) == {"head.weight", "head.bias"}
    assert pruned.head.weight is module.head.weight


@both_tracers
def test_a_producer_survives_for_its_other_output(tracer):
    model, module, inputs, _ = two_heads(tracer)
    fed = torch.randn(2, 2)
    pruned = prune(module, Config([Feed("topk", 0)], [Fetch("mul"), Fetch("topk", 1), Fetch("topk", 0)]))
    assert_close(pruned(fed, *inputs), (fed * 2, model(*inputs)[1], fed))
    assert_close(prune(module, Config([Feed("topk", 0)], [Fetch("mul")]))(fed), (fed * 2,))


def test_feeds_keep_their_order_and_may_be_inputs():
    module = fx.symbolic_trace(lambda x, y, z: x - y * z)
    pruned = prune(module, Config([Feed("z"), Feed("x")], [Fetch("sub")]))
    assert pruned(2, 100, 3) == (94,)


@both_tracers
@pytest.mark.parametrize(
    ("config", "message"),
    [
        (Config([Feed("tpok")], [Fetch("mul")]), "Can't find feed node tpok; did you mean topk"),
        (fetching("topkk"), "node topkk needed.*did you mean topk"),
        (Config([Feed("topk", 2)], [Fetch("mul")]), "Invalid output_index 2"),
        (Config([], [Fetch("add", 1)]), "Invalid output_index 1"),
        (Config([Feed("add"), Feed("add")], [Fetch("mul")]), "fed twice"),
        (Config(), "fetches must be specified"),
    ],
)
def test_config_errors(tracer, config, message):
    with pytest.raises(ValueError, match=message):
        prune(two_heads(tracer)[1], config)


def test_outputs_that_only_running_can_count():
    module = fx.symbolic_trace(lambda x: torch.cat(x.chunk(2)))
    assert_close(prune(module, Config([], [Fetch("chunk", 1)]))(torch.arange(4)), (torch.tensor([2, 3]),))
    with pytest.raises(ValueError, match="Invalid output_index 2"):
        prune(module, Config([], [Fetch("chunk", 2)]))(torch.arange(4))
    with pytest.raises(ValueError, match="cat reads all of its outputs"):
        prune(module, Config([Feed("chunk", 1)], [Fetch("cat")]))


def test_indexing_a_tensor_is_not_picking_an_output():
    module = fx.symbolic_trace(lambda x: x.sin()[0] + x.max(0)[0])
    x = torch.randn(2, 3)
    assert_close(prune(module, fetching("sin", "max_1"))(x), (x.sin(), x.amax(0)))


def test_a_feed_is_checked_on_each_call_and_its_name_stays_text():
    name = "'); raise SystemExit #\n"
    feed = Feed("sin", name=name, shape=[None, 2], dtype=torch.float32)
    pruned = prune(fx.symbolic_trace(lambda x: x.sin() * 2), Config([feed], [Fetch("mul")]))
    for module in (pruned, pickle.loads(pickle.dumps(pruned)), prune(pruned, fetching("mul"))):
        assert_close(module(torch.ones(5, 2)), (torch.full((5, 2), 2.0),))
        with pytest.raises(ValueError, match=r"SystemExit.*must have shape \[None, 2\], got \[2, 5\]"):
            module(torch.ones(2, 5))
        with pytest.raises(ValueError, match="must have dtype torch.float32, got torch.int32"):
            module(torch.ones(5, 2, dtype=torch.int32))


class Writes(nn.Module):
    def __init__(self, write):
        super().__init__()
        self.write, self.relu, self.dropout = write, nn.ReLU(inplace=True), nn.Dropout(0.0)

    def forward(self, x):
        y = x * 2
        x.cos().add_(1)
        self.write(self, x, y)
        result = y + 1
        y.sub_(5)
        return result


WRITES = {
    "method": lambda m, x, y: y.add_(3),
    "view": lambda m, x, y: y.view(-1)[1:].mul_(3),
    "attribute view": lambda m, x, y: y.T.mul_(3),
    "split view": lambda m, x, y: y.chunk(2)[1].mul_(3),
    "undeclared view": lambda m, x, y: m.dropout(y).float().mul_(3),
    "function": lambda m, x, y: torch.relu_(y),
    "argument": lambda m, x, y: F.relu(y, inplace=True),
    "positional argument": lambda m, x, y: F.leaky_relu(y, 0.1, True),
    "module": lambda m, x, y: m.relu(y),
    "out": lambda m, x, y: torch.add(x, 7, out=y),
    "no_grad": lambda m, x, y: torch.no_grad()(lambda: y.mul_(3))(),
}


@both_tracers
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_earlier_writes_stay_and_others_go(tracer, write):
    model, x = Writes(write), torch.tensor([[-1.0, 2.0], [3.0, -4.0]])
    module = trace(tracer, model, x)
    pruned = prune(module, fetching(result_name(module)))
    assert not torch.equal(model(x), x * 2 + 1)
    assert_close(pruned(x), (model(x),))
    assert {"cos", "sub_"}.isdisjoint(nodes(pruned))


@both_tracers
def test_neither_a_fetch_nor_a_feed_is_overwritten(tracer):
    x = torch.tensor([-1.0, 1.0])
    module = trace(tracer, lambda x: (x * 2).relu_() + 1, x)
    assert_close(prune(module, fetching("mul", "add"))(x), (x * 2, torch.tensor([1.0, 3.0])))
    results = prune(module, Config([Feed("mul")], [Fetch("mul"), Fetch("add")]))(x)
    assert_close(results, (torch.tensor([-1.0, 1.0]), torch.tensor([1.0, 2.0])))
    assert x.tolist() == [-1.0, 1.0]


def test_a_feed_that_would_lose_a_write_is_refused():
    def function(x):
        y = x * 2
        view = y.view(-1)
        y.add_(1)
        return view * 3

    with pytest.raises(ValueError, match="add_ may write to storage that mul_1 reads"):
        prune(fx.symbolic_trace(function), Config([Feed("view")], [Fetch("mul_1")]))


class Statistics(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.BatchNorm1d(2)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        self.norm(x)
        result = x + self.norm.running_mean + self.calls
        self.calls.add_(x.mean())
        return result


@both_tracers
def test_writes_to_buffers_that_are_read_stay(tracer):
    reference, x = Statistics(), torch.randn(4, 2) + 3
    module = trace(tracer, Statistics(), x)
    pruned = prune(module, fetching(result_name(module)))
    for _ in range(3):
        assert_close(pruned(x), (reference(x),))


@both_tracers
def test_asserts_stay_unless_their_input_is_gone(tracer):
    _, module, (ids, bias), table = two_heads(tracer)
    with pytest.raises(RuntimeError, match="negative id"):
        prune(module, fetching("mul"))(-ids, bias)
    assert "ids" not in nodes(prune(module, Config([Feed(table)], [Fetch("mul")])))


def test_an_assert_on_a_feed_stays():
    def function(x):
        y = x.exp()
        torch._assert(y.sum() > 0, "not positive")
        return y * 2

    with pytest.raises(AssertionError, match="not positive"):
        prune(fx.symbolic_trace(function), Config([Feed("exp")], [Fetch("mul")]))(-torch.ones(2))


def test_what_is_not_a_graph_is_refused():
    with pytest.raises(TypeError, match="got Linear; capture it with"):
        prune(nn.Linear(1, 1), fetching("x"))


def test_a_transformer_is_cut_at_an_inner_layer(device):
    model, x = support.encoder(), torch.randn(2, 5, 16)
    program = torch.export.export(model, (x,))
    first, third = (support.layer_nodes(program, f"layers.{i}")[-1].name for i in (0, 2))
    pruned = prune(program, Config([Feed(first)], [Fetch(third)]))
    assert {key.split(".")[1] for key in pruned.state_dict()} == {"1", "2"}
    hidden = model.layers[0](x)
    expected = model.layers[2](model.layers[1](hidden))
    assert_close(pruned.to(device)(hidden.to(device))[0].cpu(), expected, atol=1e-5, rtol=1e-4)


class Recorder(fx.Interpreter):
    """Runs a whole graph, noting each value as it is made."""

    def run_node(self, node):
        value = super().run_node(node)
        if isinstance(value, torch.Tensor) and node.op != "get_attr":
            self.seen[node.name] = value.clone()
        return value

    def values(self, *inputs):
        self.seen = {}
        self.run(*inputs)
        return self.seen


def check_random_cut(tracer, program, data):
    inputs = dict(zip("xy", support.random_inputs()))
    module = trace(tracer, program.module(), *inputs.values())
    values = Recorder(module).values(*inputs.values())
    names = st.sampled_from(list(values)[::-1])
    fetches = data.draw(st.lists(names, min_size=1, max_size=3))
    feeds = data.draw(st.lists(names, max_size=2, unique=True))
    try:
        with unchanged(module):
            pruned = prune(module, Config(map(Feed, feeds), map(Fetch, fetches)))
    except ValueError as error:
        assert "a feed separates the two" in str(error)
        feeds = []
        pruned = prune(module, fetching(*fetches))

    # The fed values keep their history, so gradients reach the original leaves through them.
    needed = [inputs[node.name] for node in pruned.graph.find_nodes(op="placeholder")[len(feeds) :]]
    fed = Recorder(module).values(*inputs.values())
    leaves = [*inputs.values(), module.weight]
    results = pruned(*(fed[name] for name in feeds), *needed)
    expected = support.with_gradients([values[name] for name in fetches], leaves)
    assert_close(support.with_gradients(results, leaves), expected)


@settings(max_examples=150)
@given(support.programs, st.data())
def test_random_cuts_of_traced_graphs(program, data):
    check_random_cut("symbolic", program, data)


@given(support.programs, st.data())
def test_random_cuts_of_exported_graphs(program, data):
    check_random_cut("export", program, data)


@pytest.mark.filterwarnings("error:torch.export fixed")
def test_a_size_that_the_graph_holds_as_a_number_cannot_change_unseen():
    graph = trace("export", lambda x: (x.view(len(x), -1), x.softmax(1)), torch.ones(2, 3, 5))
    flat, other = (prune(graph, Config(fetches=[Fetch("output", index)])) for index in range(2))
    assert flat(torch.ones(2, 7, 5))[0].shape == (2, 35)
    assert other(torch.ones(4, 3, 5))[0].shape == (4, 3, 5)
    with pytest.warns(UserWarning, match="fixed axis 0 of input '.*' at 2"):
        flat(torch.ones(4, 3, 5))
