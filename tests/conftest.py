"""Test set-up: XLA's CPU device, seeds, and skips that print their reason."""

import gc
import importlib.util
import os

# Set before torch-xla is imported. The tests never run on a TPU, nor ask a cloud metadata host for one.
os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1", JAX_PLATFORMS="cpu")
# Lightning asks torch-xla for the TPU's version. Without the metadata host, torch-xla reads it from this variable.
os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v5p-8")
os.environ.setdefault("CPU_NUM_DEVICES", "4")
# Tests run side by side, so a thread that spins while it waits would take its core from the one that it waits for.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import hypothesis
import pytest
import torch

from tests.distributed import worlds

NEEDS = {
    "xla": ("XLA, whose wheels are for Linux x86-64", ["torch_xla"]),
    "jax": ("the `jax` extra", ["torch_xla", "jax", "jax_tpu_embedding"]),
    "torchrec": ("TorchRec, whose FBGEMM has wheels for Linux x86-64", ["fbgemm_gpu", "torchrec"]),
    "tpu_compiler": ("the TPU compiler", ["torch_xla", "jax", "libtpu"]),
}

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25, print_blob=True
)
hypothesis.settings.load_profile("seeded")

if importlib.util.find_spec("torch_xla"):
    import torch_xla

    # A CPU backward before the first XLA device is made breaks every later XLA backward.
    torch_xla.device()


def pytest_addoption(parser):
    parser.addoption(
        "--require-tpu-compiler",
        action="store_true",
        help="fail the tests that need the TPU compiler if it is missing, instead of skipping them",
    )


def pytest_collection_finish():
    # Every full collection would otherwise walk all that torch, jax and the trainers made when they were imported.
    gc.freeze()


def pytest_runtest_setup(item):
    for marker, (purpose, modules) in NEEDS.items():
        missing = [name for name in modules if not importlib.util.find_spec(name)]
        if missing and item.get_closest_marker(marker):
            reason = f"needs {purpose}: {', '.join(missing)} not installed"
            if marker == "tpu_compiler" and item.config.getoption("--require-tpu-compiler"):
                pytest.fail(reason, pytrace=False)
            pytest.skip(reason)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("xla", marks=pytest.mark.xla)])
def device(request):
    return request.param


@pytest.fixture
def dense_ops(monkeypatch):
    """The names of the torch ops that have read all of a stored table, or all rows of its gradient."""
    from torch_tpu_embed._tables.weight import FieldCell
    from torch_tpu_embed._tensors.gradient import RowCell

    names = []
    for kind in (FieldCell, RowCell):

        def read(cell, op, *, to_write=False, original=kind.read):
            names.append(op)
            return original(cell, op, to_write=to_write)

        monkeypatch.setattr(kind, "read", read)
    return names


@pytest.fixture(scope="module")
def check_scenario(request):
    """Checks one case of `worlds.cases`. The module's selected cases share their child processes."""
    items = [item for item in request.session.items if item.module is request.module]
    parameters = [getattr(item, "callspec", None) and item.callspec.params.get("case") for item in items]
    return worlds.Results([one for one in parameters if isinstance(one, worlds.Case)]).check
