"""Feeds, fetches and placements that name a module, or the model's own results."""

import copy
from typing import NamedTuple

import pytest
import torch
from torch import fx, nn
from torch.testing import assert_close

from tests.xla_utils import support
from tests.xla_utils.support import trace
from xla_utils import Config, Feed, Fetch, core_of, fuse_unary_chains, place_modules, prune, split_by_core

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(params=["symbolic", "export"])
def tracer(request):
    return request.param


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.scale = nn.Linear(4, 4), nn.Parameter(torch.randn(4))

    def forward(self, x):
        return x + self.linear(x).tanh() * self.scale


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.users = nn.Sequential(nn.Embedding(9, 4), Block(), Block())
        self.items = nn.ModuleDict({"table": nn.Embedding(9, 4), "block": Block()})
        self.idle = nn.Linear(4, 4)

    def forward(self, user, item):
        left, right = self.users(user), self.items["block"](self.items["table"](item))
        return {"score": (left * right).sum(1), "vectors": (left, right)}


IDS = torch.tensor([1, 5, 2]), torch.tensor([8, 0, 3])


def cut(graph, feeds, fetches):
    def entries(cls, names):
        return [cls(name) if isinstance(name, str) else cls(*name) for name in names]

    return prune(graph, Config(entries(Feed, feeds), entries(Fetch, fetches)))


def test_a_path_means_the_modules_result(tracer):
    model, rows = Towers(), torch.randn(3, 4)
    graph = trace(tracer, model, *IDS)
    with support.unchanged(graph):
        tower, middle = cut(graph, [], ["users"]), cut(graph, ["users.0"], ["users.1", "users.2.linear"])
    assert_close(tower(IDS[1]), (model.users(IDS[1]),))
    assert tower.state_dict().keys() == model.users.state_dict(prefix="users.").keys()
    assert_close(middle(rows), (model.users[1](rows), model.users[2].linear(model.users[1](rows))))


def test_output_means_the_models_flattened_results(tracer):
    model, rows = Towers(), torch.randn(3, 4)
    pruned = cut(trace(tracer, model, *IDS), ["items.block"], [("output", 2), "output", ("output", 1)])
    left = model.users(IDS[0])
    assert_close(pruned(rows, IDS[0]), (rows, (left * rows).sum(1), left))


@pytest.mark.parametrize(
    ("feeds", "fetches", "message"),
    [
        ([], ["user.1"], "node user.1 needed by a fetch is not in the graph; did you mean .*users.1"),
        (["items.tabel"], ["output"], "Can't find feed node items.tabel; did you mean items.table"),
        ([], ["block"], "did you mean items.block"),
        ([], ["items"], r"was not called.*did you mean items.block, items.table"),
        ([], ["outputs"], "did you mean output"),
        ([], ["idle"], "node idle needed by a fetch is not in the graph"),
        ([], [("output", 3)], "Invalid output_index 3 for node output: it must be below 3"),
        ([], [("users.1", 1)], "Invalid output_index 1 for node users.1: it must be below 1"),
        (["users", "users.2"], ["output"], "fed twice"),
    ],
)
def test_a_wrong_name_says_what_is_right(tracer, feeds, fetches, message):
    with pytest.raises(ValueError, match=message):
        cut(trace(tracer, Towers(), *IDS), feeds, fetches)


class Around(nn.Module):
    """Runs `function(self, x)`, with `modules` as its children."""

    def __init__(self, function, **modules):
        super().__init__()
        self.function = function
        for name, module in modules.items():
            self.add_module(name, module)

    def forward(self, x):
        return self.function(self, x)


def test_a_module_that_ran_twice_lists_its_results(tracer):
    model = Around(lambda self, x: self.block(self.block(x)), block=Block())
    with pytest.raises(ValueError, match="module block ran 2 times; name one of its results: add, add_1"):
        cut(trace(tracer, model, torch.ones(4)), [], ["block"])


def test_a_nodes_name_wins_over_a_path_with_a_warning():
    model = Around(lambda self, x: self.linear(self.first(x)), first=nn.Linear(4, 4), linear=nn.Linear(4, 4))
    x = torch.randn(4)
    with pytest.warns(UserWarning, match=r"node linear, which is not the result of module linear \(node linear_1") as w:
        assert_close(cut(trace("export", model, x), [], ["linear"])(x), (model.first(x),))
    assert w[0].filename == __file__
    assert_close(cut(trace("symbolic", model), [], ["linear"])(x), (model(x),))


