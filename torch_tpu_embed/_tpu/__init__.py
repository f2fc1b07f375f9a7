"""Checks for TPUs: `preflight` before renting one, and the self-test on it."""

from torch_tpu_embed._tpu.launch import preflight
from torch_tpu_embed._tpu.report import Report

__all__ = ["Report", "preflight"]
