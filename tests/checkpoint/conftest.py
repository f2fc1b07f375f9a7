import uuid

import fsspec
import pytest

from torch_tpu_embed._checkpoint import chunks
from torch_tpu_embed._core import transfer


@pytest.fixture(autouse=True)
def _small_pieces(monkeypatch):
    """Small models take many blocks and files."""
    monkeypatch.setattr(transfer, "BLOCK_BYTES", 1024)
    monkeypatch.setattr(chunks, "FILE_BYTES", 2048)


@pytest.fixture(params=["disk", "memory"])
def url(request, tmp_path):
    """A folder that does not exist yet, on a disk and in a store with no atomic rename."""
    yield f"{tmp_path}/run" if request.param == "disk" else f"memory://{uuid.uuid4().hex}/run"
    fsspec.filesystem("memory").store.clear()
