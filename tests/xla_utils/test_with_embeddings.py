"""Where the two packages meet."""

import pickle
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import fx, nn
from torch.testing import assert_close

import torch_tpu_embed as te
from tests.xla_utils import support
from xla_utils import Config, Feed, Fetch, export_stablehlo, variants

SERVE = """
import sys, safetensors.torch, xla_utils
inputs = safetensors.torch.load_file("activations")
(scores,) = xla_utils.Exported.load("bundle")(inputs["user"], inputs["watched"])
safetensors.torch.save_file({"scores": scores}, "scores")
assert "torch_tpu_embed" not in sys.modules
"""


class Recommender(nn.Module):
    def __init__(self):
        super().__init__()
        features = {
            "user": te.FeatureConfig(te.TableConfig(500, 8, name="user")),
            "watched": te.FeatureConfig(te.TableConfig(2000, 8, name="video")),
        }
        self.embedding = te.TPUEmbedding(features, te.Adagrad(0.5))
        self.tower = nn.Sequential(nn.Linear(16, 12), nn.ReLU(), nn.Linear(12, 1))

    def forward(self, batch):
        activations = self.embedding(batch)
        return self.tower(torch.cat([activations["user"], activations["watched"]], 1)).squeeze(1).sigmoid()


class TablesAsLeaves(fx.Tracer):
    def is_leaf_module(self, module, name):
        return isinstance(module, te.TPUEmbedding) or super().is_leaf_module(module, name)


@pytest.mark.xla
def test_a_trained_recommender_is_served_from_a_fresh_process_without_its_tables(tmp_path):
    import torch_xla

    model = Recommender().to("xla")
    optimizer = te.EmbeddingOptimizer(model, dense=torch.optim.SGD(model.tower.parameters(), lr=0.5))
    users, videos = torch.arange(16), torch.randint(2000, (48,))
    batch = {"user": users, "watched": te.Ragged.from_lengths(videos, [1, 5] * 8)}
    clicks = (users % 3 == 0).float()
    for _ in range(40):
        optimizer.zero_grad()
        F.binary_cross_entropy(model(batch), clicks.to("xla")).backward()
        optimizer.step()
        torch_xla.sync()
    with torch.no_grad():
        expected = model.eval()(batch).cpu()
        activations = {name: value.cpu() for name, value in model.embedding(batch).items()}
    assert torch.equal(expected.round(), clicks)

    graph = fx.GraphModule(model, TablesAsLeaves().trace(model))
    config = Config([Feed("getitem", name="user"), Feed("getitem_1", name="watched")], [Fetch("sigmoid")])
    export_stablehlo(graph, config, (activations["user"], activations["watched"])).save(tmp_path / "bundle")
    tower = {name: list(weight.shape) for name, weight in model.tower.named_parameters("tower")}
    assert support.stored_weights(tmp_path / "bundle") == tower

    safetensors.torch.save_file(activations, tmp_path / "activations")
    subprocess.run([sys.executable, "-c", SERVE], cwd=tmp_path, check=True)
    assert_close(safetensors.torch.load_file(tmp_path / "scores")["scores"], expected)


def contents(ragged):
    return type(ragged), ragged.values.tolist(), ragged.row_splits.tolist()


def test_ragged_shape_and_copies(device):
    ragged = copied = te.Ragged.from_lists([[4, 5], [], [6]])
    for direction, target in (
        ("host_to_device", device),
        ("device_to_device", device),
        ("device_to_host", "cpu"),
    ):
        copied = variants.copy(direction, copied, lambda tensor, target=target: tensor.to(target, copy=True))
        assert (copied.values.device.type, copied.row_splits.device.type) == (target, target)
        assert variants.shape(copied) == (3, None)
        assert contents(copied) == contents(ragged)


@pytest.mark.parametrize("rows", [[[4, 5], [], [6]], [[], []]])
def test_ragged_decodes(rows):
    ragged = te.Ragged.from_lists(rows)
    data = safetensors.torch.save({"values": ragged.values, "row_splits": ragged.row_splits})
    assert contents(variants.decode("torch_tpu_embed.Ragged", data)) == contents(ragged)


@pytest.mark.parametrize(
    "data",
    [b"", pickle.dumps([1, 2]), safetensors.torch.save({"values": torch.ones(1)})],
    ids=["empty", "pickle", "incomplete"],
)
def test_other_data_is_not_a_ragged(data):
    with pytest.raises(ValueError, match="An encoded Ragged is safetensors data"):
        variants.decode("torch_tpu_embed.Ragged", data)
