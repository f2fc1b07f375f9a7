"""Under tracers and transforms, a drop-in with no rule is torch's module. Any other table refuses, and names a way."""

import copy

import pytest
import torch
from torch import fx, nn
from torch.func import functional_call, grad, vmap
from torch.fx.experimental.proxy_tensor import make_fx

import torch_tpu_embed as te
from tests.support import small
from tests.tools.twins import close

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*batching rule")

SEEN, OTHER = torch.tensor([[1, 2], [3, 0]]), torch.tensor([[5, 0], [4, 4]])


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.m, self.bag = nn.Embedding(6, 2, padding_idx=0), nn.EmbeddingBag(6, 2, padding_idx=4)

    def forward(self, ids):
        return (self.m(ids).sum(1) * self.bag(ids)).sum()


def gradients(model, ids):
    weights = {name: p.detach() for name, p in model.named_parameters()}
    return grad(lambda weights: functional_call(model, weights, ids))(weights)


# Each takes a model and example ids, and returns a function of other ids.
TOOLS = {
    "torch.export": lambda model, ids: torch.export.export(model, (ids,)).module(),
    "torch.fx": lambda model, ids: fx.symbolic_trace(model),
    "torch.fx make_fx": lambda model, ids: make_fx(lambda ids: model(ids))(ids),
    "torch.jit.trace": torch.jit.trace,
    "torch.jit.script": lambda model, ids: torch.jit.script(model),
    "torch.func grad": lambda model, _: lambda ids: gradients(model, ids),
    "torch.func.vmap": lambda model, _: vmap(model.m),
    "torch.func by sample": lambda model, _: vmap(lambda ids: gradients(model, ids[None])),
}
ON_XLA = ["torch.export", "torch.fx", "torch.func.vmap"]
CASES = [*(("cpu", tool) for tool in TOOLS), *(pytest.param("xla", tool, marks=pytest.mark.xla) for tool in ON_XLA)]


@pytest.mark.parametrize(("where", "tool"), CASES)
def test_with_no_rule_it_is_as_stock(where, tool):
    stock = Model()
    model = te.convert(copy.deepcopy(stock)).to(where)
    close(TOOLS[tool](model, SEEN.to(where))(OTHER.to(where)), TOOLS[tool](stock, SEEN)(OTHER))
    with pytest.raises(te.InvalidIdError):  # The model itself still checks its ids.
        model(torch.tensor([[6]]))


@pytest.mark.parametrize("tool", [tool for tool in TOOLS if "func" in tool])
def test_with_a_rule_a_transform_runs_on_the_whole_table(tool):
    stock = Model()
    model = te.convert(copy.deepcopy(stock), small.SGD)
    close(TOOLS[tool](model, SEEN)(OTHER), TOOLS[tool](stock, SEEN)(OTHER))


@pytest.mark.parametrize("tool", [tool for tool in TOOLS if "func" not in tool])
def test_with_a_rule_it_is_refused_and_unconvert_works(device, tool):
    stock = Model()
    model = te.convert(copy.deepcopy(stock), small.SGD).to(device)
    with pytest.raises(RuntimeError, match=f"{tool.split()[0]} cannot .* 'm', which has an update rule.*unconvert"):
        TOOLS[tool](model, SEEN.to(device))(OTHER.to(device))
    close(model(OTHER), stock(OTHER))
    if device == "cpu":
        close(TOOLS[tool](te.unconvert(model), SEEN)(OTHER), TOOLS[tool](stock, SEEN)(OTHER))


@pytest.mark.parametrize("rule", [None, small.SGD])
@pytest.mark.parametrize("tool", ["torch.export", "torch.jit.trace", "torch.jit.script"])
def test_a_tpu_embedding_is_refused(tool, rule):
    with pytest.raises(RuntimeError, match=f"{tool} cannot .* 't'.*unconvert"):
        TOOLS[tool](small.embedding(rule=rule), SEEN)


def test_a_lookup_of_fixed_ids_is_not_recorded_as_its_result():
    class Positions(Model):
        def forward(self, x):
            return x + self.m(torch.tensor([1]))

    model = te.convert(Positions())
    traced = fx.symbolic_trace(model)
    nn.init.ones_(model.m.weight)
    assert traced(1).tolist() == [[2, 2]]
    with pytest.raises(RuntimeError, match="torch.fx cannot"):
        fx.symbolic_trace(te.convert(Positions(), small.SGD))


class Calling(nn.Module):
    def __init__(self, table, call):
        super().__init__()
        self.table, self.call = table, call

    def forward(self, x):
        return self.call(self.table, x)


