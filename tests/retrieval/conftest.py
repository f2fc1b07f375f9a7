import pytest

from torch_tpu_embed._core import row_stack
from torch_tpu_embed._plain import scan as plain
from torch_tpu_embed._xla import scan as xla


@pytest.fixture
def small_blocks(monkeypatch):
    """Blocks of 64 rows on the CPU and of 128 on XLA, so that small tables take several, and step in pieces."""
    monkeypatch.setattr(row_stack, "_FEWEST_IN_A_PIECE", 160)
    monkeypatch.setattr(plain, "_CPU_SCORES", 1)
    monkeypatch.setattr(plain, "_HEAPS_AT_ONCE", 4)
    monkeypatch.setattr(xla, "_SCORES", 1)
