"""The small table that most behaviour tests use: 6 rows of width 1, in which row `i` holds `i + 1`."""

import pytest
import torch

import torch_tpu_embed as te
from tests.support.devices import sync

ROWS = [1.0, 2.0, 3.0, 4.0, 5.0, 6.0]
SGD = te.SGD(0.1)


def values():
    return torch.tensor(ROWS)[:, None]


def table(name="t", combiner="sum", **options):
    return te.TableConfig(6, 1, values(), combiner=combiner, name=name, **options)


def embedding(device="cpu", rule=SGD, combiner="sum", **feature_options):
    return te.TPUEmbedding(te.FeatureConfig(table(combiner=combiner), **feature_options), rule, device=device)


def bags(*rows):
    return te.Ragged.from_lists(rows)


def flat(tensor):
    """The values, for comparing with a list."""
    sync(tensor.device)
    return pytest.approx(tensor.detach().cpu().flatten().tolist(), rel=1e-5, abs=1e-6)


def weights(module, name="t"):
    state = module.state_dict()
    return flat(state["weight"] if "weight" in state else state[f"tables.{name}.weight"])
