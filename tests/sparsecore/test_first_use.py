"""The first-use check. No SparseCore runs here, so altered emulations stand in for the real ops."""

import pytest
import torch

import torch_tpu_embed as te
from tests.sparsecore import support
from torch_tpu_embed._xla import sparsecore
from torch_tpu_embed._xla.sparsecore import choice
from torch_tpu_embed._xla.sparsecore.emulation import Emulation
from torch_tpu_embed._xla.sparsecore.generations import V5P

pytestmark = pytest.mark.xla


class Right(Emulation):
    lookups = 0

    def lookup(self, *arguments):
        Right.lookups += 1
        return super().lookup(*arguments)


class OtherTableLayout(Emulation):
    def lookup(self, csr, limits, table, samples):
        interleaved = table.reshape(-1, self.grid.cores, self.width).transpose(0, 1).reshape(table.shape)
        return super().lookup(csr, limits, interleaved, samples)


class SkipsZeroGains(Emulation):
    def update(self, csr, *arguments):
        pointers, rows, samples, gains = csr
        return super().update([pointers, rows.masked_fill(gains == 0, 2**30), samples, gains], *arguments)


class ForgetsTheSlot(Emulation):
    def update(self, csr, limits, gradient, rate, tables):
        return [super().update(csr, limits, gradient, rate, tables)[0], tables[1] + 0]


class GivesNan(Emulation):
    def lookup(self, *arguments):
        return super().lookup(*arguments) * torch.nan


def make_with(kernels, monkeypatch):
    monkeypatch.setattr(choice, "_ops_here", lambda exchange: (V5P, kernels))
    return support.make_model(support.RULES[-1], backend="sparsecore")


@pytest.mark.parametrize(
    ("kernels", "culprit"),
    [
        (OtherTableLayout, "activations"),
        (GivesNan, "activations"),
        (SkipsZeroGains, "weight"),
        (ForgetsTheSlot, "accumulators"),
    ],
)
def test_wrong_ops_are_refused_every_time(kernels, culprit, monkeypatch):
    for _ in range(2):
        with pytest.raises(RuntimeError, match=f"failed their first-use check on v5p.* '{culprit}' differs"):
            make_with(kernels, monkeypatch)


def test_the_self_check_fails_too(monkeypatch):
    monkeypatch.setattr(choice, "_ops_here", lambda exchange: (V5P, OtherTableLayout))
    with pytest.raises(RuntimeError, match="failed their first-use check"):
        sparsecore.self_check(torch.device("xla"))


def test_right_ops_are_checked_once(monkeypatch):
    for _ in range(2):
        model = make_with(Right, monkeypatch)
    assert Right.lookups == 1
    support.one_step(model, te.EmbeddingOptimizer(model), 0)
    assert Right.lookups == 2
