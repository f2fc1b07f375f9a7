"""The named spans that `torch.profiler` shows."""

import contextlib
from typing import Any, Literal

import torch

from torch_tpu_embed import _torch_compat

_NO_SPAN = contextlib.nullcontext()


def span(name: Literal["prepare", "agree", "keys", "exchange", "lookup", "gradient", "update"]) -> Any:
    """A context that the profiler times. `record_function` costs microseconds even when no profiler runs."""
    return torch.profiler.record_function(f"torch_tpu_embed::{name}") if _torch_compat.is_profiling() else _NO_SPAN
