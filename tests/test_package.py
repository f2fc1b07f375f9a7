"""What importing the package loads, what its docstrings say, and what its pickles name."""

import ast
import doctest
import graphlib
import inspect
import io
import pickle
import pickletools
import re
import subprocess
import sys

import grimp
import pytest
import torch
from torch import nn

import torch_tpu_embed as te
from tests.release import models
from tests.support.devices import ROOT

NEED_THE_COMPILER = ("preflight", "Report")
MADE_BY_THE_LIBRARY = ("Batch", "InvalidIdError")


def test_importing_it_loads_no_compiler():
    code = (
        "import sys, torch_tpu_embed; print(sorted({'torch_xla', 'jax', 'numba', 'torch._dynamo'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True).stdout == "[]\n"


def test_a_search_does_not_import_dynamo():
    code = "import sys, torch, torch_tpu_embed as te; te.Embedding(9, 2).top_k(torch.eye(2), 3); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True).split()
    assert "numba" in modules and "torch._dynamo" not in modules


def test_a_warning_names_the_line_of_the_user(tmp_path):
    te.save(te.Embedding(9, 2), tmp_path)
    with pytest.warns(UserWarning, match="start afresh") as caught:
        te.load(te.Embedding(9, 2, optimizer=te.Adagrad(0.1)), tmp_path)
    assert caught[0].filename == __file__


def test_the_core_names_no_module_or_parameter():
    """import-linter sees all of torch as one import, so it cannot check this."""
    folders = [
        ROOT / "torch_tpu_embed" / name for name in ("_core", "_exchange", "_inputs", "_plain", "_rules", "_xla")
    ]
    nodes = [
        (path, node) for one in folders for path in one.rglob("*.py") for node in ast.walk(ast.parse(path.read_text()))
    ]
    names = [(path.name, getattr(node, field, None)) for path, node in nodes for field in ("id", "attr", "name")]
    assert len(names) > 1000 and [pair for pair in names if pair[1] in ("Module", "Parameter", "Optimizer")] == []


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.tpu_compiler] * (name in NEED_THE_COMPILER)) for name in te.__all__]
)
def test_the_docstrings_example_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    example = doctest.DocTestParser().get_doctest(getattr(te, name).__doc__, {"torch": torch, "te": te}, name, None, 0)
    failed, attempted = doctest.DocTestRunner().run(example)
    assert attempted and not failed


@pytest.mark.parametrize("name", [name for name in te.__all__ if name not in MADE_BY_THE_LIBRARY])
def test_the_docstring_names_every_argument(name):
    value = getattr(te, name)
    arguments = [one for one in inspect.signature(value).parameters if not one.startswith("_")]
    assert [argument for argument in arguments if argument not in value.__doc__] == []


def classes_named_by(value):
    named = set()

    class Recorder(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name))
            return super().find_class(module, name)

    pickled = pickle.dumps(value)
    Recorder(io.BytesIO(pickled)).load()
    texts = [argument for _, argument, _ in pickletools.genops(pickled) if isinstance(argument, str)]
    assert not [text for text in texts if text.startswith("torch_tpu_embed._")]
    return {name for module, name in named if module.startswith("torch_tpu_embed")}


def test_a_pickle_names_only_exported_classes():
    features = [te.FeatureConfig(te.TableConfig(7, 3, optimizer=rule)) for rule in [*models.rules().values(), None]]
    stock = nn.ModuleDict({"rows": nn.Embedding(7, 3), "bags": nn.EmbeddingBag(7, 3), "own": models.Scaled(2)})
    model = nn.ModuleList([te.TPUEmbedding(features), te.convert(stock, te.Adagrad()), te.Embedding(7, 3)])
    optimizer = te.EmbeddingOptimizer(model, dense=torch.optim.SGD(model.parameters()))
    named = classes_named_by(
        [models.sparse_and_adagrad(), model, optimizer, features, model[0].prepare, models.BAGS, model[1].rows.weight]
    )
    assert {"TPUEmbedding", "EmbeddingOptimizer", "Ragged"} <= {name.split(".")[0] for name in named} <= set(te.__all__)


def test_only_warnings_read_the_call_stack():
    reads = re.compile(r"_getframe|currentframe|inspect\.stack|walk_stack|extract_stack|f_back|f_locals")
    files = (ROOT / "torch_tpu_embed").rglob("*.py")
    assert [path.name for path in files if reads.search(path.read_text())] == ["_callers.py"]


def test_no_files_import_each_other_in_a_circle():
    """Imports inside functions, and those for type checking, count too."""
    graph = grimp.build_graph("torch_tpu_embed", "xla_utils", cache_dir=None)
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert len(list(graphlib.TopologicalSorter(imports).static_order())) > 100
