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

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def examples(page):
    """Blocks fenced as `py` show other libraries' code, and are not run."""
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL))


def case(page):
    compiles = re.search("preflight|sparsecore", examples(page))
    return pytest.param(page, id=page.name, marks=pytest.mark.tpu_compiler if compiles else pytest.mark.xla)


@pytest.mark.parametrize("page", [case(page) for page in PAGES if examples(page)])
def test_examples_run(page, tmp_path):
    (tmp_path / "example.py").write_text(examples(page))
    environment = {**os.environ, "PYTHONPATH": str(ROOT)}
    done = subprocess.run([sys.executable, "example.py"], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]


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
