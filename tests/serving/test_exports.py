"""Served models as `torch.export` programs in a process without this library, and in ONNX."""

import copy
import subprocess
import sys

import pytest
import torch

import torch_tpu_embed as te
from tests.serving.support import (
    ALL,
    FEW,
    KEYS,
    ROWS,
    Keyed,
    Model,
    batch,
    close,
    dynamic_shapes,
    export,
    for_training,
    keyed_batch,
)

SIZES = [(1, 1), (1, 0), (2, 9), (40, 3), (3, 0)]  # of a batch, and of its longest bag

SERVER = """
import sys
sys.modules["torch_tpu_embed"] = sys.modules["xla_utils"] = None  # Importing them now fails.
import torch

program, results = torch.export.load("program.pt2").module(), []
for arguments in torch.load("batches.pt"):
    try:
        results.append(program(*arguments))
    except RuntimeError as error:
        results.append(str(error))
torch.save(results, "results.pt")
"""


def serve(folder, program, batches):
    """What a program returns for each batch in another process, or the message of its error."""
    torch.export.save(program, folder / "program.pt2")
    torch.save(batches, folder / "batches.pt")
    done = subprocess.run([sys.executable, "-I", "-c", SERVER], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    return torch.load(folder / "results.pt")


def trained(names):
    model = Model(te.Adagrad(0.1), names=names)
    optimizer = te.EmbeddingOptimizer(model, dense=torch.optim.SGD(model.parameters(), 0.1))
    sum(one.sin().sum() for one in model(*for_training(*batch(8, names=names))).values()).backward()
    optimizer.step()
    return model


def bad_batches(names):
    """Batches with one fault each, by a part of its message."""

    def changed(name, part, index, value):
        ids, weights, *rest = batch(4, seed=1, names=names)
        (weights[name] if part == "weights" else ids[name] if part is None else ids[name][part])[index] = value
        return ids, weights, *rest

    return [
        *(("'weighted mean': an id is not", changed("weighted mean", 0, 0, value)) for value in (-2, ROWS, 2**32 + 1)),
        ("'one each': an id is not in", changed("one each", None, 0, -2)),
        ("'sequence': an id is not in", changed("sequence", 0, -1, ROWS)),
        *(("'sequence': the offsets", changed("sequence", 1, at, value)) for at, value in ((0, 1), (2, -1), (3, 99))),
        ("'weighted mean': weights must be finite", changed("weighted mean", "weights", 0, torch.inf)),
    ]


@pytest.mark.parametrize(
    ("dtype", "names"),
    [
        pytest.param(torch.int8, FEW, id="few"),
        *(
            pytest.param(dtype, ALL, id=str(dtype), marks=pytest.mark.exhaustive)
            for dtype in (torch.float32, torch.float16, torch.int8)
        ),
    ],
)
def test_a_program_runs_and_checks_its_input_without_the_library(tmp_path, dtype, names):
    model, good, bad = trained(names), [batch(*sizes, names=names) for sizes in SIZES], bad_batches(names)
    served = te.unconvert(model, dtype=dtype)
    program = export(served, batch(5, names=names))
    results = serve(tmp_path, program, good + [arguments for _, arguments in bad])
    for arguments, result in zip(good, results):
        close(result, (model if dtype == torch.float32 else served)(*for_training(*arguments)))
    for (message, _), result in zip(bad, results[len(good) :], strict=True):
        assert message in result
    assert ("embedding_bag_byte_rowwise_offsets" in str(program.graph)) == (dtype == torch.int8)


def test_a_program_finds_the_rows_of_keys_without_the_library(tmp_path):
    model, batches = Keyed(), [keyed_batch(*sizes) for sizes in SIZES]
    program = export(te.unconvert(model), keyed_batch(5, 4)[0])
    results = serve(tmp_path, program, [served for served, _ in batches])
    close(results, [model(*arguments) for _, arguments in batches])


def test_a_loaded_program_takes_new_keys_through_its_buffers():
    served = te.unconvert(te.Embedding(2, 3, keys=te.Vocabulary(), optimizer=te.SGD()), dtype=torch.int8)
    program, keys = export(copy.deepcopy(served), (KEYS,)).module(), KEYS[2:4]
    served.write_rows(keys, torch.rand(2, 3))
    table, rows = served.table, served.table.index(keys)
    program.table.index.keys[:], program.table.index.rows[:] = table.index.keys, table.index.rows
    program.table.stored[rows] = table.stored[rows]
    assert torch.equal(program(KEYS), served(KEYS)) and served(keys).all()


def test_int8_exports_with_ordinary_ops_where_torch_has_no_quantized_bag(monkeypatch):
    served = te.unconvert(te.EmbeddingBag(9, 5, optimizer=te.SGD()), dtype=torch.int8)
    arguments = torch.tensor([1, 2, 3]), torch.tensor([0, 2])
    with monkeypatch.context() as patch:
        patch.setattr("torch_tpu_embed._serving.storage.has_quantized_bag", lambda stored: False)
        program = export(served, arguments)
    assert "quantized" not in str(program.graph)
    for ids in ([4], [], [1, 8, 8, 0]):
        arguments = torch.tensor(ids, dtype=torch.int64), torch.tensor([0])
        close(program.module()(*arguments), served(*arguments))


@pytest.mark.parametrize("keys", [None, te.Hashed(), te.Vocabulary()], ids=["rows", "hashed", "vocabulary"])
def test_a_program_suits_or_refuses_ids_that_are_unlike_its_example(keys):
    table, ids = te.Embedding(50, 3, keys=keys, optimizer=te.SGD()), torch.tensor([1, 7, 20])
    table.write_rows(ids, torch.rand(3, 3))
    served = te.unconvert(table, dtype=torch.int8)
    program, matrix = export(served, (ids,)).module(), torch.stack([ids, ids + 1], 1)
    assert torch.equal(program(ids.int()), served(ids))
    assert torch.equal(program(matrix[:, 0]), served(ids))
    for bad in (ids.float(), matrix):
        with pytest.raises(RuntimeError):
            program(bad)


def test_a_program_takes_strided_bags_and_refuses_a_matrix_with_offsets():
    served = te.unconvert(te.EmbeddingBag(9, 3, mode="sum", include_last_offset=True), dtype=torch.int8)
    arguments = torch.tensor([1, 7, 2, 2]), torch.tensor([0, 3, 4]), torch.rand(4)
    program, matrices = export(served, arguments).module(), [torch.stack([one, one], 1) for one in arguments]
    assert torch.equal(program(*(one[:, 0] for one in matrices)), served(*arguments))
    with pytest.raises(RuntimeError, match="invalid for input of size 8"):
        program(matrices[0], *arguments[1:])


@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning")
def test_a_torchscript_trace_keeps_the_checks():
    served = te.unconvert(te.EmbeddingBag(9, 3), dtype=torch.int8)
    traced = torch.jit.trace(served, (torch.tensor([1, 7, 2]), torch.tensor([0, 2])))
    arguments = torch.tensor([3, 8, 8, 0]), torch.tensor([0, 1, 1])
    assert torch.equal(traced(*arguments), served(*arguments))
    for ids, offsets in (([1, 9], [0, 1]), ([1, 2], [1, 1])):
        with pytest.raises(RuntimeError, match="out of"):
            traced(torch.tensor(ids), torch.tensor(offsets))


class Flat(torch.nn.Module):
    """ONNX takes no None among its inputs."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, weights, items, tags):
        return self.model(ids, dict.fromkeys(ids) | weights, items, tags)


@pytest.mark.parametrize("names", [FEW, pytest.param(ALL, marks=pytest.mark.exhaustive)], ids=["few", "all"])
def test_a_float_model_runs_in_onnxruntime_and_checks_its_input(names):
    pytest.importorskip("onnxscript", reason="needs the `test` extra")
    errors = pytest.importorskip("onnxruntime.capi.onnxruntime_pybind11_state", reason="needs the `test` extra")

    def without_none(ids, weights, *rest):
        return ids, {name: one for name, one in weights.items() if one is not None}, *rest

    model, example = trained(names), without_none(*batch(5, names=names))
    program = torch.onnx.export(
        Flat(te.unconvert(model)).eval(), example, dynamic_shapes=dynamic_shapes(example), dynamo=True, verbose=False
    )
    for arguments in (batch(*sizes, names=names) for sizes in SIZES):
        close(list(program(*without_none(*arguments))), list(model(*for_training(*arguments)).values()))
    for _, arguments in bad_batches(names):
        with pytest.raises(errors.InvalidArgument, match="out of data bounds"):
            program(*without_none(*arguments))
