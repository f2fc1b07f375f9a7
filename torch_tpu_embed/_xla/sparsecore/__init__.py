"""The experimental backend that runs lookups and updates on the SparseCores of v5p and v6e TPUs."""

from torch_tpu_embed._xla.sparsecore.choice import (
    compiling_for,
    cores_per_chip,
    make_stack,
    self_check,
)
from torch_tpu_embed._xla.sparsecore.support import check_tables

__all__ = ["check_tables", "compiling_for", "cores_per_chip", "make_stack", "self_check"]
