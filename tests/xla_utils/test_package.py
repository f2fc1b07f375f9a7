import doctest
import re
import subprocess
import sys

import pytest
import torch

import xla_utils
from tests.support.devices import ROOT

NEED_XLA = ("Exported", "export_stablehlo", "split_by_core")


def test_importing_loads_neither_torch_xla_nor_the_compiler_stack_nor_the_tables():
    heavy = "{'torch_xla', 'torch._dynamo', 'sympy', 'torch_tpu_embed'}"
    code = f"import sys, xla_utils; print(*{heavy} & sys.modules.keys())"
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout == "\n"


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.xla] * (name in NEED_XLA)) for name in xla_utils.__all__]
)
def test_the_docstrings_example_runs(name):
    names = {"torch": torch, "fx": torch.fx, **vars(xla_utils)}
    example = doctest.DocTestParser().get_doctest(getattr(xla_utils, name).__doc__, names, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@pytest.mark.parametrize("name", xla_utils.__all__)
def test_the_manual_has_every_name(name):
    assert re.search(rf"(`|xu\.){name}\b", (ROOT / "docs" / "xla-utils.md").read_text())
