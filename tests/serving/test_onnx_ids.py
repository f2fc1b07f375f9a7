"""ONNX counts a negative index from the end, and drops torch's asserts. An id out of range must still raise there."""

import io

import pytest
import torch
from torch import nn

import torch_tpu_embed as te
from tests.support import small

onnxruntime = pytest.importorskip("onnxruntime", reason="needs the `test` extra")
pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore::DeprecationWarning")


class Each(nn.Module):
    """Every kind of lookup, each on a row of ids of its own."""

    def __init__(self):
        super().__init__()
        self.rows = nn.Embedding.from_pretrained(small.values())
        self.bags = nn.EmbeddingBag.from_pretrained(small.values(), mode="sum")
        self.maxima = nn.EmbeddingBag.from_pretrained(small.values(), mode="max")

    def forward(self, ids):
        return self.rows(ids[0]), self.bags(ids[1], torch.tensor([0, 1])), self.maxima(ids[2:])


class OnRagged(nn.Module):
    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, ids):
        return (self.module(te.Ragged(ids.reshape(-1), torch.tensor([0, 1, 6]))),)


MODELS = {
    "drop-ins": lambda: te.convert(Each()),
    "served": lambda: te.unconvert(te.convert(Each(), small.SGD), dtype=torch.float16),
    "served and converted": lambda: te.convert(te.unconvert(te.convert(Each(), small.SGD))),
    "ragged drop-in": lambda: OnRagged(te.EmbeddingBag.from_pretrained(small.values())),
    "served features": lambda: OnRagged(te.unconvert(small.embedding())),
}


def in_onnxruntime(model, ids, route):
    if route == "torch.jit.trace":
        torch.onnx.export(model, (ids,), file := io.BytesIO(), dynamo=False)
        data = file.getvalue()
    else:
        source = (model, (ids,)) if route == "module" else (torch.export.export(model, (ids,)),)
        data = torch.onnx.export(*source, dynamo=True, verbose=False).model_proto.SerializeToString()
    session = onnxruntime.InferenceSession(data, providers=["CPUExecutionProvider"])
    return lambda ids: [torch.from_numpy(one) for one in session.run(None, {session.get_inputs()[0].name: ids.numpy()})]


QUICK = [("drop-ins", "module"), ("served", "program")]
CASES = [(model, route) for model in MODELS for route in ("module", "program", "torch.jit.trace")]


@pytest.mark.parametrize(
    ("model", "route"), [pytest.param(*case, marks=[pytest.mark.exhaustive] * (case not in QUICK)) for case in CASES]
)
def test_an_id_out_of_range_raises(model, route):
    model, ids = MODELS[model]().eval(), torch.tensor([[0, 5], [5, 0], [2, 5]])
    run = in_onnxruntime(model, torch.tensor([[1, 2], [3, 4], [4, 1]]), route)
    torch.testing.assert_close(run(ids), list(model(ids)))
    for row in range(len(ids)):
        for value in (-1, -6, -7, 6, 7, -(2**63)):
            bad = ids.clone()
            bad[row, 1] = value
            with pytest.raises(onnxruntime.capi.onnxruntime_pybind11_state.InvalidArgument, match="out of data bounds"):
                run(bad)
