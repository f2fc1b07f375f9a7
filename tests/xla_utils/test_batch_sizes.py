from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.testing import assert_close

from tests.xla_utils import support
from tests.xla_utils.support import export_outputs, xla_activity
from xla_utils import Exported, _xla

pytestmark = pytest.mark.xla

STORED = Path(__file__).parent / "bundle_v2"


class Scorer(nn.Module):
    """The model behind `bundle_v2`, which has the batch sizes 1 and 4."""

    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag.from_pretrained(torch.arange(14.0).view(7, 2), padding_idx=0)
        self.weight = nn.Parameter(torch.tensor([[1.0, 2.0], [-3.0, 0.5]]))

    def forward(self, ids, scale):
        torch._assert_async((scale > 0).all(), "a scale is not positive")  # padding with zeros would fail this
        pooled = self.bag(ids)
        return (pooled @ self.weight).view(scale.size(0), -1) / scale[:, None], pooled.sum(1)


def batch(size):
    return torch.randint(7, (size, 3)), torch.rand(size) + 1


def graph_of(model, tracer):
    if tracer == "symbolic":
        return fx.symbolic_trace(model)
    axis = {0: torch.export.Dim("batch")}
    return torch.export.export(model, batch(3), dynamic_shapes=(axis, axis) if tracer == "dynamic" else None)


@pytest.mark.parametrize("tracer", [pytest.param("symbolic", marks=pytest.mark.exhaustive), "dynamic", "static"])
def test_three_sizes_share_their_weights_and_serve_every_size(tracer, tmp_path):
    model = Scorer()
    export_outputs(graph_of(model, tracer), *batch(3), batch_sizes=[8, 1, 3]).save(tmp_path)
    assert support.stored_weights(tmp_path) == {"bag.weight": [7, 2], "weight": [2, 2]}
    exported = Exported.load(tmp_path)
    with xla_activity() as activity:
        for size in range(1, 17):
            inputs = batch(size)
            assert_close(exported(*inputs), model(*inputs))
            results = exported(*(value.to("xla") for value in inputs))
            assert {result.device.type for result in results} == {"xla"}
            assert_close(tuple(result.cpu() for result in results), model(*inputs))
    assert activity.compiles <= 3 and activity.fallbacks == []  # another tracer may have given the same code
    for position in (0, 10):
        ids, scale = batch(11)
        scale[position] = 0
        with pytest.raises(RuntimeError, match="a scale is not positive"):
            exported(ids, scale)


def test_a_graph_exported_for_one_sample_does_not_reuse_that_sample():
    def function(x):
        return x[torch.arange(x.shape[0])] + x

    x = torch.randn(4, 2)
    assert_close(export_outputs(support.trace("export", function, x[:1]), x, batch_sizes=[4])(x), (x * 2,))


def test_a_batch_size_that_the_graph_holds_as_a_negative_number_is_seen():
    def function(x):
        return torch.cat([x, x * 2]).roll(-len(x), 0).chunk(2)[0]

    x = torch.randn(3, 2)
    assert_close(export_outputs(support.trace("export", function, x[:2]), x, batch_sizes=[3])(x), (x * 2,))


def test_a_graph_of_one_batch_size_divides_integers_exactly_at_others():
    def function(n):
        return n.view(len(n), -1) // 1000003, torch.full((3,), -(2**50)) // n

    n = torch.randint(1, 2**40, (5, 3))
    exported = export_outputs(support.trace("export", function, n[:2]), n, batch_sizes=[5])
    assert_close(exported(n), function(n))


@pytest.mark.parametrize("version", [None, "2.8.0"], ids=["this torch-xla", "another"])
def test_a_stored_bundle_of_format_2_loads(version, monkeypatch):
    if version:
        monkeypatch.setattr(_xla, "version", lambda: version)
    inputs = batch(5)
    assert_close(Exported.load(STORED)(*inputs), Scorer()(*inputs))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ((batch(2)[0], batch(3)[1]), r"'ids' is \[2, 3\], 'scale' is \[3\]"),
        (batch(0), "at least one"),
        ((torch.ones(2, 4, dtype=torch.long), torch.ones(2)), r"must have shape \[None, 3\], got \[2, 4\]"),
    ],
)
def test_a_call_is_checked(inputs, message):
    with pytest.raises(ValueError, match=message):
        Exported.load(STORED)(*inputs)


def with_offsets(ids, offsets, weight=torch.ones(4, 2)):  # noqa: B008
    return F.embedding_bag(ids, weight, offsets)


@pytest.mark.parametrize(
    ("function", "inputs", "message"),
    [
        (with_offsets, (torch.arange(4), torch.arange(2)), "in place of offsets"),
        (with_offsets, (torch.arange(2), torch.arange(2)), "reads an input as offsets"),
        (lambda x: x.view(2, 2, 3).transpose(0, 1), (torch.randn(2, 6),), "do not follow the order of the samples"),
        (lambda x: x.view(2, 2).gather(1, x), (torch.full((2, 2), 9),), "must run on example_inputs.*out of bounds"),
        (torch.mul, (torch.ones(2), torch.ones(())), r"is \[\]"),
        (lambda x: x.sum(0), (torch.ones(2, 2),), r"result 0 is \[2\] for a batch of 2 and \[2\] for a batch of 3"),
        (lambda x: (x, x @ x.T), (torch.ones(2, 2),), r"result 1 is \[2, 2\] for a batch of 2 and \[3, 3\]"),
    ],
)
def test_what_has_no_batch_axis_is_refused_on_export(function, inputs, message):
    with pytest.raises(ValueError, match=message):
        export_outputs(support.trace("export", function, *inputs), *inputs, batch_sizes=[2])


@pytest.mark.parametrize("sizes", [8, [], [0], [1.5], [True], "8", [2**24 + 1], range(1, 10**12)])
def test_bad_sizes(sizes):
    with pytest.raises(ValueError, match="batch_sizes must list 1 to 64 integers"):
        export_outputs(fx.symbolic_trace(lambda x: x + 1), torch.ones(2), batch_sizes=sizes)
