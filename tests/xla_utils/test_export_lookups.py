"""Embedding bags, and the operators that tables are served with, in exported programs."""

import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.testing import assert_close

from tests.xla_utils.support import Function, export_outputs, trace, xla_activity

pytestmark = pytest.mark.xla


class Bags(nn.Module):
    """Every kind of bag over one table, so that one compile serves them all."""

    def __init__(self):
        super().__init__()
        self.kinds = list(itertools.product(["sum", "mean", "max"], [None, 2]))
        self.weight = nn.Parameter(torch.randn(7, 3) - 1)

    def forward(self, ids, offsets, weights):
        closed = torch.cat([offsets, offsets.new_full((1,), 12)])
        results = [F.embedding_bag(ids, self.weight, offsets, mode="sum", per_sample_weights=weights)]
        for mode, padding in self.kinds:
            options = {"mode": mode, "padding_idx": padding}
            results.append(F.embedding_bag(ids.view(4, 3), self.weight, **options))
            results.append(F.embedding_bag(ids, self.weight, offsets, **options))
            results.append(F.embedding_bag(ids.int(), self.weight, closed.int(), include_last_offset=True, **options))
        return torch.cat(results)


def random_bags(rows=7):
    offsets = torch.cat([torch.zeros(1, dtype=torch.long), torch.randint(13, (4,)).sort().values])
    return torch.randint(rows, (12,)), offsets, torch.randn(12)


def test_every_kind_of_bag_matches_stock():
    model, example = Bags(), random_bags()
    exported = export_outputs(trace("export", model, *example), *example)
    with xla_activity() as activity:
        for _ in range(30):
            inputs = random_bags()
            assert_close(exported(*inputs), (model(*inputs),))
    assert (activity.compiles, activity.fallbacks) == (1, [])


