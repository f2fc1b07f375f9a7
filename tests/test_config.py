import dataclasses
import functools
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch import nn

import torch_tpu_embed as te
from tests.support import small

TABLE = small.table()


def deeply_nested():
    config = te.FeatureConfig(TABLE)
    for _ in range(5000):
        config = [config]
    return te.TPUEmbedding(config)


BAD = [
    (lambda: te.TableConfig(0, 1), "vocabulary_size must be an int and must be >= 1"),
    (lambda: te.TableConfig(1, 1.0), "dim must be an int and must be >= 1"),
    (lambda: te.TableConfig(True, 1), "must be an int"),
    (lambda: te.TableConfig(2**31, 1), "over the limit"),
    (lambda: te.TableConfig(1, 1, "zeros"), r"must be a callable \(or None\)"),
    (lambda: te.TableConfig(2, 1, np.zeros((1, 2))), r"shape \[1, 2\], but the table is \[2, 1\]"),
    (lambda: te.TableConfig(1, 1, combiner="max"), r"must be in \('mean', 'sum', 'sqrtn'\)"),
    (lambda: te.TableConfig(1, 1, combiner=1), "should either be a str"),
    (lambda: te.TableConfig(1, 1, dtype=torch.int32), "must be either float32 or bfloat16"),
    (lambda: te.TableConfig(1, 1, optimizer=te.SGD), "is an unsupported optimizer class."),
    (lambda: te.FeatureConfig("t"), "has invalid type"),
    (lambda: te.FeatureConfig(TABLE, -1), "must be an int and must be >= 0"),
    (lambda: te.FeatureConfig(TABLE, output_shape=[-1]), "must be >= 0"),
    (lambda: te.FeatureConfig(TABLE, invalid_ids="clamp"), "invalid_ids must be in"),
    (lambda: te.QuantizationConfig(1, 0, 1), "must be at least 2"),
    (lambda: te.QuantizationConfig(2, 1, 1), "must be less than upper"),
    (lambda: te.SGD(float("nan")), "learning_rate must be a finite number"),
    (lambda: te.SGD(-1), "learning_rate must be >= 0"),
    (lambda: te.SGD(clipvalue=-1), "must not exceed"),
    (lambda: te.SGD(clip_weight_min="0"), "clip_weight_min must be a finite number"),
    (lambda: te.Adagrad(initial_accumulator_value=0), "must be a positive float"),
    (lambda: te.FTRL(initial_accumulator_value=0), "must be a positive float"),
    (lambda: te.FTRL(weight_decay_factor=0.1), "l2_regularization_strength"),
    (lambda: te.Adam(epsilon=0), "epsilon must be positive"),
    (lambda: te.Adam(beta_2=1), "must be >= 0 and < 1"),
    (lambda: te.Adam(lazy_adam="no"), "must be a boolean"),
    (lambda: te.AdagradMomentum(exponent=0), "Precondition exponent must >0"),
    (lambda: te.TPUEmbedding({}), "is empty"),
    (lambda: te.TPUEmbedding([TABLE]), "must hold FeatureConfigs"),
    (lambda: te.TPUEmbedding(te.FeatureConfig(TABLE), "sgd"), "is an unsupported optimizer class."),
    (lambda: te.TPUEmbedding(te.FeatureConfig(TABLE), backend="tpu"), "backend must be in"),
    (lambda: te.TPUEmbedding([te.FeatureConfig(small.table("table")) for _ in "ab"]), "name table found."),
    (lambda: te.TPUEmbedding(te.FeatureConfig(te.TableConfig(1, 1, torch.zeros_like))), "in place"),
    (deeply_nested, "deeper than the limit"),
]


@pytest.mark.parametrize(("make", "message"), BAD, ids=[message[:30] for _, message in BAD])
def test_bad_declarations(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_only_the_rate_is_positional_and_clipvalue_is_no_list():
    for make in (lambda: te.Adagrad(0.1, 0.1), lambda: te.Adam(0.1, 0.9), lambda: te.SGD(clipvalue=[0, 1])):
        with pytest.raises(TypeError):
            make()


def test_configs_are_frozen_and_left_alone():
    table = te.TableConfig(np.int64(3), np.int32(2))
    embedding = te.TPUEmbedding(te.FeatureConfig(table), te.SGD())
    assert (table.name, table.optimizer, list(embedding.tables)) == (None, None, ["table_0"])
    assert te.Adam(0.1) == te.Adam(0.1) != te.SGD(0.1)
    for frozen, field in [(table, "dim"), (te.SGD(), "learning_rate")]:
        with pytest.raises(dataclasses.FrozenInstanceError):
            setattr(frozen, field, 1)


def initial(device, initializer, size=70_000, dim=64, rule=small.SGD):
    torch.manual_seed(1)
    table = te.TableConfig(size, dim, initializer, name="t")
    return te.TPUEmbedding(te.FeatureConfig(table), rule, device=device).state_dict()["tables.t.weight"].cpu()


def test_the_default_initializer_is_a_cut_normal_and_the_same_everywhere(device):
    values = initial(device, None)
    assert values.abs().max() <= 2 / 8 and values.std().item() == pytest.approx(0.8796 / 8, rel=0.002)
    assert torch.equal(values, initial("cpu", None, rule=None))


@pytest.mark.parametrize("initializer", [nn.init.xavier_uniform_, functools.partial(nn.init.normal_, std=3)])
def test_initializers_give_what_they_would_on_the_whole_table(device, initializer):
    torch.manual_seed(1)
    assert torch.equal(initializer(torch.empty(70_000, 64)), initial(device, initializer))


def test_the_plain_path_imports_neither_torch_xla_nor_jax():
    code = (
        "import sys, torch, torch_tpu_embed as te; m = te.Embedding(2, 2, optimizer=te.SGD());"
        "o = te.EmbeddingOptimizer(m); m(torch.tensor([1])).sum().backward(); o.step();"
        "assert not {'torch_xla', 'jax'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True, env={"TORCH_DEVICE_BACKEND_AUTOLOAD": "0"})
