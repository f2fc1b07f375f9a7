"""Our update op, against the rules and against the custom call that jax-tpu-embedding emits."""

import importlib
import json
import re

import numpy as np
import pytest
import torch

import torch_tpu_embed as te
from tests.sparsecore import support
from torch_tpu_embed._rules import Formula
from torch_tpu_embed._xla.sparsecore.csr import Limits


@pytest.fixture
def primitives():
    pytest.importorskip("jax_tpu_embedding")
    return importlib.import_module("torch_tpu_embed._xla.sparsecore.primitives")


@pytest.mark.parametrize("rule", support.RULES, ids=range(len(support.RULES)))
def test_the_op_is_given_the_rule_itself(rule, primitives):
    gradient, row, slot, rate = torch.randn(50, 8), 2 * torch.randn(50, 8), torch.rand(50, 8), torch.rand(50, 1)
    slots = (slot,) if isinstance(rule, te.Adagrad) else ()
    weights, new_slots = Formula.of(rule).step(row, slots, gradient, rate)
    actual = primitives.step(Formula.of(rule), *(one.numpy() for one in (gradient, row, *slots, rate)))
    np.testing.assert_allclose(actual, [one.numpy() for one in (weights, *new_slots)], rtol=1e-5, atol=1e-6)


def custom_call(function, *arguments):
    """The call's operand shapes, target, API version and configuration, and the signature of its rule."""
    import jax

    text = jax.jit(function, keep_unused=True).lower(*arguments).compiler_ir("hlo").as_hlo_module().to_string()
    (call,) = [line for line in text.splitlines() if " custom-call(" in line]
    shapes = dict(re.findall(r"(%[\w.]+) = (\w+\[[\d,]*\])", text))
    operands = re.findall(r"%[\w.]+", re.search(r"custom-call\((.*?)\)", call)[1])
    rule = re.search(r"called_computations={(.*?)}", call)[1]
    body = re.search(rf"^{re.escape(rule)} [^\n]*{{\n(.*?)^}}", text, re.MULTILINE | re.DOTALL)[1]
    return {
        "operands": [shapes[name] for name in operands],
        "options": re.findall(r"(custom_call_target|api_version|custom_call_has_side_effect)=([^,]+)", call),
        "configuration": json.loads(call.split("backend_config=")[1]),
        "rule": (re.findall(r"= (\S+) parameter", body), re.search(r"ROOT \S+ = (.*) tuple", body)[1]),
        "sparse results": text.count('_xla_compute_type="sparse"'),
    }


def test_the_custom_call_is_that_of_jax_tpu_embedding(primitives):
    from jax_tpu_embedding.sparsecore.lib.core.primitives import sparse_dense_matmul_grad_with_adagrad as reference

    csr = [np.zeros(16, np.int32), np.zeros(96, np.int32), np.zeros(96, np.int32), np.zeros(96, np.float32)]
    table, gradient = np.zeros((64, 8), np.float32), np.zeros((32, 8), np.float32)

    def ours(csr, weights, slot, gradient, rate):
        return primitives.update(csr, Limits(24, 16, 48), Formula.of(te.Adagrad()), gradient, rate, slot, weights)

    def theirs(csr, *operands):
        return reference.tpu_sparse_dense_matmul_grad_with_adagrad_primitive.bind(
            *csr, np.int32(1), *operands, max_ids_per_partition=24, max_unique_ids_per_partition=16
        )

    arguments = (csr, table, table, gradient, np.float32(0.1))
    assert custom_call(ours, *arguments) == custom_call(theirs, *arguments)