def test_a_result_is_taken_after_the_modules_own_writes_and_before_later_ones(tracer):
    def doubled_in_place(self, x):
        y = x + 1
        y.view(-1).mul_(2)
        return y

    model, x = Around(lambda self, x: self.inner(x).add_(5) * 1, inner=Around(doubled_in_place)), torch.randn(4)
    graph = trace(tracer, model, x)
    assert_close(cut(graph, [], ["inner", "output"])(x), ((x + 1) * 2, model(x)))
    assert_close(cut(graph, ["inner"], ["output"])(x), (x + 5,))


class Pooled(NamedTuple):
    states: torch.Tensor
    pooled: torch.Tensor


class Pair(nn.Module):
    def forward(self, x):
        states = x.sin()
        return states, states.sum(0)


class NamedPair(nn.Module):
    def forward(self, x):
        states = x.sin()
        return Pooled(states, states.sum(0))


@pytest.mark.parametrize("encoder", [Pair, NamedPair])
def test_a_result_that_only_its_module_reads_is_not_skipped_in_silence(tracer, encoder):
    model, x = Around(lambda self, x: self.encoder(x)[1] + 1, encoder=encoder()), torch.randn(4)
    with pytest.warns(UserWarning, match="order of module encoder's results, and shows only one"):
        cut(trace(tracer, model, x), [], ["encoder"])
    recorded = torch.export.export(model, (x,), preserve_module_call_signature=["encoder"])
    assert_close(cut(recorded, [], ["encoder", ("encoder", 1)])(x), tuple(model.encoder(x)))


def test_feeding_a_module_that_returns_its_input_warns_if_others_read_it():
    model = Around(lambda self, x: self.flat(rows := x.sin()) * rows.cos(), flat=nn.Flatten())
    with pytest.warns(UserWarning, match="module flat returns its own input"):
        cut(trace("export", model, torch.ones(2, 2)), ["flat"], ["output"])
    x, rows = torch.randn(2, 1, 2), torch.randn(2, 2)
    assert_close(cut(trace("export", model, x), ["flat"], ["output"])(rows, x), (rows * x.sin().cos(),))


def test_the_order_of_several_results_is_recorded_or_said_to_be_a_guess():
    def backwards(self, x):
        first, second = x.sin(), x.cos()
        return second, first

    model, x = Around(lambda self, x: torch.sub(*self.pair(x)), pair=Around(backwards)), torch.randn(4)
    with pytest.warns(UserWarning, match="does not record the order in which module pair returned sin, cos"):
        cut(torch.export.export(model, (x,)), [], ["pair"])
    recorded = torch.export.export(model, (x,), preserve_module_call_signature=["pair"])
    assert_close(cut(recorded, [], ["pair", ("pair", 1)])(x), (x.cos(), x.sin()))
    assert_close(cut(recorded, [("pair", 1)], ["output"])(x * 3, x), (x.cos() - x * 3,))


def test_outputs_that_an_operator_left_unread_are_not_taken_for_the_result():
    pool = Around(lambda self, x: x.max(1).values * 2)
    model = Around(lambda self, x: self.pool(self.tower(x)) + 1, pool=pool)
    model.tower, ids = nn.Sequential(nn.EmbeddingBag(9, 4), Block()), torch.randint(9, (3, 2))
    graph = trace("export", model, ids)
    assert_close(cut(graph, [], ["tower", "tower.0"])(ids), (model.tower(ids), model.tower[0](ids)))
    with pytest.warns(UserWarning, match="output_index 0 is taken to be mul"):
        assert_close(cut(graph, [], ["pool"])(ids), (pool(model.tower(ids)),))


def test_the_results_of_a_leaf_module_are_flattened():
    model = Around(lambda self, x: self.layers[0](x)[1][1] * 2, layers=nn.ModuleList([nn.LSTM(4, 2)]))
    x, state, graph = torch.randn(3, 4), torch.randn(1, 2), fx.symbolic_trace(model)
    output, (hidden, cell) = model.layers[0](x)
    assert_close(cut(graph, [], [("layers.0", index) for index in range(3)])(x), (output, hidden, cell))
    assert_close(cut(graph, [("layers.0", 2)], ["output"])(state), (state * 2,))


def test_a_module_inside_one_node_is_refused():
    model = Around(lambda self, x: self.encoder(x), encoder=support.encoder())
    with pytest.raises(ValueError, match="module encoder.layers.1 is inside encoder, which the graph holds as one"):
        cut(fx.symbolic_trace(model), [], ["encoder.layers.1"])

    def frozen(self, x):
        with torch.no_grad():
            y = self.second(self.first(x))
        return y + x

    with pytest.raises(ValueError, match="module first is inside .*no_grad"):
        cut(trace("export", Around(frozen, first=Block(), second=Block()), torch.ones(4)), [], ["first"])


