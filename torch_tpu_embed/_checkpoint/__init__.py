"""Streamed, checked, atomic checkpoints. docs/checkpoints.md defines their format."""

from torch_tpu_embed._checkpoint.describing import describe
from torch_tpu_embed._checkpoint.loading import load
from torch_tpu_embed._checkpoint.saving import save
from torch_tpu_embed._checkpoint.warm_starting import warm_start

__all__ = ["describe", "load", "save", "warm_start"]
