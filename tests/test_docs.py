"""The manual's examples run, its links lead somewhere, and its reference matches the code."""

import inspect
import os
import re
import subprocess
import sys

import pytest
import torch

import torch_tpu_embed as te
from tests.support.devices import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """Blocks fenced as `py` show other libraries' code, and are not run."""
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def cases(page):
    """A page's examples as one program. Those that call the TPU compiler join a second, which may be skipped."""
    blocks = examples(page)
    ordinary = [block for block in blocks if "preflight(" not in block]
    if ordinary:
        yield pytest.param(ordinary, id=page.name, marks=pytest.mark.xla)
    if ordinary != blocks:
        yield pytest.param(blocks, id=f"{page.name}-compiled", marks=pytest.mark.tpu_compiler)


@pytest.mark.parametrize("blocks", [case for page in PAGES for case in cases(page)])
def test_examples_run(blocks, tmp_path):
    (tmp_path / "example.py").write_text("\n".join(blocks))
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    has_tests = any("\ndef test_" in block for block in blocks)
    command = [sys.executable, *["-m", "pytest"] * has_tests, "example.py"]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-4000:] + done.stderr[-4000:]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files(page):
    targets = re.findall(r"\]\((?!https?:)([^)#\s]+)", re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL))
    assert [target for target in targets if not (page.parent / target).exists()] == []


@pytest.mark.parametrize("name", te.__all__)
def test_the_reference_has_every_name_with_its_defaults(name):
    reference = (ROOT / "docs" / "api.md").read_text()
    assert re.search(rf"`{name}[`(]", reference)
    for arguments in re.findall(rf"^\| `{name}\((.*?)\)`", reference, re.MULTILINE):
        parameters = inspect.signature(getattr(te, name)).parameters
        for keyword, default in re.findall(r"(\w+)=([^,]+)", arguments):
            assert parameters[keyword].default == eval(default, {"torch": torch})