@pytest.mark.parametrize(("feed", "fetch"), [("table", "output"), ("embedding", "view")], ids=["paths", "nodes"])
def test_a_dynamic_size_is_read_from_the_feed(feed, fetch):
    model = Around(lambda self, x: self.table(x).view(x.shape[0], -1), table=nn.Embedding(9, 4))
    program = torch.export.export(model, (torch.ones(3, 2).long(),), dynamic_shapes=({0: torch.export.Dim("n")},))
    rows = torch.randn(5, 2, 4)
    assert_close(cut(program, [feed], [fetch])(rows), (rows.view(5, 8),))


def test_a_vmap_is_kept_whole():
    def causal(x):
        positions = torch.arange(3)
        mask = torch.vmap(torch.vmap(torch.ge, (None, 0)), (0, None))(positions, positions)
        return x * mask, x.sin()

    x = torch.randn(3, 3)
    graph = trace("export", causal, x)
    assert_close(cut(graph, [], ["output"])(x), (x.tril(),))
    assert [node.name for node in cut(graph, [], [("output", 1)]).graph.find_nodes(op="placeholder")] == ["inputs_0"]
    with pytest.raises(ValueError, match="ge is inside a vmap, where it can be neither fed nor fetched"):
        cut(graph, [], ["ge"])


def test_whole_modules_are_pinned_and_the_innermost_path_wins(tracer):
    model = Towers()
    graph = trace(tracer, model, *IDS)
    with support.unchanged(graph):
        placed = place_modules(graph, {"users.2": "xla:2", "users": "xla:1", "items": torch.device("xla:0")})
    for path, core in (("users.0", 1), ("users.1", 1), ("users.2", 2), ("items.block", 0)):
        assert {core_of(node, 3) for node in support.layer_nodes(placed, path) if node.name != "_guards_fn"} == {core}
    assert core_of(support.nodes(placed)["sum_1"], 3) is None
    assert core_of(support.nodes(place_modules(placed, {"": "xla:1"}))["sum_1"], 3) == 1


@pytest.mark.xla
def test_a_split_by_path_puts_weights_on_their_devices(tracer):
    model = Towers()
    placed = place_modules(trace(tracer, model, *IDS), {"users": "xla:0", "items": "xla:1"})
    split = split_by_core(placed, ["xla:0", "xla:1"])
    homes = {(name.partition(".")[0], str(weight.device)) for name, weight in split.named_parameters()}
    assert homes - {("idle", "xla:0")} == {("users", "xla:0"), ("items", "xla:1")}
    assert_close(split(*IDS), model(*IDS), check_device=False)


@pytest.mark.parametrize(
    ("devices", "error", "message"),
    [
        ({"user": "xla:0"}, ValueError, "module user is not in the graph; did you mean users"),
        ({"users": "cpu"}, ValueError, "names no core"),
        ({"users": 1}, ValueError, "names no core"),
        ({"users": "xla;1"}, ValueError, "Malformed assigned device 'xla;1' on module 'users'"),
        (["xla:0"], TypeError, "devices must map module paths to devices"),
    ],
)
def test_a_wrong_placement_is_refused(devices, error, message):
    with pytest.raises(error, match=message):
        place_modules(fx.symbolic_trace(Towers()), devices)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.Linear(4, 4), nn.Dropout()
        self.register_buffer("shift", torch.ones(4), persistent=False)
        self.register_buffer("scale", torch.ones(4))
        self.plain = torch.ones(4)

    def forward(self, x):
        return self.dropout(self.linear(x + self.shift) * self.scale + self.plain)


PASSES = {
    "split": lambda graph: split_by_core(graph, ["cpu"]),
    "prune": lambda graph: cut(graph, [], ["output"]),
    "fuse": fuse_unary_chains,
}


@pytest.mark.parametrize("name", PASSES)
def test_eval_warns_if_it_cannot_reach_the_graph(name):
    model, x = Noisy(), torch.ones(4)
    with pytest.warns(UserWarning, match=r"eval\(\) cannot change dropout.*call model.eval\(\) before tracing"):
        PASSES[name](trace("export", model, x)).eval()
    reachable = PASSES[name](trace("symbolic", model)).eval()
    assert_close(reachable(x), reachable(x))
    with pytest.warns(UserWarning, match=r"train\(\) cannot change dropout"):
        PASSES[name](trace("export", model.eval(), x)).eval().train()


@pytest.mark.parametrize("name", PASSES)
def test_a_pass_keeps_the_models_own_keys(name):
    model = Noisy()
    graph = trace("export", model, torch.ones(4))
    result = PASSES[name](graph)
    for module in (result, copy.copy(result), copy.deepcopy(result)):
        assert module.state_dict().keys() == model.state_dict().keys()
        module.load_state_dict(model.state_dict())
    result.load_state_dict(fx.GraphModule(graph, copy.deepcopy(graph.graph)).state_dict())  # with the other buffers
