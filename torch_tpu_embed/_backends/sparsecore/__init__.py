"""The experimental backend that runs lookups and updates on the SparseCores of v5p and v6e TPUs."""

from torch_tpu_embed._backends.sparsecore.choice import (
    compiling_for,
    cores_per_chip,
    is_emulated,
    make_backend,
    self_check,
)
from torch_tpu_embed._backends.sparsecore.support import check_tables

__all__ = ["check_tables", "compiling_for", "cores_per_chip", "is_emulated", "make_backend", "self_check"]
