"""Neither package asks torch-xla for an operator that it lowers to dense comparisons on a TPU.

XLA's CPU device runs those operators correctly, so no result shows them. torch-xla's counters do: `xla_activity` fails
if its block used one. The tests of `shape_checked` run in such blocks too.
"""

import ast
import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_tpu_embed as te
from tests.support.devices import ROOT, sync
from tests.xla_utils.support import DENSE_ON_A_TPU, export_outputs, trace, xla_activity


@pytest.mark.xla
@pytest.mark.parametrize(
    "function",
    [
        lambda x, index: x.gather(0, index),
        lambda x, index: x.take(index),
        lambda x, index: x.clone().scatter_(0, index, x),
        lambda x, index: x.scatter_add(0, index, x),
        lambda x, index: x.scatter_reduce(0, index, x, "amax"),
        lambda x, index: x.requires_grad_().sort().values.sum().backward(),
        lambda x, index: torch.vmap(lambda index: x.index_select(0, index))(index[None]),
    ],
    ids=["gather", "take", "scatter_", "scatter_add", "scatter_reduce", "in backward", "under vmap"],
)
def test_the_counters_show_each_use(function):
    with pytest.raises(AssertionError, match="dense comparisons"), xla_activity():
        function(torch.ones(2, device="xla"), torch.arange(2, device="xla"))


def indexing(x, index):
    """Each sample by itself. `x` is negative, so a maximum that started from 0 would show."""
    places, table = x.argsort(1), -1 - torch.arange(12.0).view(4, 3)
    options = itertools.product(["sum", "prod", "mean", "amax", "amin"], [True, False])
    return (
        *(x.scatter_reduce(1, index, x * 2, reduce, include_self=with_self) for reduce, with_self in options),
        *(index.scatter_reduce(1, index, index - 2, reduce) for reduce in ("mean", "amin")),
        (index > 0).scatter_add(1, index, index > 1),
        *(x.gather(1, index[:, :2]), x.scatter(1, places[:, :2], x * 2), x.scatter_add(1, index, x)),
        *(x.scatter(1, index, 2.0, reduce="add"), x.take_along_dim(places, 1), F.one_hot(index, 4)),
        *(table.take(index), table.index_select(0, index[:, 0]), F.embedding_bag(index, table, mode="max")),
        torch.searchsorted(x, x + 0.1, sorter=places),
    )


def batch(size):
    return -torch.rand(size, 4) - 1, torch.randint(4, (size, 4))


@pytest.mark.xla
@pytest.mark.parametrize("batch_sizes", [None, [6]], ids=["as traced", "mapped over groups"])
def test_exported_gathers_and_scatters(batch_sizes):
    example, inputs = batch(2), batch(6 if batch_sizes else 2)
    graph = trace("export", lambda x, index: indexing(x.view(2, 4), index), *example)
    with xla_activity():
        assert_close(export_outputs(graph, *example, batch_sizes=batch_sizes)(*inputs), indexing(*inputs))


@pytest.mark.xla
@pytest.mark.filterwarnings("ignore:index_reduce")
def test_exported_writes_across_samples():
    def function(x, index, mask):
        first = index[:, 0]
        return (
            x.index_copy(0, x[:, 0].argsort(), x * 2),
            *(x.index_reduce(0, first, x * 2, "amax", include_self=False), x[0, 0].gather(0, first[0] * 0)),
            *(x.masked_scatter(mask, x[:2] * 2), x.scatter(1, index[:, :0], 1.0), x.gather(1, index[:, :0])),
        )

    example, inputs = ((*batch(4), torch.randperm(16).view(4, 4) < count) for count in (3, 8))
    with xla_activity():
        exported = export_outputs(trace("export", function, *example), *example)
        assert_close(exported(*inputs), function(*inputs))
    with pytest.raises(RuntimeError, match="selects more elements than its source has, 8"):
        exported(*inputs[:2], torch.ones(4, 4, dtype=torch.bool))


@pytest.mark.xla
@pytest.mark.parametrize("rule", [None, te.Adagrad(0.1)], ids=["no rule", "Adagrad"])
def test_tables_train_and_search_without_them(rule):
    ids, offsets, config = torch.randint(20, (4, 3)), torch.tensor([0, 5, 5]), te.TableConfig(20, 8)
    items = te.Embedding(20, 8, padding_idx=0, optimizer=rule)
    bags = [te.EmbeddingBag(20, 8, mode=mode, optimizer=rule) for mode in ("sum", "mean", "max")]
    features = te.TPUEmbedding({"one": te.FeatureConfig(config), "many": te.FeatureConfig(config)}, rule)
    model = torch.nn.ModuleList([items, *bags, features]).to("xla")
    optimizer = te.EmbeddingOptimizer(model) if rule else torch.optim.SGD(model.parameters(), 0.1)
    before = items.weight.detach().cpu().clone()
    with xla_activity():
        results = list(features({"one": ids[:, 0], "many": te.Ragged.from_lists([[1, 2], [], [3], [4]])}).values())
        for device in ("cpu", "xla"):
            results += [items(ids.to(device)), *(bag(ids.flatten().to(device), offsets.to(device)) for bag in bags)]
        queries = results[0]
        results.append(te.sampled_softmax(queries, items(ids[:, 0]), ids[:, 0].to("xla")))
        sum(result.sum() for result in results).backward()
        optimizer.step()
        sync()
        items.top_k(queries.detach(), 3, exclude=te.Ragged.from_lists([[1], [], [2, 3], [4]]))
    assert not torch.equal(items.weight.detach().cpu(), before)


def dense_calls(source):
    """The lines that call one. Process groups and XLA's builder have a `gather` and a `scatter` too, but no dim."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
            name, owner = node.func.attr.rstrip("_"), ast.unparse(node.func.value)
            first = ast.unparse(node.args[0]) if node.args else ""
            has_dim = first.lstrip("-").isdigit() or first in ("dim", "axis") or "dim" in [k.arg for k in node.keywords]
            if name in DENSE_ON_A_TPU and (owner == "torch" or has_dim or "_" in name):
                yield node.lineno


def test_no_source_that_runs_on_xla_calls_one():
    """This also covers the paths that no test above takes. The packages left out never run on torch-xla's tensors."""
    sample = "x.gather(-1, i)\ntorch.scatter(x, d, i, v)\nx.scatter_add_(d, i, v)\nranks.gather(x)"
    assert list(dense_calls(sample)) == [1, 2, 3]
    paths = [path for package in ("xla_utils", "torch_tpu_embed") for path in (ROOT / package).rglob("*.py")]
    on_xla = [path for path in paths if {"_plain", "_fused"}.isdisjoint(path.parts)]
    assert len(on_xla) > 100
    assert [f"{path}:{line}" for path in on_xla for line in dense_calls(path.read_text())] == []
