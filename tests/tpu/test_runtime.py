"""What torch-xla's runtime does on a real VM: its switches, and its several devices."""

import builtins
import os
import re
import sys

import pytest
import torch

import torch_tpu_embed as te
from tests.support.devices import Counters, run_child
from torch_tpu_embed._xla import adapter

pytestmark = pytest.mark.xla

VALUES = torch.arange(24.0).view(6, 4)


def table(optimizer, **placement):
    return te.Embedding.from_pretrained(VALUES, freeze=False, optimizer=optimizer, **placement)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (ModuleNotFoundError("No module named 'torch_xla'", name="torch_xla"), "need torch-xla: pip install"),
        (ImportError("libpython3.10.so.1.0: cannot open"), f"LD_LIBRARY_PATH={re.escape(sys.base_prefix)}/lib"),
        (ImportError("_XLAC.so: undefined symbol"), "is installed, .*undefined symbol.*the torch of its own number"),
    ],
    ids=["absent", "conda", "another torch"],
)
def test_a_failed_import_gives_its_cause_and_the_fix(error, message, monkeypatch):
    def fail(*arguments):
        raise error

    with pytest.raises(ImportError, match=message), monkeypatch.context() as patch:
        patch.setattr(builtins, "__import__", fail)
        adapter.package.__wrapped__()


def refuses(switch):
    adapter.current_device()
    moved, ids = table(te.SGD()), torch.tensor([1])
    for call in (
        lambda: table(te.SGD(), device="xla"),
        lambda: moved.to("xla"),
        lambda: table(None, device="xla")(ids),
        lambda: table(None, device="xla")(ids.to("xla")),
        lambda: te.TPUEmbedding(te.FeatureConfig(te.TableConfig(6, 8)), te.SGD(), backend="sparsecore"),
    ):
        with pytest.raises(RuntimeError, match=f"With {switch} set.*torch.autocast"):
            call()
    assert torch.equal(moved(ids), VALUES[ids])


@pytest.mark.parametrize("switch", ["XLA_USE_BF16", pytest.param("XLA_DOWNCAST_BF16", marks=pytest.mark.exhaustive)])
def test_a_switch_that_turns_float32_into_bfloat16_is_refused_by_name(switch):
    run_child(refuses, switch, **{switch: "1"})


@pytest.mark.parametrize("value", ["0", "1"], ids=["off", "too late"])
def test_a_switch_that_is_not_in_force_is_ignored(value, monkeypatch):
    torch.zeros(1, device="xla")  # torch-xla has now read the environment
    monkeypatch.setitem(os.environ, "XLA_USE_BF16", value)
    adapter.bfloat16_switches.cache_clear()
    assert torch.equal(table(te.SGD(), device="xla")(torch.arange(6)).cpu(), VALUES)


def test_tables_on_another_device_than_the_current_one_warn_and_are_synced_there():
    with pytest.warns(UserWarning, match=r"is on xla:1, .* current device, xla:0.*torch_xla.device\(1\)"):
        model = table(te.SGD(), device="xla:1")
    compiles = []
    for step in range(3):
        counters = Counters()
        model.load_state_dict({"weight": VALUES + step})
        assert torch.equal(model.state_dict()["weight"], VALUES + step)
        compiles.append(counters.compiles)
    assert compiles[1:] == [0, 0]