@pytest.mark.parametrize("rule", [None, small.SGD])
@pytest.mark.parametrize("tool", ["torch.export", "torch.fx", "torch.jit.trace"])
def test_chosen_rows_are_not_recorded(tool, rule):
    model = Calling(te.Embedding(6, 2, optimizer=rule), lambda table, ids: table.read_rows(ids))
    with pytest.raises(RuntimeError, match=f"{tool} cannot follow a call on chosen rows of table 'Embedding'"):
        TOOLS[tool](model, SEEN[0])


@pytest.mark.parametrize("tool", ["torch.export", "torch.jit.trace"])
def test_ragged_bags_with_no_rule(tool):
    def pool(table, x):
        return table(te.Ragged(x[0], x[1]), per_sample_weights=te.Ragged(x[0] / 2, x[1]))

    model, other = Calling(te.EmbeddingBag(6, 2, mode="sum"), pool), torch.tensor([[5, 1, 4], [0, 2, 3]])
    close(TOOLS[tool](model, torch.tensor([[1, 2, 3], [0, 1, 3]]))(other), model(other))


def test_the_weight_of_a_table_with_a_rule():
    model, x = Calling(te.Embedding(6, 2, optimizer=small.SGD), lambda table, x: x @ table.weight.T), OTHER.float()
    close(vmap(model)(x), model(x))
    for _ in range(2):
        close(TOOLS["torch.export"](model, SEEN.float())(x), model(x))
        model.requires_grad_(False)
    close(vmap(model)(x), model(x))


def test_vmap_may_pass_a_lookup_by():
    table = te.Embedding.from_pretrained(small.values(), optimizer=small.SGD)
    assert vmap(lambda x: x * table(torch.tensor(1)))(torch.tensor([1.0, 2.0])).tolist() == [[2], [4]]


@pytest.mark.parametrize("rule", [None, small.SGD])
@pytest.mark.parametrize("chosen", ["m", nn.Embedding])
def test_quantization_by_name_or_by_class_names_unconvert(rule, chosen):
    quantization = pytest.importorskip("torch.ao.quantization")
    stock, options = Model(), {chosen: quantization.float_qparams_weight_only_qconfig}
    model = te.convert(copy.deepcopy(stock), rule)
    with pytest.raises(TypeError, match="cannot take table 'm'.*unconvert"):
        quantization.quantize_dynamic(model, options)
    close(*(quantization.quantize_dynamic(one, options)(OTHER) for one in (te.unconvert(model), stock)))
    close(quantization.quantize_dynamic(model, {nn.Linear})(OTHER), stock(OTHER))


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("is_bag", [False, True])
def test_opacus_gives_the_gradient_of_each_sample(is_bag):
    opacus = pytest.importorskip("opacus")
    stock, found = nn.EmbeddingBag(6, 2) if is_bag else nn.Embedding(6, 2), []
    for table in (te.convert(copy.deepcopy(stock)), stock):
        inputs = (OTHER.flatten(), torch.tensor([0, 1])) if is_bag else (OTHER,)
        opacus.GradSampleModule(table)(*inputs).square().sum().backward()
        found.append(table.weight.grad_sample)
    close(*found)


def test_data_parallel_names_torchrun():
    """This is the call with which `nn.DataParallel` copies a module to a second device."""
    with pytest.raises(RuntimeError, match="nn.DataParallel would copy.*torchrun"):
        te.Embedding(6, 2, sparse=True)._replicate_for_data_parallel()


def test_torch_compile_does_not_recompile_for_each_table():
    tables = [te.Embedding(6 + n, 1 + n, optimizer=small.SGD if n % 2 else None) for n in range(12)]
    ids = [torch.ones([2] * (number % 4 + 1), dtype=torch.long) for number in range(12)]

    def look_up():
        return [table(one) for table, one in zip(tables, ids)]

    torch.compiler.reset()
    with torch._dynamo.config.patch(fail_on_recompile_limit_hit=True, recompile_limit=2):
        close(torch.compile(look_up, backend="eager")(), look_up())


def test_a_table_with_keys_is_refused():
    with pytest.raises(RuntimeError, match="which has keys.*unconvert"):
        torch.jit.trace(te.Embedding(6, 1, keys=te.Hashed()), SEEN)


@pytest.mark.parametrize("rule", [None, small.SGD])
def test_whole_graphs_of_dynamo_are_refused_by_torch(rule):
    model = te.convert(Model(), rule)
    with pytest.raises(Exception, match="Embedding._look_up"):
        torch.compile(model, fullgraph=True, backend="eager")(SEEN)
    with pytest.raises(Exception, match="Embedding._look_up"):
        torch.export.export(model, (SEEN,), strict=True)
