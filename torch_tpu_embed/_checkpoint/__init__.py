"""Streamed, checked, atomic checkpoints. docs/checkpoints.md defines their format."""

from torch_tpu_embed._checkpoint.loading import load
from torch_tpu_embed._checkpoint.saving import save

__all__ = ["load", "save"]