class Tower(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.bag, self.linear = nn.EmbeddingBag(7, 3, mode="sum", **options), nn.Linear(3, 2)

    def forward(self, ids, offsets):
        return self.linear(self.bag(ids, offsets))


@pytest.mark.parametrize("tracer", ["symbolic", "export"])
def test_bad_ids_and_offsets_raise_but_ids_after_the_last_bag_are_not_read(tracer):
    model, ids, offsets = Tower(include_last_offset=True), torch.tensor([1, 2, 4, 0, 0]), torch.tensor([0, 2, 3])
    exported = export_outputs(trace(tracer, model, ids, offsets), ids, offsets)
    assert_close(exported(torch.tensor([6, 5, 4, -1, 99]), offsets), (model(torch.tensor([6, 5, 4]), offsets),))
    for bad in (7, -1):
        with pytest.raises(RuntimeError, match=r"out of range: it must be in \[0, 7\)"):
            exported(torch.tensor([1, 2, bad, 0, 0]), offsets)
    for bad in ([1, 2, 3], [0, 3, 2], [0, 2, 6], [0, -1, 3]):
        with pytest.raises(RuntimeError, match="must start at 0, never fall, and not pass 5"):
            exported(ids, torch.tensor(bad))


class Served(nn.Module):
    """A hashed table and a vocabulary, in plain operators."""

    def __init__(self):
        super().__init__()
        self.register_buffer("keys", torch.tensor([-(2**63), -5, 0, 9, 2**53 + 1, 2**63 - 1]))
        self.register_buffer("weight", torch.randn(6, 3))
        self.register_buffer("codes", torch.randint(-128, 128, (6, 3), dtype=torch.int8))

    def forward(self, keys, offsets, weights):
        torch._assert_async((weights == weights).all(), "a weight is NaN")
        mixed = (keys ^ ((keys >> 30) & (2**34 - 1))) * -4658895280553007687
        mixed = mixed ^ (mixed << 13) ^ (mixed >> 27)
        hashed = F.embedding_bag(mixed % 6, self.weight, offsets, mode="sum", per_sample_weights=weights)
        rows = torch.searchsorted(self.keys, keys).clamp(max=5)
        values = F.embedding(rows, self.weight.half()).float() + F.embedding(rows, self.codes) * 0.5
        values = torch.where((self.keys[rows] == keys)[:, None], values, 0.0)
        bags = torch.searchsorted(offsets, torch.arange(12), right=True) - 1
        return mixed, hashed, values.new_zeros(5, 3).index_add(0, bags, values)


def test_hashing_and_a_vocabulary_are_right_beyond_the_example():
    model = Served()

    def batch():
        rows, offsets, weights = random_bags(6)
        return torch.where(weights > 0, model.keys[rows], torch.randint(-(2**63), 2**63 - 1, (12,))), offsets, weights

    exported = export_outputs(trace("export", model, *batch()), *batch())
    for _ in range(20):
        inputs = batch()
        assert_close(exported(*inputs), model(*inputs))
    with pytest.raises(RuntimeError, match="a weight is NaN"):
        exported(*inputs[:2], inputs[2] / 0 * 0)


def test_operators_that_torch_xla_lacks_or_gets_wrong():
    def function(n, x):
        edges, order = x.sort()
        repeats = torch.tensor([2, 0, 1]).index_select(0, order[0].argsort()[:3].argsort())
        return (
            *(n >> 33, n >> (n & 31), n << (n & 63), n // 1000003, n // -7, n.int() // (n % 5 + 1)),
            *(n.div(1000003, rounding_mode="trunc"), x // 0.3, n / 2),
            *((n > 0).cumsum(0), n.int().cumsum(0), n.int().cumsum(0, dtype=torch.int32)),
            *(torch.searchsorted(edges, x), torch.searchsorted(x, x + 0.1, side="right", sorter=order)),
            *(torch.searchsorted(edges[0], 0.5), torch.searchsorted(edges[0], n % 3, out_int32=True)),
            *(torch.bucketize(x, edges[0], right=True), torch.bucketize(x / 0 * 0, edges[0])),
            n[:3].repeat_interleave(repeats, output_size=3),
        )

    def batch():
        return torch.randint(-(2**63), 2**63 - 1, (8,)), torch.randint(-3, 4, (2, 5)) + torch.rand(2, 5)

    exported = export_outputs(trace("export", function, *batch()), *batch())
    for _ in range(20):
        inputs = batch()
        assert_close(exported(*inputs), function(*inputs))


def test_a_write_out_of_range_raises():
    def function(x, added, scattered, put):
        return x.index_add(0, added, x[:1]).scatter(0, scattered, x[:1]).index_put([put], x[:1])

    inputs = [torch.randn(3), torch.tensor([0]), torch.tensor([1]), torch.tensor([-1])]
    exported = export_outputs(trace("export", function, *inputs), *inputs)
    assert_close(exported(*inputs), (function(*inputs),))
    for position, bad in ((1, -1), (1, 3), (2, 3), (3, -4)):
        with pytest.raises(RuntimeError, match="out of range"):
            exported(*inputs[:position], torch.tensor([bad]), *inputs[position + 1 :])


@torch.library.custom_op("xla_utils_tests::through_numpy", mutates_args=())
def through_numpy(x: torch.Tensor) -> torch.Tensor:
    return torch.from_numpy(np.sin(x.cpu().numpy())).to(x.device)


@torch.library.custom_op("xla_utils_tests::in_torch", mutates_args=())
def in_torch(x: torch.Tensor) -> torch.Tensor:
    return x.sin()


through_numpy.register_fake(torch.empty_like)
in_torch.register_fake(torch.empty_like)


def test_an_operator_outside_aten_is_refused_if_it_runs_on_the_host():
    quantized, (ids, offsets, x) = torch.ops.quantized, random_bags()
    packed = quantized.embedding_bag_byte_prepack(torch.randn(7, 4))
    lookup = Function(lambda ids, offsets: quantized.embedding_bag_byte_rowwise_offsets(packed, ids, offsets))
    with pytest.raises(ValueError, match="quantized.embedding_bag_byte_rowwise_offsets.* is not capturable"):
        export_outputs(trace("export", lookup, ids, offsets), ids, offsets)
    with pytest.raises(ValueError, match="through_numpy.* is not capturable"):
        export_outputs(fx.symbolic_trace(lambda x: through_numpy(x)), x)
    assert_close(export_outputs(fx.symbolic_trace(lambda x: in_torch(x)), x)(x * 2), ((x * 2).sin(),))
