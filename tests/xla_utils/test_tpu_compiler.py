"""Whether the TPU compiler accepts what the utilities hand to XLA. Nothing here runs on a TPU."""

from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import fx, nn

from tests.support.devices import run_child
from tests.xla_utils.support import export_outputs
from torch_tpu_embed._tpu import compiler
from torch_tpu_embed._tpu.topology import Topology
from torch_tpu_embed._xla import adapter
from xla_utils import _xla, fuse_unary_chains, shape_checked


def exported_program():
    graph = fx.symbolic_trace(nn.Sequential(nn.EmbeddingBag(1000, 128), nn.Linear(128, 1)))
    return [code.hlo for code in export_outputs(graph, torch.ones(8, 4).long(), batch_sizes=[8, 64])._program.codes]


def shape_checked_step():
    """The forward graph, which `shape_checked` runs itself, and the backward one."""
    model, protos, compute = nn.Linear(128, 10).to("xla"), [], _xla.compute
    x, y = torch.randn(64, 128).to("xla"), torch.randint(-1, 10, (64,)).to("xla")

    def record(tensors):
        protos.append(adapter.hlo_proto(tensors))
        compute(tensors)

    with mock.patch.object(_xla, "compute", record):
        shape_checked(lambda: F.cross_entropy(model(x[y >= 0]), y[y >= 0]))().backward()
    return [*protos, adapter.hlo_proto([weight - 0.1 * weight.grad for weight in model.parameters()])]


def fused_unary_chain():
    x = torch.randn(64, 128).to("xla").requires_grad_()
    result = fuse_unary_chains(fx.symbolic_trace(lambda x: x.abs().sqrt().sin().tanh()))(x)
    return [adapter.hlo_proto([result]), adapter.hlo_proto(list(torch.autograd.grad(result.sum(), x)))]


PROGRAMS = [exported_program, shape_checked_step, fused_unary_chain]


def _compile_all():
    adapter.current_device()
    for proto in (proto for build in PROGRAMS for proto in build()):
        for topology in ("v5p", "v6e"):
            assert compiler.compile_step(proto, [], [], Topology.parse(topology)).fits


@pytest.mark.tpu_compiler
def test_each_program_compiles_for_v5p_and_v6e():
    run_child(_compile_all, **compiler.OFFLINE)


@pytest.mark.jax
@pytest.mark.exhaustive
@pytest.mark.parametrize("build", PROGRAMS)
def test_each_program_converts_to_the_compilers_input(build):
    """All of the test above that needs no compiler."""
    modules = [compiler._with_donors(proto, []) for proto in build()]
    assert len(modules) == 2 and all(b"stablehlo" in module for module in modules)
