"""Test set-up: XLA's CPU device, seeds, and skips that print their reason."""

import importlib.util
import os

# Set before torch-xla is imported. The tests never run on a TPU, nor ask a cloud metadata host for one.
os.environ.update(PJRT_DEVICE="CPU", TPU_SKIP_MDS_QUERY="1", JAX_PLATFORMS="cpu")
os.environ.setdefault("CPU_NUM_DEVICES", "4")

import hypothesis
import pytest
import torch

NEEDS = {"xla": ["torch_xla"], "tpu_compiler": ["torch_xla", "jax", "libtpu"]}

hypothesis.settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=25, print_blob=True
)
hypothesis.settings.load_profile("seeded")

if importlib.util.find_spec("torch_xla"):
    import torch_xla

    # A CPU backward before the first XLA device is made breaks every later XLA backward.
    torch_xla.device()


def pytest_runtest_setup(item):
    for marker, modules in NEEDS.items():
        missing = [name for name in modules if not importlib.util.find_spec(name)]
        if missing and item.get_closest_marker(marker):
            pytest.skip(f"{', '.join(missing)} not installed (wheels exist for Linux x86-64 only)")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("xla", marks=pytest.mark.xla)])
def device(request):
    return request.param
